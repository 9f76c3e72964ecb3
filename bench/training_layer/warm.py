"""Fills the compilation caches of SonicMoE and torch.compile from many processes."""

import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

from .contenders import CONTENDERS
from .layers import Batch, Layer

_PROCESSES_PER_LAYER = 4  # torch.compile runs a layer at full size, in up to 12 GB, so few processes do that at once


def _compile_graphs(layers: list[Layer], names: list[str]) -> None:
    for layer in layers:
        for name in names:
            CONTENDERS[name].build(Batch(layer)).step()
            torch.cuda.empty_cache()


def _call_sonic(function: str, *arguments: object) -> None:
    from . import sonic  # slow, so only the workers import it

    getattr(sonic, function)(*arguments)


def warm(layers: list[Layer], names: list[str], processes: int) -> None:
    """A failure is only printed: the race meets it again, and reports it beside the contender."""
    tasks: list[Callable[[], None]] = []
    if compiled := [name for name in names if name in ("bf16", "compiled")]:
        at_once = min(max(processes // _PROCESSES_PER_LAYER, 1), len(layers))
        tasks += [partial(_compile_graphs, layers[first::at_once], compiled) for first in range(at_once)]
    if "sonic" in names:
        shares = 2 * processes
        tasks += [partial(_call_sonic, "compile_gemms", share, shares) for share in range(shares)]
        tasks += [partial(_call_sonic, "compile_other_kernels", layer) for layer in layers]
    start = time.monotonic()
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        errors = [error for future in [pool.submit(task) for task in tasks] if (error := future.exception())]
    for error in errors[:3]:
        traceback.print_exception(error)
    print(f"compiled for {time.monotonic() - start:.0f} s; {len(errors)} of {len(tasks)} tasks failed", file=sys.stderr)
