"""The options. In 0.2.2 they are a job's `[grouped_fp8]` section, and `--help` shows each field's docstring."""

from dataclasses import dataclass, field
from typing import Literal

from .. import Recipe

NAME = "grouped_fp8"

# A cache takes 2 bytes a weight and is not sharded. A weight, its gradient and Adam's state take 16, which are.
MAX_SHARDS_TO_CACHE = 2


@dataclass
class Options:
    recipe: Literal["tensorwise", "rowwise", "blockwise", "mxfp8"] = "rowwise"
    """The scaling scheme of the experts' GEMMs."""

    fold: bool = False
    """Folds MXFP8's scales into rowwise ones, which is faster on Hopper."""

    fast_accum: bool = False
    """Accumulates in the tensor cores alone, which is faster and less accurate."""

    wgrad_bf16: bool = False
    """Computes the weights' gradients from bfloat16 operands."""

    weight_cache: Literal["auto", "on", "off"] = "auto"
    """Keeps the FP8 weights between micro-batches; "auto" does if FSDP shards the experts over at most two ranks."""

    fuse_routing: bool = True
    """Also sorts the tokens and sums their results in grouped-fp8, unless there is expert or tensor parallelism."""

    keep_weight: bool = False
    """Saves the FP8 weights for backward, at a byte each until then."""


def checked_recipe(options: Options) -> Recipe:
    """Checks the other options too."""
    if options.weight_cache not in ("auto", "on", "off"):
        raise ValueError(f"{NAME}: weight_cache must be 'auto', 'on' or 'off', got {options.weight_cache!r}")
    if not isinstance(options.fuse_routing, bool):
        raise TypeError(f"{NAME}: fuse_routing must be true or false, got {options.fuse_routing!r}")
    fields = {name: getattr(options, name) for name in ("fold", "fast_accum", "wgrad_bf16", "keep_weight")}
    recipe = Recipe(options.recipe, **fields)
    if recipe.name == "mxfp4":
        raise ValueError(f"{NAME}: recipe must be one that trains, got 'mxfp4', which is for frozen weights")
    return recipe


@dataclass
class JobConfig:
    """What `job.custom_config_module` adds to torchtitan's own `JobConfig`."""

    grouped_fp8: Options = field(default_factory=Options)
