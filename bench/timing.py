"""Timing calls on the GPU, through CUDA graphs."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import torch

ROUNDS = 9
PAUSE_SECONDS = 0.005
_QUEUE_CYCLES = 200_000  # keeps the GPU waiting while the host queues a replay


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


class Graph:
    def __init__(self, calls: Sequence[Callable[[], object]]) -> None:
        self.count = len(calls)
        self.graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(_capture_stream()):
            calls[0]()
            self.graph.capture_begin()
            try:
                for call in calls:
                    call()
            finally:
                self.graph.capture_end()
        torch.cuda.synchronize()
        self.graph.replay()

    def microseconds(self) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(_QUEUE_CYCLES)
        start.record()
        self.graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / self.count


def race(graphs: Mapping[str, Graph]) -> dict[str, float]:
    """Replays the contenders in turn and gives each one's median time for a call, in microseconds."""
    times: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(ROUNDS):
        for name, graph in graphs.items():
            time.sleep(PAUSE_SECONDS)
            times[name].append(graph.microseconds())
    return {name: round(statistics.median(samples), 2) for name, samples in times.items()}
