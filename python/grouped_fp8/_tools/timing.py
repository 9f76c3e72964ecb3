"""Timing calls on the GPU."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

import torch

ROUNDS = 9
PAUSE_SECONDS = 0.005
_QUEUE_CYCLES = 1_000_000
_CYCLES_PER_SECOND = 6e9  # generous, because the host is slower after a pause

Name = TypeVar("Name")


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


class Queued:
    """Work that the host queues while the GPU waits, so that only the GPU's time counts. It holds `count` calls."""

    def __init__(self, run: Callable[[], object], count: int = 1) -> None:
        self.run, self.count = run, count
        run()
        start = time.perf_counter()
        run()
        self.queue_cycles = _QUEUE_CYCLES + round(min(time.perf_counter() - start, PAUSE_SECONDS) * _CYCLES_PER_SECOND)

    def microseconds(self) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(self.queue_cycles)
        start.record()
        self.run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / self.count


class Graph(Queued):
    def __init__(self, calls: Sequence[Callable[[], object]], pool: Any = None) -> None:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(_capture_stream()):
            calls[0]()
            graph.capture_begin(pool)
            try:
                for call in calls:
                    call()
            finally:
                graph.capture_end()
        torch.cuda.synchronize()
        super().__init__(graph.replay, len(calls))


def race(graphs: Mapping[Name, Queued], rounds: int = ROUNDS, pause: float = PAUSE_SECONDS) -> dict[Name, float]:
    """Replays the contenders in turn and gives each one's median time for a call, in microseconds."""
    times: dict[Name, list[float]] = {name: [] for name in graphs}
    for _ in range(rounds):
        for name, graph in graphs.items():
            time.sleep(pause)
            times[name].append(graph.microseconds())
    return {name: round(statistics.median(samples), 2) for name, samples in times.items()}
