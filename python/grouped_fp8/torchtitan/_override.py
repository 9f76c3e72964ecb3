"""torchtitan 0.4's routed experts with an FP8 forward pass, and the override that puts them into a job."""

from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

import spmd_types
import torch
import torch_remat
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torchtitan.config.override import derive, override
from torchtitan.distributed.spmd_types import maybe_set_sparse_mesh, spmd_sparse_mesh
from torchtitan.models.common.activation import ClampedSwiGLU, SwiGLU
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import AllToAllTokenDispatcher, LocalTokenDispatcher
from torchtitan.models.gpt_oss.moe import GptOssGroupedLinear

from .. import Gate, Recipe, WeightCache, experts, moe
from ._config import MAX_SHARDS_TO_CACHE, NAME, Options, checked_recipe

# By exact class, because a subclass may compute something else.
_PROJECTIONS = (GroupedLinear.Config, GptOssGroupedLinear.Config)
_SORTING_DISPATCHERS = (LocalTokenDispatcher, AllToAllTokenDispatcher)  # with no expert parallelism, they only sort


class Fp8RoutedExperts(RoutedExperts):
    """`w13` and `w2` keep their parameters, and are not called."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        options: Options = field(default_factory=Options)

    _optimizer_steps: ClassVar[int] = 0

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.options, self.recipe = config.options, checked_recipe(config.options)
        self.recomputed_recipe = checked_recipe(config.options, is_recomputed=True)
        self.cache = None if self.options.weight_cache == "off" else WeightCache()
        self._step, self._has_micro_batches, self._calls = -1, False, 0

    def _parallelize(self, parallelism_context: Any) -> None:
        super()._parallelize(parallelism_context)
        degrees = parallelism_context
        shards = degrees.dp_shard * degrees.cp * degrees.tp // degrees.ep
        if self.options.weight_cache == "auto" and shards > MAX_SHARDS_TO_CACHE:
            self.cache = None

    def _cache_in_use(self) -> WeightCache | None:
        """An override does not see the job, so "auto" goes by how often the step before ran this layer.

        The answer never changes within a step, since a rematerialized call must save what the first one did.
        """
        if self.options.weight_cache != "auto":
            return self.cache
        if torch.compiler.is_compiling():
            return None
        if self.training and torch.is_grad_enabled() and not torch_remat.is_recomputing():
            if self._step != self._optimizer_steps:
                self._step, self._has_micro_batches, self._calls = self._optimizer_steps, self._calls > 1, 0
            self._calls += 1
        return self.cache if self._has_micro_batches else None

    def _activation(self) -> Any:
        function = self.activation_fn
        if type(function) is SwiGLU:
            return "swiglu"
        if type(function) is ClampedSwiGLU:
            return Gate(alpha=function.alpha, limit=function.limit, up_bias=1)
        return lambda gate_and_up: function(gate_and_up.unflatten(-1, (2, -1)))

    def _multiply(self, x: Tensor, *routing: Tensor, recipe: Recipe, cache: WeightCache | None) -> Tensor:
        """`routing` is the router's ids and scores, or the counts of rows that are sorted already."""
        bias_up, bias_down = getattr(self.w13, "bias", None), getattr(self.w2, "bias", None)
        with spmd_types.no_typecheck():
            operands = (x.bfloat16(), self.w13.weight.flatten(1, 2), self.w2.weight)
            options: dict[str, Any] = {"activation": self._activation(), "recipe": recipe, "cache": cache}
            options |= {"bias_up": None if bias_up is None else bias_up.flatten(1), "bias_down": bias_down}
            if len(routing) == 2:
                result = moe(*operands, *routing, **options).type_as(x)
            else:
                result = experts(*operands, sizes=routing[0], **options).type_as(x)
        if spmd_types.is_type_checking():
            spmd_types.assert_type_like(result, x)
        return result

    def _in_region(self, x: Tensor, *routing: Tensor) -> Tensor:
        """What the layer saves for backward is `w13`'s result, so it is rematerialized whenever that would be."""
        name, recompute = self.w13.remat_region_name("grouped_mm"), self.w13.remat_should_recompute("grouped_mm")
        has_policy = name != "grouped_mm"  # which qualifies the names
        recipe = self.recomputed_recipe if has_policy and recompute else self.recipe
        multiply = torch_remat.region(self._multiply, name, recompute=recompute)
        return multiply(x, *routing, recipe=recipe, cache=self._cache_in_use())

    def forward(
        self,
        x_TD: Tensor,
        topk_scores_TK: Tensor,
        topk_expert_ids_TK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
        *,
        padding_mask_T: Tensor | None = None,
    ) -> Tensor:
        """The arguments keep torchtitan's names, by which it shards them. Like its own, it computes padding too."""
        dispatcher, postprocess = self.token_dispatcher, self.output_postprocess
        only_sorts = type(dispatcher) in _SORTING_DISPATCHERS and spmd_sparse_mesh() is None
        if self.options.fuse_routing and only_sorts and postprocess is None:
            result = self._in_region(x_TD, topk_expert_ids_TK, topk_scores_TK)
            torch_remat.recompute_needs_tensor(result)
            return result
        rows, counts, metadata = dispatcher.dispatch(
            x_TD, topk_scores_TK, topk_expert_ids_TK, num_local_tokens_per_expert_E
        )
        with maybe_set_sparse_mesh():
            rows = self._in_region(rows, counts)
            if postprocess is not None:
                torch_remat.recompute_needs_tensor(rows)
                rows = postprocess(rows)
        return dispatcher.combine(rows, metadata, x_TD)

    def extra_repr(self) -> str:
        return f"recipe={self.recipe}, weight_cache={self.options.weight_cache}"


def _count_step(*arguments: object) -> None:
    Fp8RoutedExperts._optimizer_steps += 1


def fp8_experts(config: Any, **options: Any) -> Fp8RoutedExperts.Config:
    """Puts an MoE layer's routed experts on grouped-fp8. `options` are the fields of `Options`."""
    known = [each.name for each in fields(Options)]
    if unknown := [name for name in options if name not in known]:
        raise TypeError(f"{NAME}: an option must be one of {known}, got {unknown[0]!r}")
    checked_recipe(chosen := Options(**options))
    parts = [("routed_experts", config, (RoutedExperts.Config,))]
    for name, part, kinds in parts + [(name, getattr(config, name), _PROJECTIONS) for name in ("w13", "w2")]:
        if type(part) not in kinds:
            raise TypeError(
                f"{NAME}: {name} must be a {' or '.join(kind.__qualname__ for kind in kinds)}, got "
                f"{type(part).__qualname__}; drop the override, or whatever else converts the experts"
            )
    return derive(config, Fp8RoutedExperts.Config, options=chosen)


register_optimizer_step_post_hook(torch.compiler.disable(_count_step))
fp8_experts.__module__ = "grouped_fp8.torchtitan"  # a job names an override by its module
override(target=RoutedExperts.Config, description="grouped-fp8's experts")(fp8_experts)
