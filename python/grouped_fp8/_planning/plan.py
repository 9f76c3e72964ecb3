"""Seeing and steering the choice of tile."""

import operator
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import torch

from .. import _core
from .._backends.choice import SM100_REQUESTED, backend, capability, falls_back_on_triton
from .._formats.recipe import Recipe, as_recipe, kernel_recipe

Layout = Literal["stacked", "masked", "batched", "dense", "wgrad"]


@dataclass(frozen=True)
class Plan:
    """What a call would run. Without a kernel of ours, `name` is "triton" or "portable" and the sizes are 0."""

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
    if not torch.cuda.is_available() or backend("cuda") in ("portable", "triton"):
        return None
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    bytes_per_cycle = 2 * card.memory_clock_rate * card.memory_bus_width / 8 / card.clock_rate
    resources = (card.multi_processor_count, card.shared_memory_per_multiprocessor, bytes_per_cycle)
    return _core.Gpu(card.name, *resources, capability("cuda"))


def problem_for(function: str, M: int, N: int, K: int, G: int, recipe: Recipe, layout: str) -> _core.Problem:
    return _core.Problem(function, layout, M, N, K, G, kernel_recipe(recipe), recipe.fast_accum)


def plan(
    M: int,
    N: int,
    K: int,
    G: int,
    recipe: Recipe | str = "rowwise",
    *,
    gpu: str | None = None,
    layout: Layout = "stacked",
) -> Plan:
    """Says which tile a call with a bfloat16 result would use.

    Args:
        M, N, K, G: the rows of all groups together, the output and input features, and the number of groups.
        recipe: as for `grouped_linear`.
        gpu: "H100", "H200" or "B200", which needs no GPU. None means the current one.
        layout: the call's layout, or "wgrad" for its weight gradient.

    Example:
        >>> g8.plan(65536, 2048, 5120, 16, gpu="H100").tokens
        256
    """
    recipe = as_recipe("plan", recipe)
    for name, size in zip("MNKG", (M, N, K, G), strict=True):
        if not hasattr(size, "__index__"):
            raise TypeError(f"plan: {name} must be an integer, got {type(size).__name__}")
    problem, target = problem_for("plan", M, N, K, G, recipe, layout), target_gpu(gpu)
    if target and _core.candidates(problem, target):
        return Plan(**_core.plan(problem, target))
    is_triton = gpu is None and torch.cuda.is_available() and falls_back_on_triton(torch.device("cuda"))
    return Plan("triton" if is_triton else "portable")


def tiles_for(gpu: _core.Gpu | None, *recipes: Recipe) -> list[str]:
    """The tiles that run a plain GEMM in any of the recipes."""
    problems = (problem_for("configs", 1, 1, 32, 1, recipe, "stacked") for recipe in recipes)
    return list(dict.fromkeys(name for problem in problems for name in _core.tile_names(gpu, problem)))


def configs(gpu: str | None = None, *, recipe: Recipe | str = "rowwise") -> list[str]:
    """The names of the tile configurations for a named GPU, or else for this process's: Hopper's by default.

    On Hopper, every recipe can run these. Exact MXFP8 and MXFP4 have more, which `recipe` adds.
    """
    is_blackwell = gpu is None and SM100_REQUESTED and torch.cuda.is_available() and backend("cuda") == "sm100"
    target = target_gpu(gpu or ("B200" if is_blackwell else "H100"))
    return tiles_for(target, as_recipe("configs", recipe))


@dataclass(eq=False)
class _Override:
    config: str | None
    sm_limit: int | None
    tokens: int | None


# The blocks in force, oldest first. Those of different threads may end in any order.
_overrides: list[_Override] = []
_overrides_lock = threading.RLock()  # reentrant, because collecting a suspended generator can end a block


def _apply_overrides(blocks: list[_Override]) -> None:
    config, sm_limit, tokens = None, 0, 0
    for block in blocks:
        sm_limit = block.sm_limit or sm_limit
        if block.config is not None:
            config, tokens = block.config, block.tokens or 0
    _core.set_overrides(config, sm_limit, tokens)


@contextmanager
def override(config: str | None = None, sm_limit: int | None = None, *, tokens: int | None = None) -> Iterator[None]:
    """Steers the GEMMs of every thread until the block ends. Where blocks overlap, the newest one's values count.

    Args:
        config: a name from `configs()`, to use in place of the planner's choice. None keeps what is in force.
        sm_limit: the most SMs that a GEMM may use, which leaves the rest for communication. None keeps the limit.
        tokens: with `config`, the most rows of x in one tile.

    Example:
        >>> with g8.override(sm_limit=116):
        ...     y = g8.grouped_linear(x, weight, offs)
    """
    if config is not None and not isinstance(config, str):
        raise TypeError(f"override: config must be a name from configs(), got {type(config).__name__}")
    for name, value, limit in (("sm_limit", sm_limit, 2**31), ("tokens", tokens, 2**16)):
        if value is not None and not (hasattr(value, "__index__") and 0 < operator.index(value) < limit):
            raise ValueError(f"override: {name} must be a positive integer under {limit}, got {value!r}")
    if tokens is not None and config is None:
        raise ValueError("override: tokens needs a config")
    block = _Override(config, sm_limit, tokens)
    with _overrides_lock:
        _apply_overrides([*_overrides, block])  # raises for an unknown config, before anything has changed
        _overrides.append(block)
    try:
        yield
    finally:
        with _overrides_lock:
            _overrides.remove(block)
            _apply_overrides(_overrides)
