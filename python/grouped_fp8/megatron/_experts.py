"""The module that takes the place of Megatron's `SequentialMLP` or `TEGroupedMLP`."""

from typing import Any, ClassVar

import torch
from megatron.core.transformer.module import MegatronModule
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import Recipe, RecipeName, WeightCache, experts
from ._options import activation_of, check_options, recipe_for
from ._weights import Offsets, Place, StackedLinear


class Fp8Experts(MegatronModule):
    """One rank's routed experts. `convert_spec` puts it into a spec, and an `MoELayer` builds it."""

    # A replay of a captured optimizer step would change the weights without emptying their cache.
    _steps_are_captured: ClassVar[bool] = False

    def __init__(
        self,
        num_local_experts: int,
        config: Any,
        *,
        pg_collection: Any,
        name: str | None = None,
        recipe: RecipeName | Recipe = "rowwise",
    ) -> None:
        super().__init__(config)
        check_options(config)
        place = Place.of(pg_collection, num_local_experts)
        hidden, inner = config.moe_latent_size or config.hidden_size, config.moe_ffn_hidden_size
        if inner % place.shares:
            raise ValueError(
                f"grouped-fp8's experts need a moe_ffn_hidden_size that expert_tensor_parallel_size divides, got "
                f"{inner} and {place.shares}"
            )
        self.num_local_experts, self.activation = num_local_experts, activation_of(config)
        self.recipe = recipe_for(config, recipe)
        self.cache = None if config.disable_parameter_transpose_cache else WeightCache()
        parts = 2 if config.gated_linear_unit else 1
        self.linear_fc1 = StackedLinear(config, place, (parts * inner, hidden), axis=0, parts=parts)
        self.linear_fc2 = StackedLinear(config, place, (hidden, inner), axis=1)
        for expert in range(num_local_experts) if config.perform_initialization else ():
            self.linear_fc1.initialize(expert, config.init_method, config.use_cpu_initialization)
            self.linear_fc2.initialize(expert, config.output_layer_init_method, config.use_cpu_initialization)

    def forward(self, rows: Tensor, tokens_per_expert: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        """Takes rows that are sorted by expert. The second result would be a bias that has yet to be added."""
        (w_up, bias_up), (w_down, bias_down) = self.linear_fc1(), self.linear_fc2()
        _check_trainer(w_up)
        row_weights: Tensor | None = probs.float() if probs.dtype == torch.float64 else probs
        if self.config.moe_apply_probs_on_input:
            rows, row_weights = (probs[:, None] * rows).to(rows.dtype), None
        # Outside training, no optimizer's step tells when the weights are replaced.
        keeps_weights = self.training and not self._steps_are_captured
        main_grad = getattr(w_up, "main_grad", None)
        result = experts(
            rows,
            w_up,
            w_down,
            sizes=tokens_per_expert.to(rows.device, non_blocking=rows.is_cuda),
            row_weights=row_weights,
            activation=self.activation,
            recipe=self.recipe,
            bias_up=bias_up,
            bias_down=bias_down,
            cache=self.cache if keeps_weights else None,
            accumulate=main_grad is None or main_grad.dtype != torch.float16,  # else Megatron's own hook adds
        )
        return result, None

    def backward_dw(self) -> None:
        """Megatron's schedules call this for delayed weight gradients, and there are none."""

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Offsets = (), metadata: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """A checkpoint that is made from this is the same as one from Megatron's own experts."""
        _check_trainer(self.linear_fc1.weight)
        if self.cache is not None:
            self.cache.clear()  # a load may write into these tensors
        options = (tuple(sharded_offsets), bool((metadata or {}).get("singleton_local_shards")))
        state = self.linear_fc1.shards(prefix, "linear_fc1", *options)
        return state | self.linear_fc2.shards(prefix, "linear_fc2", *options)

    def extra_repr(self) -> str:
        return f"recipe={self.recipe}, weight_cache={self.cache is not None}"


def _check_trainer(weight: Tensor) -> None:
    """The wrapper and the optimizer are made after the model, so only the marks that they leave on a weight show."""
    if isinstance(weight, DTensor) or hasattr(weight, "get_main_grad"):
        raise RuntimeError(
            "grouped-fp8's experts do not support FSDP in Megatron; use its DistributedDataParallel, with the "
            "distributed optimizer"
        )
    if getattr(weight, "expert_tp", False):
        raise RuntimeError(
            "grouped-fp8's experts do not support Muon or Megatron's other emerging optimizers, which would leave "
            "their 3-D weights to Adam; use Adam or SGD"
        )


def _note_a_captured_step(*arguments: object) -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        Fp8Experts._steps_are_captured = True


register_optimizer_step_post_hook(torch.compiler.disable(_note_a_captured_step))
