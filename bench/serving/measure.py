"""Checking, timing and profiling the contenders on one layer."""

import statistics
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from ..harness import AddedMemory, Contender, Graph, Kernel, Row, attempt_each, host_us, profile_kernels, race
from .layers import Batch, Forward

_TRIAL_ROUNDS = 3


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
        self.megabytes: dict[str, float] = {}
        # All run before any is captured, because vLLM's shared scratch memory moves when it grows.
        forwards = attempt_each(contenders, self._first_run, left_out)
        self.graphs = attempt_each(forwards, lambda contender: LayerGraph(forwards[contender], batch), left_out)

    def _first_run(self, contender: Contender) -> Forward:
        forward = contender.build(self.batch.weights)
        memory = AddedMemory()
        forward(*self.batch.inputs(0))
        if contender.is_ours:
            self.megabytes[contender.name] = round(memory.peak() / 1e6, 2)
        return forward

    def run(self, routing: str) -> Row:
        self.batch.route(routing)
        expected = self.batch.expected(self.batch.calls - 1)

        def error_of(contender: Contender) -> float:
            graph = self.graphs[contender]
            graph.run()
            return contender.check(f"result with {routing} routing", graph.result, expected)

        errors = attempt_each(self.graphs, error_of, self.left_out)
        trials = race({each: self.graphs[each] for each in errors if each.variant}, _TRIAL_ROUNDS, pause=0.002)
        fastest: dict[str, Contender] = {}
        for contender in sorted(errors, key=lambda each: trials.get(each, 0)):
            fastest.setdefault(contender.name, contender)
        return {
            "us": race({name: self.graphs[contender] for name, contender in fastest.items()}),
            "variants": {name: contender.variant for name, contender in fastest.items() if contender.variant},
            "errors": {name: errors[contender] for name, contender in fastest.items()},
            "megabytes": self.megabytes,
            "left_out": dict(self.left_out),
        }


def host_time(contender: Contender, batch: Batch) -> float:
    return host_us(partial(contender.build(batch.weights), *batch.inputs(0)), calls=100)


def kernel_times(kernels: list[Kernel], calls: int) -> Iterator[tuple[str, float]]:
    """From the kernels of `calls` calls, each one's median time after the one before it.

    Kernels start before the one ahead ends, so their own durations would add up to more than the call.
    """
    per_call = round(len(kernels) / calls)  # the profiler may miss the first few
    steps = list(pairwise(sorted(kernels, key=lambda kernel: kernel.end)))[-per_call * (calls // 2 - 1) :]
    for place in range(per_call):
        times = (kernel.end - before.end for before, kernel in steps[place::per_call])
        yield steps[place][1].short_name, round(statistics.median(times), 1)


def profile(contender: Contender, batch: Batch) -> list[tuple[str, float]]:
    graph = LayerGraph(contender.build(batch.weights), batch)
    return list(kernel_times(profile_kernels(graph.run, graph.run), 2 * batch.calls))
