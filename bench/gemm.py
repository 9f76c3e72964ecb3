"""Racing the grouped GEMMs on one problem."""

from functools import partial

import torch

from grouped_fp8._tools.candidates import expected_result
from grouped_fp8._tools.timing import Graph, race
from grouped_fp8._tools.workload import MIN_CALLS, Call, make_calls

from .contenders import CONTENDERS, Contender
from .problems import ROUTINGS, Problem

# Against the unquantized product. Quantizing both operands to e4m3 costs about 0.038.
_MAX_ERROR = 0.05


class CheckedGraph(Graph):
    """Keeps its runners, whose tensors the graph reads."""

    def __init__(self, name: str, contender: Contender, calls: list[Call], reference: torch.Tensor) -> None:
        chosen = calls[:MIN_CALLS] if contender.reads_all_weights else calls
        self.runners = [runner for runner in map(contender.prepare, chosen) if runner is not None]
        for runner in self.runners[1:]:
            runner.run()  # a peer that compiles on first use must not do so during capture
        result = self.runners[0].stacked(self.runners[0].run())
        error = ((result - reference).norm() / reference.norm()).item()
        if not error < _MAX_ERROR:
            raise RuntimeError(f"{name} is wrong on {calls[0].shape}: relative error {error:.3g}")
        super().__init__([runner.run for runner in self.runners])


def _read_only_graph(calls: list[Call]) -> tuple[Graph, object]:
    from .triton_kernels import read_only

    buffers = [
        torch.randint(1 << 30, (call.bytes_moved // 64 * 16,), dtype=torch.int32, device="cuda") for call in calls
    ]
    return Graph([partial(read_only, words) for words in buffers]), buffers


def race_peers(shape: Problem, routing: str, names: list[str]) -> dict[str, float]:
    calls = make_calls(shape, ROUTINGS[routing])
    reference = expected_result(calls[0], "stacked").float()
    graphs: dict[str, Graph] = {
        name: CheckedGraph(name, CONTENDERS[name], calls, reference)
        for name in names
        if CONTENDERS[name].prepare(calls[0])
    }
    if shape.suite in ("decode", "sparse"):
        graphs["read_only"], _buffers = _read_only_graph(calls)
    return race(graphs)
