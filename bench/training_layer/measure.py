"""Checking, timing and profiling the contenders on one batch."""

from collections import defaultdict
from contextlib import AbstractContextManager
from functools import partial

import torch

from ..harness import AddedMemory, Contender, Kernel, eager_ms, medians, profile_kernels
from .contenders import Trainable
from .layers import Outcome

ROUNDS = 3
STEPS = 3  # in a row, in each round; one more before them is not counted
_MARKER = "spin_kernel"  # what torch.cuda._sleep launches

Step = list[tuple[str, float]]  # each kernel's name and microseconds


def _in_this_thread() -> AbstractContextManager[None]:
    """Autograd's own thread may still hold one step's gradients while the next step's memory is measured."""
    return torch.autograd.set_multithreading_enabled(False)


def errors(contender: Contender, layer: Trainable, expected: Outcome) -> dict[str, float]:
    """The relative error of the result and of each gradient. Raises if one is too large."""
    with _in_this_thread():
        parts = zip(Outcome._fields, layer.outcome(), expected, strict=True)
    return {part: contender.check(part, found, right) for part, found, right in parts}


def memory(layer: Trainable) -> dict[str, int]:
    """Bytes beyond the inputs: kept between the passes apart from the result, and the peak with the gradients."""
    added = AddedMemory()
    result = layer.forward()
    saved = added.now() - result.nbytes
    with _in_this_thread():
        layer.backward(result)
    return {"saved": saved, "peak": added.peak()}


def wall_milliseconds(layers: dict[str, Trainable]) -> dict[str, float]:
    times = medians(partial(eager_ms, calls=STEPS), {name: layers[name].step for name in layers}, ROUNDS)
    return {name: round(each, 3) for name, each in times.items()}


def split_steps(kernels: list[Kernel]) -> list[Step]:
    """The steps that markers end. Where kernels overlap, each is given only the time after the one before it."""
    steps: list[Step] = [[]]
    busy_until = float("-inf")
    for kernel in sorted(kernels):
        if _MARKER in kernel.name:
            steps.append([])
        else:
            steps[-1].append((kernel.short_name[:60], round(max(kernel.end - max(kernel.start, busy_until), 0), 1)))
        busy_until = max(busy_until, kernel.end)
    return steps[:-1]


def total_milliseconds(step: Step) -> float:
    return round(sum(microseconds for _, microseconds in step) / 1e3, 3)


def median_steps(layers: dict[str, Trainable]) -> dict[str, Step]:
    """Each contender's step of median kernel time, from the same rounds as `wall_milliseconds`, under the profiler."""
    turns = [(name, step) for _ in range(ROUNDS) for name in layers for step in range(STEPS + 1)]
    marker = partial(torch.cuda._sleep, 1)
    steps = split_steps(profile_kernels(*(work for name, _ in turns for work in (layers[name].step, marker))))
    if len(steps) < len(turns) - 1:  # it may miss the first, which is not counted
        raise RuntimeError(f"the profiler saw only {len(steps)} of {len(turns)} steps")
    counted = defaultdict(list)
    for (name, place), step in zip(reversed(turns), reversed(steps), strict=False):
        if place:
            counted[name].append(step)
    return {name: sorted(counted[name], key=total_milliseconds)[len(counted[name]) // 2] for name in layers}
