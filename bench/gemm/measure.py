"""Racing the grouped GEMMs on one problem, and the host's time for one call."""

from functools import partial

import torch

import grouped_fp8 as g8
from grouped_fp8._tools.candidates import expected_result
from grouped_fp8._tools.shapes import Shape
from grouped_fp8._tools.workload import MIN_CALLS, Call, Operands, make_calls, random_routing

from ..harness import Contender, Graph, Work, host_us, race
from ..problems import ALL_ROUTINGS, Problem
from .contenders import CONTENDERS, READ_ALL_WEIGHTS, Runner


class CheckedGraph(Graph):
    """Keeps its runners, whose tensors the graph reads."""

    def __init__(self, contender: Contender[Runner | None], calls: list[Call], reference: torch.Tensor) -> None:
        chosen = calls[:MIN_CALLS] if contender.name in READ_ALL_WEIGHTS else calls
        self.runners = [runner for runner in map(contender.build, chosen) if runner is not None]
        for runner in self.runners[1:]:
            runner.run()  # a peer that compiles on first use must not do so during capture
        result = self.runners[0].stacked(self.runners[0].run())
        contender.check(f"result on {calls[0].shape}", result, reference)
        super().__init__([runner.run for runner in self.runners])


def _read_only_graph(calls: list[Call]) -> tuple[Graph, object]:
    from .triton_kernels import read_only

    counts = (call.bytes_moved // 64 * 16 for call in calls)
    buffers = [torch.randint(1 << 30, (count,), dtype=torch.int32, device="cuda") for count in counts]
    return Graph([partial(read_only, words) for words in buffers]), buffers


def race_peers(shape: Problem, routing: str, names: list[str]) -> dict[str, float]:
    calls = make_calls(shape, ALL_ROUTINGS[routing])
    reference = expected_result(calls[0], "stacked").float()
    applying = (CONTENDERS[name] for name in names if CONTENDERS[name].build(calls[0]))
    graphs: dict[str, Graph] = {each.name: CheckedGraph(each, calls, reference) for each in applying}
    if shape.suite in ("decode", "sparse"):
        graphs["read_only"], _buffers = _read_only_graph(calls)
    return race(graphs)


def time_host(names: list[str]) -> dict[str, float]:
    shape = Shape("", 16, 64, 256, 512)
    call = Call(Operands(shape), random_routing(shape, 0))
    x, w = call.operands.quantized(g8.Recipe("rowwise"))
    calls: dict[str, Work] = {
        "operator": lambda: torch.ops.grouped_fp8.grouped_gemm(x.data, w.data, x.scale, w.scale, call.offs, "rowwise"),
        "grouped_linear": lambda: g8.grouped_linear(x, w, call.offs),
        "grouped_linear, plain x": lambda: g8.grouped_linear(call.operands.x, w, call.offs),
    }
    for name in ("torch_fast", "mslk"):
        if name in names and (runner := CONTENDERS[name].build(call)):
            calls[name] = runner.run
    return {name: host_us(function, calls=300) for name, function in calls.items()}
