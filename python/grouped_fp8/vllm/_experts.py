"""The experts classes that vLLM's modular kernel runs: one for tokens and picks, and one for slabs of rows."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe import topk_weight_and_reduce as reductions

from .. import QuantizedTensor, Recipe, backend, experts, moe
from ._name import BACKEND
from ._support import BLOCK, EXECUTED_KEYS, activations, layer_fault

Shape = tuple[int, ...]

_TENSORWISE, _ROWWISE, _BLOCKWISE = Recipe("tensorwise"), Recipe("rowwise"), Recipe("blockwise")
_NO_WORKSPACE = (0,)  # intermediate results come from torch's allocator, where vLLM's memory profile sees them


class _Experts(mk.FusedMoEExpertsModular):
    """It holds no tensor. Each call wraps vLLM's own, so weights that were reloaded or moved are the ones read."""

    def __init__(
        self, moe_config: Any, quant_config: Any, max_num_tokens: int | None = None, num_dispatchers: int | None = None
    ) -> None:
        super().__init__(moe_config, quant_config, max_num_tokens, num_dispatchers)
        # For compressed-tensors, vLLM names 128 x 128 when it chooses, whatever the checkpoint's blocks are.
        if self.block_shape is not None and list(self.block_shape) != BLOCK:
            raise ValueError(f"--moe-backend {BACKEND}: weight blocks must be {BLOCK}, got {list(self.block_shape)}")
        settings = self.activation_config
        self._activations = activations(settings.clamp_limit, settings.alpha, settings.beta)
        self._recipe = _ROWWISE if self.block_shape is None else _BLOCKWISE
        self._is_tensorwise = self.w2_scale.numel() == len(self.w2_scale) and self.block_shape is None

    @staticmethod
    def is_supported_config(cls: Any, moe_config: Any, *scheme_and_format: Any) -> tuple[bool, str | None]:
        if moe_config.moe_backend != BACKEND:  # only the draft model asked
            return False, f"it is used only with --moe-backend {BACKEND}"
        if fault := layer_fault(moe_config):
            return False, fault
        return mk.FusedMoEExperts.is_supported_config(cls, moe_config, *scheme_and_format)

    @staticmethod
    def executed_activation_key(weight_key: Any, activation_key: Any) -> Any:
        """vLLM warns where this differs from the checkpoint's, or declines under VLLM_STRICT_QUANT_SCHEME."""
        return activation_key and EXECUTED_KEYS.get(weight_key, activation_key)

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return (weight_key, activation_key) in EXECUTED_KEYS.items()

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return activation in activations()

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return True

    @staticmethod
    def _supports_batch_invariance() -> bool:
        return torch.cuda.is_available() and backend("cuda") == "sm90"

    # `layer_fault` has checked these two, and gives a remedy.
    @staticmethod
    def _supports_current_device() -> bool:
        return True

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: Any) -> bool:
        return True

    def _operands(self, x: Tensor, x_scale: Tensor | None, w1: Tensor, w2: Tensor) -> tuple[Any, Any, Any]:
        recipe = _TENSORWISE if self._is_tensorwise else self._recipe
        weights = QuantizedTensor(w1, self.w1_scale, recipe), QuantizedTensor(w2, self.w2_scale, recipe)
        if x_scale is None:
            return x, *weights
        if self._recipe is _ROWWISE:  # vLLM has a scale for each row, for each slab, or for all
            x_scale = x_scale.expand(*x.shape[:-1], 1)
        return QuantizedTensor(x, x_scale, self._recipe), *weights

    def _options(self, activation: Any) -> dict[str, Any]:
        return {
            "activation": self._activations[activation],
            "recipe": self._recipe,
            "bias_up": self.w1_bias,
            "bias_down": self.w2_bias,
        }


class GroupedFp8Experts(_Experts):
    """Runs `g8.moe` on `[T, H]` tokens and their picks."""

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.PaddedStandard  # rows whose picks are all -1 may hold anything

    @property
    def expects_unquantized_inputs(self) -> bool:
        """We quantize while we route. Tokens that go to other ranks are better quantized first, by vLLM."""
        parallel = self.moe_config.moe_parallel_config
        return self._is_tensorwise or not (parallel.use_all2all_kernels or parallel.dp_size > 1)

    def router_weight_application(self) -> Any:
        """Whoever quantizes a token applies the routing weight to it, if the model wants it on the input."""
        stage = mk.RouterWeightApplication
        return stage.GEMM1 if self.expects_unquantized_inputs else stage.PREPARE

    def finalize_weight_and_reduce_impl(self) -> Any:
        return reductions.TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, *rest: object) -> tuple[Shape, Shape, Shape]:
        return _NO_WORKSPACE, _NO_WORKSPACE, (M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        apply_router_weight_on_input: bool,
        **unused: object,
    ) -> None:
        weight_input = apply_router_weight_on_input
        if weight_input and not self.expects_unquantized_inputs:  # vLLM has applied them
            weight_input, topk_weights = False, torch.ones_like(topk_weights)
        moe(
            *self._operands(hidden_states, a1q_scale, w1, w2),
            topk_ids,
            topk_weights,
            weight_input=weight_input,
            expert_map=expert_map,
            out=output,
            **self._options(activation),
        )


class GroupedFp8BatchedExperts(_Experts):
    """Runs `g8.experts` on the `[G, C, H]` slabs of a low-latency dispatch, whose combine applies the weights."""

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return reductions.TopKWeightAndReduceDelegate()

    def workspace_shapes(
        self, M: int, N: int, K: int, topk: int, global_num_experts: int, local_num_experts: int, *rest: object
    ) -> tuple[Shape, Shape, Shape]:
        return _NO_WORKSPACE, _NO_WORKSPACE, (local_num_experts, M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        activation: Any,
        a1q_scale: Tensor | None,
        expert_tokens_meta: Any,
        **unused: object,
    ) -> None:
        sizes = expert_tokens_meta.expert_num_tokens[: len(w1)]  # some dispatchers pad it to the global count
        experts(*self._operands(hidden_states, a1q_scale, w1, w2), sizes=sizes, out=output, **self._options(activation))
