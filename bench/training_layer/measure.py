"""Checking, timing and profiling the contenders on one batch."""

import re
import statistics
from collections import defaultdict
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch

from ..reference import check
from .contenders import Contender
from .layers import Outcome

ROUNDS = 3
STEPS = 3  # in a row, in each round; one more before them is not counted
_MARKER = "spin_kernel"  # what torch.cuda._sleep launches


class Kernel(NamedTuple):
    start: float
    end: float
    name: str


Step = list[tuple[str, float]]  # each kernel's name and microseconds


def _in_this_thread() -> AbstractContextManager[None]:
    """Autograd's own thread may still hold one step's gradients while the next step's memory is measured."""
    return torch.autograd.set_multithreading_enabled(False)


def errors(name: str, contender: Contender, expected: Outcome) -> dict[str, float]:
    """The relative error of the result and of each gradient. Raises if one is too large."""
    with _in_this_thread():
        parts = zip(Outcome._fields, contender.outcome(), expected, strict=True)
    return {
        part: round(check(f"{name}'s {part}", found, right, contender.max_error), 4) for part, found, right in parts
    }


def memory(contender: Contender) -> dict[str, int]:
    """Bytes beyond the inputs: kept between the passes apart from the result, and the peak with the gradients."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = contender.forward()
    saved = torch.cuda.memory_allocated() - before - result.nbytes
    with _in_this_thread():
        contender.backward(result)
    return {"saved": saved, "peak": torch.cuda.max_memory_allocated() - before}


def wall_milliseconds(contenders: dict[str, Contender]) -> dict[str, float]:
    """A step's time in a loop of eager calls, with any wait for the host: the median over the rounds."""
    times = defaultdict(list)
    for _ in range(ROUNDS):
        for name, contender in contenders.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            contender.step()
            start.record()
            for _ in range(STEPS):
                contender.step()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) / STEPS)
    return {name: round(statistics.median(rounds), 3) for name, rounds in times.items()}


def split_steps(kernels: list[Kernel]) -> list[Step]:
    """The steps that markers end. Where kernels overlap, each is given only the time after the one before it."""
    steps: list[Step] = [[]]
    busy_until = float("-inf")
    for start, end, name in sorted(kernels):
        if _MARKER in name:
            steps.append([])
        else:
            short_name = re.sub(r"^void |\(anonymous namespace\)::|\w+::|[<(].*", "", name)[:60]
            steps[-1].append((short_name, round(max(end - max(start, busy_until), 0), 1)))
        busy_until = max(busy_until, end)
    return steps[:-1]


def total_milliseconds(step: Step) -> float:
    return round(sum(microseconds for _, microseconds in step) / 1e3, 3)


def median_steps(contenders: dict[str, Contender]) -> dict[str, Step]:
    """Each contender's step of median kernel time, from the same rounds as `wall_milliseconds`, under the profiler."""
    turns = [(name, step) for _ in range(ROUNDS) for name in contenders for step in range(STEPS + 1)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for name, _ in turns:
            contenders[name].step()
            torch.cuda._sleep(1)
        torch.cuda.synchronize()
    on_gpu = (event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    steps = split_steps([Kernel(event.time_range.start, event.time_range.end, event.name) for event in on_gpu])
    if len(steps) < len(turns) - 1:  # it may miss the first, which is not counted
        raise RuntimeError(f"the profiler saw only {len(steps)} of {len(turns)} steps")
    counted = defaultdict(list)
    for (name, place), step in zip(reversed(turns), reversed(steps), strict=False):
        if place:
            counted[name].append(step)
    return {name: sorted(counted[name], key=total_milliseconds)[len(counted[name]) // 2] for name in contenders}
