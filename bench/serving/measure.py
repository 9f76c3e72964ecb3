"""Checking, timing and profiling the contenders on one layer."""

import re
import statistics
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from grouped_fp8._tools.timing import Graph, race

from ..host import host_microseconds
from ..reference import check
from .layers import Batch, Contender, Forward

_TRIAL_ROUNDS = 3
_HOST_CALLS = 100  # few enough that the launch queue never fills


class LayerGraph(Graph):
    """Keeps the last call's result, so that what is checked is what is timed."""

    def __init__(self, forward: Forward, batch: Batch) -> None:
        self.forward, self.batch = forward, batch
        super().__init__([partial(self._call, call) for call in range(batch.calls)])

    def _call(self, call: int) -> None:
        self.result = self.forward(*self.batch.inputs(call))


class Heat:
    """The contenders on one batch. A peer that fails or is wrong moves to `left_out`; ours raise."""

    def __init__(self, batch: Batch, contenders: list[Contender], left_out: dict[str, str]) -> None:
        self.batch, self.left_out = batch, left_out
        self.graphs: dict[Contender, LayerGraph] = {}
        self.megabytes: dict[str, float] = {}
        # All run before any is captured, because vLLM's shared scratch memory moves when it grows.
        forwards = {contender: self._attempt(contender, self._first_run) for contender in contenders}
        for contender, forward in forwards.items():
            if forward and (graph := self._attempt(contender, lambda _, forward=forward: LayerGraph(forward, batch))):
                self.graphs[contender] = graph

    def _attempt(self, contender: Contender, step: Any) -> Any:
        try:
            return step(contender)
        except Exception as error:
            if contender.name.startswith("ours"):
                raise
            self.left_out[str(contender)] = f"{type(error).__name__}: {error}"
            return None

    def _first_run(self, contender: Contender) -> Forward:
        forward = contender.build(self.batch.weights)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        forward(*self.batch.inputs(0))
        if contender.name.startswith("ours"):
            self.megabytes[contender.name] = round((torch.cuda.max_memory_allocated() - before) / 1e6, 2)
        return forward

    def run(self, routing: str) -> dict[str, Any]:
        self.batch.route(routing)
        expected = self.batch.expected(self.batch.calls - 1)

        def error_of(contender: Contender) -> float:
            graph = self.graphs[contender]
            graph.run()
            return check(f"{contender} with {routing} routing", graph.result, expected, contender.max_error)

        errors = {contender: self._attempt(contender, error_of) for contender in self.graphs}
        right = [contender for contender, error in errors.items() if error is not None]
        trials = race({each: self.graphs[each] for each in right if each.variant}, _TRIAL_ROUNDS, pause=0.002)
        fastest: dict[str, Contender] = {}
        for contender in sorted(right, key=lambda each: trials.get(each, 0)):
            fastest.setdefault(contender.name, contender)
        return {
            "us": race({name: self.graphs[contender] for name, contender in fastest.items()}),
            "variants": {name: contender.variant for name, contender in fastest.items() if contender.variant},
            "errors": {name: round(errors[contender], 4) for name, contender in fastest.items()},
            "megabytes": self.megabytes,
            "left_out": dict(self.left_out),
        }


def host_time(contender: Contender, batch: Batch) -> float:
    return host_microseconds(partial(contender.build(batch.weights), *batch.inputs(0)), _HOST_CALLS)


def kernel_times(events: list[tuple[float, str]], calls: int) -> Iterator[tuple[str, float]]:
    """From the ends and names of the kernels of `calls` calls, each one's median time after the one before it.

    Kernels start before the one ahead ends, so their own durations would add up to more than the call.
    """
    per_call = round(len(events) / calls)  # the profiler may miss the first few
    steps = list(pairwise(sorted(events)))[-per_call * (calls // 2 - 1) :]
    for place in range(per_call):
        name = re.sub(r"^void |\(anonymous namespace\)::|\w+::|[<(].*", "", steps[place][1][1])
        yield name, round(statistics.median(end[0] - start[0] for start, end in steps[place::per_call]), 1)


def profile(contender: Contender, batch: Batch) -> list[tuple[str, float]]:
    graph = LayerGraph(contender.build(batch.weights), batch)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        graph.run()
        graph.run()
        torch.cuda.synchronize()
    on_gpu = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return list(kernel_times([(event.time_range.end, event.name) for event in on_gpu], 2 * batch.calls))
