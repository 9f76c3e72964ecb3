"""Run every configuration of this GPU against float64, and print a report to share."""

import argparse
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import cast

import torch
from torch import Tensor

from .. import __version__, _core
from .._backends.choice import backend
from .._formats.recipe import NAMES, PACKED, Recipe
from .._formats.storage import round_up
from .._formats.table import format_of
from .._linear.function import grouped_linear
from .._planning.plan import override, problem_for, target_gpu, tiles_for
from .._tensors.quantize import quantize, quantize_weight
from .workload import random_values

_RECIPES = {name: Recipe(name) for name in NAMES} | {"fast_accum": Recipe("rowwise", fast_accum=True)}
_SPARE_ROWS = 9
_FEW_GROUPS, _MANY_GROUPS = [1, 0, 130, 17, 300], [group * 7 % 23 for group in range(41)]
# The groups' sizes, N and K: several tiles; nothing aligned; more groups than one warp scans at once; and few rows.
_PROBLEMS = ((_FEW_GROUPS, 768, 1152), (_FEW_GROUPS, 203, 72), (_MANY_GROUPS, 384, 256), ([3, 0, 1], 256, 384))
# On a whole GPU each block gets one tile of these. On two SMs it takes many in turn, from one group to the next.
_SM_LIMITS = (None, 2)
# Of the worst row in all the cases, which errs more than a whole result does.
_TOLERANCES = {torch.float32: 1.5e-3, torch.float16: 2e-3, torch.bfloat16: 4e-3}
_FAST_TOLERANCE = 7e-3
_HANG_SECONDS = 30

Case = Callable[[Recipe, torch.dtype, list[int], int, int], float]


def _error(results: Tensor, expected: Tensor) -> float:
    """The worst relative error along the first dimension. Where zero is expected, anything else is infinite."""
    gaps, sizes = (each.flatten(1).norm(dim=1) for each in (results.double() - expected, expected))
    return (gaps / sizes).where(gaps != 0, 0).nan_to_num(torch.inf, torch.inf).max().item()


def _offsets(counts: list[int]) -> Tensor:
    return torch.tensor(counts, device="cuda").cumsum(0)


def _forward(recipe: Recipe, dtype: torch.dtype, counts: list[int], n: int, k: int, masked: bool) -> float:
    groups, slab = len(counts), max(counts)
    rows = groups * slab if masked else sum(counts) + _SPARE_ROWS
    # Magnitudes differ along both dimensions, so that a misplaced scale shows.
    x, w = (random_values(*size, k) * random_values(*size, 1).exp() for size in ((rows,), (groups, n)))
    x *= random_values(k).exp() / 256  # within float16's range, once summed
    xq, wq = quantize(x.view(groups, slab, k) if masked else x, recipe), quantize_weight(w, recipe)
    x, w, bias = (
        xq.dequantize(torch.float64).view(rows, k),
        wq.dequantize(torch.float64),
        random_values(groups, n, std=0.1),
    )
    expected, first = x.new_zeros(rows, n), 0
    for group, size in enumerate(counts):
        expected[first : first + size] = x[first : first + size] @ w[group].T + bias[group]
        first += slab if masked else size
    offs, sizes = (None, torch.tensor(counts, device="cuda")) if masked else (_offsets(counts), None)
    torch.full((rows, n), torch.nan, dtype=dtype, device="cuda")  # for the allocator to hand back
    result = grouped_linear(xq, wq, offs, sizes=sizes, bias=bias, out_dtype=dtype).view(rows, n)
    return _error(result, expected)


def _gradients(recipe: Recipe, dtype: torch.dtype, counts: list[int], n: int, k: int) -> float:
    rows = sum(counts) + _SPARE_ROWS
    x, dy, w = (random_values(*size, exact=True).to(dtype) for size in ((rows, k), (rows, n), (len(counts), n, k)))
    if recipe.name in PACKED:
        frozen = quantize_weight(w, recipe)
        grouped_linear(x.requires_grad_(), frozen, _offsets(counts)).backward(dy)
        w = frozen.dequantize()
    else:
        grouped_linear(x.requires_grad_(), w.requires_grad_(), _offsets(counts), recipe=recipe).backward(dy)
    dx, dw = cast(Tensor, x.grad), w.grad
    parts = list(
        zip(
            *(each.detach().double().split([*counts, _SPARE_ROWS]) for each in (dy, x)),
            w.detach().double(),
            strict=False,
        )
    )
    expected_dx = torch.cat([*(left @ weight for left, _, weight in parts), dx.new_zeros(_SPARE_ROWS, k)])
    dw_error = 0.0 if dw is None else _error(dw, torch.stack([left.T @ right for left, right, _ in parts]))
    return max(_error(dx, expected_dx), dw_error)


def _bad_offsets(recipe: Recipe, dtype: torch.dtype, counts: list[int], n: int, k: int) -> float:
    x, w = random_values(sum(counts), k), random_values(len(counts), n, k)
    return (
        0.0
        if grouped_linear(x, w, _offsets(counts).flip(0), recipe=recipe, out_dtype=dtype).isnan().all()
        else torch.inf
    )


_CASES: dict[str, Case] = {
    "stacked": partial(_forward, masked=False),
    "masked": partial(_forward, masked=True),
    "gradients": _gradients,
    "bad offsets": _bad_offsets,
}


def _whole_blocks(k: int, recipe: Recipe) -> int:
    return round_up(k, format_of(recipe.name, True).block_columns) if recipe.name in PACKED else k


def _served_by(config: str | None) -> Iterator[tuple[str, torch.dtype]]:
    """The recipes and output types that a configuration runs."""
    gpu = target_gpu(None)
    for name, recipe in _RECIPES.items():
        problem = problem_for("check", 1, 1, _whole_blocks(1, recipe), 1, recipe, "stacked")
        for dtype in _TOLERANCES:
            problem.has_float_output = dtype != torch.bfloat16
            if gpu is None or config in dict(_core.candidates(problem, gpu)):
                yield name, dtype


def _give_up(label: str) -> None:
    print(f"HUNG for {_HANG_SECONDS} s in {label}", flush=True)
    os._exit(1)  # the main thread is stuck in the driver


def _check_config(config: str | None) -> bool:
    runs, worst, failures = 0, 0.0, []
    print(f"{config or backend('cuda'):<22}", end="", flush=True)
    for name, dtype in _served_by(config):
        tolerance = _FAST_TOLERANCE if _RECIPES[name].fast_accum else _TOLERANCES[dtype]
        for case, (counts, n, k), sm_limit in product(
            _CASES, _PROBLEMS, [None] if backend("cuda") == "portable" else _SM_LIMITS
        ):
            k = _whole_blocks(k, _RECIPES[name])
            label = f"{case}, {name}, {dtype}, G = {len(counts)}, N = {n}, K = {k}, sm_limit = {sm_limit}"
            watchdog = threading.Timer(_HANG_SECONDS, _give_up, [label])
            watchdog.start()
            try:
                with override(config, sm_limit):
                    error = _CASES[case](_RECIPES[name], dtype, counts, n, k)
            except RuntimeError as crash:
                sys.exit(f"CRASHED in {label}: {crash}")
            finally:
                watchdog.cancel()
            runs, worst = runs + 1, max(worst, error / tolerance)
            if not error <= tolerance:
                failures.append(f"  {label}: error {error:.1e}, limit {tolerance:.1e}")
    print(
        f"{'FAILED' if failures else 'ok':<7}{runs} cases, worst at {worst:.0%} of its limit", *failures[:5], sep="\n"
    )
    return not failures


def run(_: argparse.Namespace) -> None:
    if not torch.cuda.is_available():
        raise ValueError("torch sees no GPU")
    start, gpu = time.monotonic(), target_gpu(None)
    print(f"grouped-fp8 {__version__}, torch {torch.__version__}, CUDA {torch.version.cuda}")
    print(
        "{}, sm_{}{}, {} backend".format(
            torch.cuda.get_device_name(), *torch.cuda.get_device_capability(), backend("cuda")
        )
    )
    torch.manual_seed(0)
    passed = [_check_config(config) for config in (tiles_for(gpu, *_RECIPES.values()) if gpu else [None])]
    print(f"{sum(passed)} of {len(passed)} configurations passed, in {time.monotonic() - start:.0f} s")
    if not all(passed):
        sys.exit(1)
