"""The model converter, which torchtitan runs on the meta device before it parallelizes the model."""

from typing import Any

from torch import nn
from torchtitan.models.moe.moe import MoE
from torchtitan.models.moe.utils import set_token_group_alignment_size_m
from torchtitan.tools.logging import logger

from .. import Recipe, WeightCache
from ._config import Options
from ._modules import FP8_EXPERTS, FUSABLE_LAYERS, Fp8MoE

NAME = "grouped_fp8"

# A cache takes 2 bytes a weight and is not sharded. A weight, its gradient and Adam's state take 16, which are.
_MAX_SHARDS_TO_CACHE = 2


def _micro_batches(job_config: Any, parallel_dims: Any) -> int:
    """How many times each optimizer step runs a layer."""
    training, batch_ranks = job_config.training, parallel_dims.dp_replicate * parallel_dims.dp_shard
    count = max(training.global_batch_size // (training.local_batch_size * batch_ranks), 1)
    if parallel_dims.pp_enabled:
        count *= training.local_batch_size // job_config.parallelism.pipeline_parallel_microbatch_size
    return count


def _expert_shards(parallel_dims: Any) -> int:
    """The number of ranks that FSDP shards each expert over."""
    shards = parallel_dims.dp_shard * parallel_dims.cp
    return shards * parallel_dims.tp // (parallel_dims.ep * parallel_dims.etp) if parallel_dims.ep_enabled else shards


class Converter:
    """Puts the routed experts of every MoE layer on grouped-fp8. Parameters and their names stay as they are."""

    def __init__(self, job_config: Any, parallel_dims: Any) -> None:
        options = getattr(job_config, NAME, Options())
        if rivals := [name for name in job_config.model.converters if name.startswith("quantize.grouped_mm")]:
            raise ValueError(
                f"{NAME}: model.converters also has {rivals[0]!r}, which converts the same experts; drop one"
            )
        if options.weight_cache not in ("auto", "on", "off"):
            raise ValueError(f"{NAME}: weight_cache must be 'auto', 'on' or 'off', got {options.weight_cache!r}")
        self.recipe = Recipe(
            options.recipe, fold=options.fold, fast_accum=options.fast_accum, wgrad_bf16=options.wgrad_bf16
        )
        pays = _micro_batches(job_config, parallel_dims) > 1 and _expert_shards(parallel_dims) <= _MAX_SHARDS_TO_CACHE
        self.caches_weights = options.weight_cache == "on" or (options.weight_cache == "auto" and pays)
        # Both kinds of parallelism hook the sorted rows on their way to the experts.
        self.fuses_routing = options.fuse_routing and not (parallel_dims.ep_enabled or parallel_dims.tp_enabled)

    def convert(self, model: nn.Module) -> None:
        layers: dict[str, Any] = {name: module for name, module in model.named_modules() if isinstance(module, MoE)}
        if not layers:
            raise ValueError(
                f"{NAME}: {type(model).__name__} has no torchtitan MoE layer; take {NAME!r} out of model.converters"
            )
        for name, layer in layers.items():
            if type(layer.experts) not in FP8_EXPERTS:
                known = " or ".join(each.__name__ for each in FP8_EXPERTS)
                raise TypeError(f"{NAME}: {name}.experts must be a {known}, got {type(layer.experts).__name__}")
        for layer in layers.values():
            experts = layer.experts
            experts.__class__ = FP8_EXPERTS[type(experts)]
            experts.recipe, experts.cache = self.recipe, WeightCache() if self.caches_weights else None
            if self.fuses_routing and type(layer) in FUSABLE_LAYERS:
                layer.__class__ = Fp8MoE
        set_token_group_alignment_size_m(1)  # expert parallelism pads each group to a multiple of this
        fused = sum(isinstance(layer, Fp8MoE) for layer in layers.values())
        logger.info(
            f"{NAME}: converted {len(layers)} MoE layers to {self.recipe}, {fused} of them with their routing; "
            f"the weight cache is {'on' if self.caches_weights else 'off'}"
        )

    def post_optimizer_hook(self, model: nn.Module | list[nn.Module]) -> None:
        """Empties the caches, even if the optimizer is not one of torch.optim's."""
        if self.caches_weights:
            for part in model if isinstance(model, list) else [model]:
                for module in part.modules():
                    if isinstance(module, WeightCache):
                        module.clear()
