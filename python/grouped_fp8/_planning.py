"""Seeing and steering the choice of tile."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from . import _core
from ._native import backend
from ._recipe import Recipe, as_recipe, kernel_recipe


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


def _planning_target(gpu: str | None) -> _core.Gpu | None:
    if gpu is not None:
        if not isinstance(gpu, str) or gpu.upper() not in ("H100", "H200", "B200"):
            raise ValueError(f"plan: gpu must be 'H100', 'H200' or 'B200', got {gpu!r}")
        return None if gpu.upper() == "B200" else _core.named_gpu(gpu.upper())
    if not torch.cuda.is_available() or backend("cuda") == "portable":
        return None
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    bytes_per_cycle = 2 * card.memory_clock_rate * card.memory_bus_width / 8 / card.clock_rate
    return _core.Gpu(card.multi_processor_count, card.shared_memory_per_multiprocessor, bytes_per_cycle)


def plan(M: int, N: int, K: int, G: int, recipe: Recipe | str = "rowwise", *, gpu: str | None = None) -> Plan:
    """The tile that a stacked call would use on the current GPU, or on "H100", "H200" or "B200"."""
    recipe = as_recipe("plan", recipe)
    for name, size in zip("MNKG", (M, N, K, G), strict=True):
        if not hasattr(size, "__index__"):
            raise TypeError(f"plan: {name} must be an integer, got {type(size).__name__}")
    _core.check_plan(M, N, K, G)
    target = _planning_target(gpu)
    if target is None:
        return Plan("portable")
    return Plan(**_core.plan(M, N, K, G, kernel_recipe(recipe), recipe.fast_accum, target))


def configs() -> list[str]:
    """The names of the tile configurations. Each one serves every recipe."""
    return _core.tile_names()


@contextmanager
def override(config: str | None = None, sm_limit: int | None = None) -> Iterator[None]:
    """Forces a configuration, or keeps the GEMM to `sm_limit` SMs, in all threads. None keeps what is in force."""
    if config is not None and not isinstance(config, str):
        raise TypeError(f"override: config must be a name from configs(), got {type(config).__name__}")
    if sm_limit is not None and not (hasattr(sm_limit, "__index__") and 0 < operator.index(sm_limit) < 2**31):
        raise ValueError(f"override: sm_limit must be a positive integer, got {sm_limit!r}")
    outer_config, outer_limit = _core.overrides()
    _core.set_overrides(outer_config if config is None else config, sm_limit or outer_limit)
    try:
        yield
    finally:
        _core.set_overrides(outer_config, outer_limit)
