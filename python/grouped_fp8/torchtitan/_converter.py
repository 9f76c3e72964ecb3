"""The model converter, which torchtitan 0.2.2 runs on the meta device before it parallelizes the model."""

import re
from pathlib import Path
from typing import Any

from torch import nn
from torch.distributed.pipelining import schedules
from torchtitan.models.moe.moe import MoE
from torchtitan.models.moe.utils import set_token_group_alignment_size_m
from torchtitan.tools.logging import logger

from .. import WeightCache
from ._config import MAX_SHARDS_TO_CACHE, NAME, Options, checked_recipe
from ._modules import FP8_EXPERTS, FUSABLE_LAYERS, Fp8MoE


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


def _recomputes_every_layer(checkpointing: Any) -> bool:
    is_every_layer = checkpointing.selective_ac_option in ("op", "1")
    return checkpointing.mode == "full" or (checkpointing.mode == "selective" and is_every_layer)


def _check_schedule(parallelism: Any) -> None:
    """Torch 2.11 frees a Python autograd function between the two passes of a split backward."""
    if name := parallelism.pipeline_parallel_schedule_csv:
        splits = Path(name).is_file() and re.search(r"\dW\d", Path(name).read_text()) is not None
    else:
        name = parallelism.pipeline_parallel_schedule
        splitting = (
            schedules.ScheduleInterleavedZeroBubble,
            schedules.ScheduleZBVZeroBubble,
            schedules.ScheduleDualPipeV,
        )
        splits = issubclass(schedules.get_schedule_class(name), splitting)
    if splits:
        raise ValueError(
            f"{NAME}: in torchtitan 0.2.2 the pipeline schedule must run backward in one pass, got {name!r}; use "
            "'Interleaved1F1B' or '1F1B', or torchtitan 0.4"
        )


class Converter:
    """Puts the routed experts of every MoE layer on grouped-fp8. Parameters and their names stay as they are."""

    def __init__(self, job_config: Any, parallel_dims: Any) -> None:
        options = getattr(job_config, NAME, Options())
        if rivals := [name for name in job_config.model.converters if name.startswith("quantize.grouped_mm")]:
            raise ValueError(
                f"{NAME}: model.converters also has {rivals[0]!r}, which converts the same experts; drop one"
            )
        if parallel_dims.pp_enabled:
            _check_schedule(job_config.parallelism)
        self.recipe = checked_recipe(options, _recomputes_every_layer(job_config.activation_checkpoint))
        pays = _micro_batches(job_config, parallel_dims) > 1 and _expert_shards(parallel_dims) <= MAX_SHARDS_TO_CACHE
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
