"""Seeing and steering the choice of tile."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from .. import _core
from .._formats.recipe import Recipe, as_recipe, kernel_recipe
from .._ops.library import SM100_REQUESTED, backend, capability


@dataclass(frozen=True)
class Plan:
    """What a call would run. Where there are no kernels, `name` is "portable" and the sizes are 0."""

    name: str
    source: str = "heuristic"
    features: int = 0  # weight rows in a tile
    tokens: int = 0  # the most rows of x in a tile
    cluster: int = 0
    stages: int = 0
    blocks: int = 0


def target_gpu(gpu: str | None) -> _core.Gpu | None:
    """The named GPU, or else the current one; None if it has no kernels."""
    if gpu is not None:
        if not isinstance(gpu, str) or gpu.upper() not in _core.GPU_NAMES:
            raise ValueError(f"plan: gpu must be 'H100', 'H200' or 'B200', got {gpu!r}")
        return _core.named_gpu(gpu.upper())
    if not torch.cuda.is_available() or backend("cuda") == "portable":
        return None
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    bytes_per_cycle = 2 * card.memory_clock_rate * card.memory_bus_width / 8 / card.clock_rate
    resources = (card.multi_processor_count, card.shared_memory_per_multiprocessor, bytes_per_cycle)
    return _core.Gpu(card.name, *resources, capability("cuda"))


def problem_for(function: str, M: int, N: int, K: int, G: int, recipe: Recipe, layout: str) -> _core.Problem:
    return _core.Problem(function, layout, M, N, K, G, kernel_recipe(recipe), recipe.fast_accum)


def plan(
    M: int, N: int, K: int, G: int, recipe: Recipe | str = "rowwise", *, gpu: str | None = None, layout: str = "stacked"
) -> Plan:
    """The tile that a call with a bfloat16 result would use on the current GPU, or on "H100", "H200" or "B200".

    `layout` is "stacked", "masked", "batched", "dense", or "wgrad" for such a call's weight gradient.
    """
    recipe = as_recipe("plan", recipe)
    for name, size in zip("MNKG", (M, N, K, G), strict=True):
        if not hasattr(size, "__index__"):
            raise TypeError(f"plan: {name} must be an integer, got {type(size).__name__}")
    problem, target = problem_for("plan", M, N, K, G, recipe, layout), target_gpu(gpu)
    return Plan(**_core.plan(problem, target)) if target and _core.candidates(problem, target) else Plan("portable")


def configs(gpu: str | None = None) -> list[str]:
    """The names of the tile configurations for a named GPU, or else for this process's: Hopper's by default."""
    is_blackwell = gpu is None and SM100_REQUESTED and torch.cuda.is_available() and backend("cuda") == "sm100"
    return _core.tile_names(target_gpu(gpu or ("B200" if is_blackwell else "H100")))


@contextmanager
def override(config: str | None = None, sm_limit: int | None = None, *, tokens: int | None = None) -> Iterator[None]:
    """Forces a configuration, or keeps the GEMM to `sm_limit` SMs, in all threads. None keeps what is in force.

    `tokens` goes with `config`, and forces the widest that a group's tiles are cut.
    """
    if config is not None and not isinstance(config, str):
        raise TypeError(f"override: config must be a name from configs(), got {type(config).__name__}")
    for name, value, limit in (("sm_limit", sm_limit, 2**31), ("tokens", tokens, 2**16)):
        if value is not None and not (hasattr(value, "__index__") and 0 < operator.index(value) < limit):
            raise ValueError(f"override: {name} must be a positive integer under {limit}, got {value!r}")
    if tokens is not None and config is None:
        raise ValueError("override: tokens needs a config")
    outer = outer_config, outer_limit, outer_tokens = _core.overrides()
    config, tokens = (outer_config, outer_tokens) if config is None else (config, tokens or 0)
    _core.set_overrides(config, sm_limit or outer_limit, tokens)
    try:
        yield
    finally:
        _core.set_overrides(*outer)
