"""The options. In 0.2.2 they are a job's `[grouped_fp8]` section, and `--help` shows each field's docstring."""

from dataclasses import dataclass, field
from typing import Literal

import torch

from .. import Recipe, backend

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

    keep_weight: Literal["auto", "on", "off"] = "auto"
    """Saves the FP8 weights for backward; "auto" does for blockwise on Hopper, if every layer is recomputed."""


def _keeps_weight(options: Options, is_recomputed: bool) -> bool:
    """The cache has no say, since it must change no bit."""
    if options.keep_weight != "auto":
        return options.keep_weight == "on"
    return is_recomputed and options.recipe == "blockwise" and torch.cuda.is_available() and backend("cuda") == "sm90"


def checked_recipe(options: Options, is_recomputed: bool = False) -> Recipe:
    """Checks the other options too. A layer that `is_recomputed` holds what it saves only during its own backward."""
    for name in ("weight_cache", "keep_weight"):
        if (value := getattr(options, name)) not in ("auto", "on", "off"):
            raise ValueError(f"{NAME}: {name} must be 'auto', 'on' or 'off', got {value!r}")
    if not isinstance(options.fuse_routing, bool):
        raise TypeError(f"{NAME}: fuse_routing must be true or false, got {options.fuse_routing!r}")
    fields = {name: getattr(options, name) for name in ("fold", "fast_accum", "wgrad_bf16")}
    recipe = Recipe(options.recipe, keep_weight=_keeps_weight(options, is_recomputed), **fields)
    if recipe.name == "mxfp4":
        raise ValueError(f"{NAME}: recipe must be one that trains, got 'mxfp4', which is for frozen weights")
    return recipe


@dataclass
class JobConfig:
    """What `job.custom_config_module` adds to torchtitan's own `JobConfig`."""

    grouped_fp8: Options = field(default_factory=Options)
