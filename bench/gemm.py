"""Racing the grouped GEMMs on one problem."""

from functools import partial

import torch

from grouped_fp8._tools.candidates import expected_result
from grouped_fp8._tools.timing import Graph, race
from grouped_fp8._tools.workload import MIN_CALLS, Call, make_calls

from .contenders import CONTENDERS, Contender
from .problems import ALL_ROUTINGS, Problem
from .reference import GEMM_ERROR, check


class CheckedGraph(Graph):
    """Keeps its runners, whose tensors the graph reads."""

    def __init__(self, name: str, contender: Contender, calls: list[Call], reference: torch.Tensor) -> None:
        chosen = calls[:MIN_CALLS] if contender.reads_all_weights else calls
        self.runners = [runner for runner in map(contender.prepare, chosen) if runner is not None]
        for runner in self.runners[1:]:
            runner.run()  # a peer that compiles on first use must not do so during capture
        result = self.runners[0].stacked(self.runners[0].run())
        check(f"{name} on {calls[0].shape}", result, reference, GEMM_ERROR)
        super().__init__([runner.run for runner in self.runners])


def _read_only_graph(calls: list[Call]) -> tuple[Graph, object]:
    from .triton_kernels import read_only

    buffers = [
        torch.randint(1 << 30, (call.bytes_moved // 64 * 16,), dtype=torch.int32, device="cuda") for call in calls
    ]
    return Graph([partial(read_only, words) for words in buffers]), buffers


def race_peers(shape: Problem, routing: str, names: list[str]) -> dict[str, float]:
    calls = make_calls(shape, ALL_ROUTINGS[routing])
    reference = expected_result(calls[0], "stacked").float()
    graphs: dict[str, Graph] = {
        name: CheckedGraph(name, CONTENDERS[name], calls, reference)
        for name in names
        if CONTENDERS[name].prepare(calls[0])
    }
    if shape.suite in ("decode", "sparse"):
        graphs["read_only"], _buffers = _read_only_graph(calls)
    return race(graphs)
