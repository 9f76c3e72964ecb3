"""The `[grouped_fp8]` section of a job's configuration. torchtitan shows each field's docstring in `--help`."""

from dataclasses import dataclass, field
from typing import Literal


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


@dataclass
class JobConfig:
    """What `job.custom_config_module` adds to torchtitan's own `JobConfig`."""

    grouped_fp8: Options = field(default_factory=Options)
