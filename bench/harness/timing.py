"""Time by the GPU's clock, the host's and the profiler's; and peak memory."""

import re
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

import torch

Name = TypeVar("Name")
Work = Callable[[], object]


def take_turns(entries: Mapping[Name, Callable[[], float]], rounds: int) -> dict[Name, list[float]]:
    """Each entry measures once in each round, so that drift falls on all alike."""
    samples = [{name: measure() for name, measure in entries.items()} for _ in range(rounds)]
    return {name: [each[name] for each in samples] for name in entries}


def medians(clock: Callable[[Work], float], works: Mapping[str, Work], rounds: int, warm: int = 0) -> dict[str, float]:
    """Of `rounds` turns, after `warm` that are not counted."""
    samples = take_turns({name: partial(clock, work) for name, work in works.items()}, warm + rounds)
    return {name: statistics.median(each[warm:]) for name, each in samples.items()}


def wall_seconds(work: Work, calls: int = 1, wait_before: bool = False, wait_after: bool = False) -> float:
    """Of one call, by the host's clock. The waits are for the GPU, and only the one after is counted."""
    if wait_before:
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    if wait_after:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def host_us(work: Work, calls: int, rounds: int = 15) -> float:
    """To queue one eager call. `calls` must be few enough that the launch queue never fills."""
    return round(1e6 * statistics.median(wall_seconds(work, calls, wait_before=True) for _ in range(rounds)), 2)


def eager_ms(work: Work, calls: int) -> float:
    """Of one call in a loop, by the GPU's clock, with any wait for the host. One more call goes first, uncounted."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    work()
    start.record()
    for _ in range(calls):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls


class Kernel(NamedTuple):
    start: float  # in microseconds
    end: float
    name: str

    @property
    def short_name(self) -> str:
        return re.sub(r"^void |\(anonymous namespace\)::|\w+::|[<(].*", "", self.name)


def profile_kernels(*works: Work) -> list[Kernel]:
    """A process that has run the profiler launches its kernels more slowly, so call this last."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for work in works:
            work()
        torch.cuda.synchronize()
    on_gpu = (event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    return [Kernel(event.time_range.start, event.time_range.end, event.name) for event in on_gpu]


class AddedMemory:
    """The GPU's bytes beyond those that are allocated when this is made."""

    def __init__(self) -> None:
        torch.cuda.reset_peak_memory_stats()
        self._before = torch.cuda.memory_allocated()

    def now(self) -> int:
        return torch.cuda.memory_allocated() - self._before

    def peak(self) -> int:
        return torch.cuda.max_memory_allocated() - self._before
