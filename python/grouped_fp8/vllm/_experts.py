"""The experts classes that vLLM's modular kernel runs: one for tokens and picks, and one for slabs of rows."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe import topk_weight_and_reduce as reductions
from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig
from vllm.model_executor.layers.fused_moe.moe_output import route_major_moe_output
from vllm.model_executor.layers.quantization.utils import quant_utils as keys

from .. import QuantizedTensor, Recipe, backend, experts, moe
from .._engines import BACKEND
from .._engines.limits import BLOCK, block_fault
from ._overlap import sharing_sms
from ._support import EXECUTED_KEYS, activations, layer_fault

Shape = tuple[int, ...]

_TENSORWISE, _ROWWISE, _BLOCKWISE = Recipe("tensorwise"), Recipe("rowwise"), Recipe("blockwise")
_MXFP8, _MXFP4 = Recipe("mxfp8"), Recipe("mxfp4")
_NO_WORKSPACE = (0,)  # intermediate results come from torch's allocator, where vLLM's memory profile sees them


class Experts(mk.FusedMoEExpertsModular):
    """It holds no tensor. Each call wraps vLLM's own, so weights that were reloaded or moved are the ones read."""

    weight_block = BLOCK  # what a blockwise scale covers, as vLLM holds them

    def __init__(
        self, moe_config: Any, quant_config: Any, max_num_tokens: int | None = None, num_dispatchers: int | None = None
    ) -> None:
        super().__init__(moe_config, quant_config, max_num_tokens, num_dispatchers)
        # For compressed-tensors, vLLM names 128 x 128 when it chooses, whatever the checkpoint's blocks are.
        if fault := block_fault(self.block_shape, self.weight_block):
            raise ValueError(f"--moe-backend {BACKEND}: {fault}")
        self._activations = activations(self.activation_config)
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
        return activation in activations(ApplyMoEActivationConfig())

    @staticmethod
    def _supports_expert_bias() -> bool:
        return True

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

    def _recipe_for(self, weight: Tensor) -> Recipe:
        if self.w2_scale.dtype != torch.uint8:  # a folded weight comes with its rows' scales, and so is rowwise
            return self._recipe
        return _MXFP4 if weight.dtype == torch.uint8 else _MXFP8

    def _weights(self, w1: Tensor, w2: Tensor) -> tuple[Any, Any]:
        recipe = _TENSORWISE if self._is_tensorwise else self._recipe_for(w1)
        return QuantizedTensor(w1, self.w1_scale, recipe), QuantizedTensor(w2, self.w2_scale, recipe)

    def _operands(self, x: Tensor, x_scale: Tensor | None, w1: Tensor, w2: Tensor) -> tuple[Any, Any, Any]:
        weights = self._weights(w1, w2)
        if x_scale is None:
            return x, *weights
        if self._recipe is _ROWWISE:  # vLLM has a scale for each row, for each slab, or for all
            x_scale = x_scale.expand(*x.shape[:-1], 1)
        return QuantizedTensor(x, x_scale, self._recipe), *weights

    def _options(self, activation: Any, weight: Tensor) -> dict[str, Any]:
        return {
            "activation": self._activations[activation],
            "recipe": self._recipe_for(weight),
            "bias_up": self.w1_bias,
            "bias_down": self.w2_bias,
        }


def _for_each_pick(rows: Tensor, ids: Tensor) -> Tensor:
    return rows[:, None].expand(-1, ids.shape[1], -1).flatten(0, 1)


class GroupedFp8Experts(Experts):
    """Runs `g8.moe` on `[T, H]` tokens and their picks."""

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.PaddedStandard  # rows whose picks are all -1 may hold anything

    @property
    def expects_unquantized_inputs(self) -> bool:
        """We quantize while we route. Tokens that go to other ranks are better quantized first, by vLLM."""
        parallel = self.moe_config.moe_parallel_config
        is_sent = parallel.use_all2all_kernels or parallel.dp_size > 1
        return self._is_tensorwise or self.quant_dtype is None or not is_sent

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
        options = {"weight_input": weight_input, "expert_map": expert_map, **self._options(activation, w1)}
        with sharing_sms(output.device, self.moe_config.use_ep):
            if not self._uses_post_gemm2_hook(len(topk_ids)):
                moe(*self._operands(hidden_states, a1q_scale, w1, w2), topk_ids, topk_weights, out=output, **options)
                return
            # The model's hook weighs and adds the picks, so each runs as a token of its own.
            ones, tokens = torch.ones_like(topk_weights), _for_each_pick(hidden_states, topk_ids)
            if a1q_scale is not None and a1q_scale.ndim == 2:
                a1q_scale = _for_each_pick(a1q_scale, topk_ids)
            operands = self._operands(tokens, a1q_scale, w1, w2)
            before, after = (topk_weights, ones) if weight_input else (ones, topk_weights)
            rows = output.new_empty(tokens.shape)
            moe(*operands, topk_ids.reshape(-1, 1), before.reshape(-1, 1), out=rows, **options)
        self._run_post_gemm2_hook(route_major_moe_output(rows, after, topk_ids, expert_map), output)


class GroupedFp8BatchedExperts(Experts):
    """Runs `g8.experts` on the `[G, C, H]` slabs of a low-latency dispatch, whose combine applies the weights."""

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.BatchedExperts

    @staticmethod
    def is_supported_config(cls: Any, moe_config: Any, *scheme_and_format: Any) -> tuple[bool, str | None]:
        weight_key, activation_key, _ = scheme_and_format
        is_own_scale = activation_key in (keys.kFp8DynamicTokenSym, keys.kFp8StaticTensorSym)
        if envs.VLLM_BATCH_INVARIANT and weight_key == keys.kFp8StaticTensorSym and not is_own_scale:
            return False, "this dispatch gives all tokens one scale, which VLLM_BATCH_INVARIANT=1 forbids"
        return Experts.is_supported_config(cls, moe_config, *scheme_and_format)

    @property
    def post_gemm2_hook(self) -> None:
        return None

    @post_gemm2_hook.setter
    def post_gemm2_hook(self, hook: object) -> None:
        if hook is not None:
            raise ValueError(
                f"--moe-backend {BACKEND}: this model adds up its picks in a post_gemm2_hook, but a low-latency "
                "dispatch adds them itself; choose another --all2all-backend"
            )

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
        operands = self._operands(hidden_states, a1q_scale, w1, w2)
        with sharing_sms(output.device, self.moe_config.use_ep):
            experts(*operands, sizes=sizes, out=output, **self._options(activation, w1))


def experts_class(is_batched: bool) -> type[Experts]:
    return GroupedFp8BatchedExperts if is_batched else GroupedFp8Experts
