"""Racing the grouped GEMMs on one problem."""

from functools import partial

import torch

import grouped_fp8 as g8

from .contenders import CONTENDERS, OUR_RECIPES, Contender
from .problems import MIN_CALLS, Call, Shape, make_calls
from .timing import Graph, race

# Against the unquantized product. Quantizing both operands to e4m3 costs about 0.038.
_MAX_ERROR = 0.05


class CheckedGraph(Graph):
    """Keeps its runners, whose tensors the graph reads."""

    def __init__(self, name: str, contender: Contender, calls: list[Call]) -> None:
        chosen = calls[:MIN_CALLS] if contender.reads_all_weights else calls
        self.runners = [runner for runner in map(contender.prepare, chosen) if runner is not None]
        for runner in self.runners[1:]:
            runner.run()  # a peer that compiles on first use must not do so during capture
        result, reference = self.runners[0].stacked(self.runners[0].run()), calls[0].reference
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


def race_peers(shape: Shape, routing: str, names: list[str]) -> dict[str, float]:
    calls = make_calls(shape, routing)
    graphs: dict[str, Graph] = {
        name: CheckedGraph(name, CONTENDERS[name], calls) for name in names if CONTENDERS[name].prepare(calls[0])
    }
    if shape.suite in ("decode", "sparse"):
        graphs["read_only"], _buffers = _read_only_graph(calls)
    return race(graphs)


def race_tiles(shape: Shape, routing: str, names: list[str]) -> dict[str, float]:
    """Every configuration of ours, keyed "<contender>/<configuration>"."""
    calls = make_calls(shape, routing)
    graphs = {}
    for name in names:
        for config in g8.configs() if name in OUR_RECIPES else []:
            with g8.override(config):
                # Narrow tiles take minutes over many tokens, and cannot win there.
                if g8.plan(shape.M, shape.N, shape.K, shape.G).tokens * 8 >= min(shape.M / shape.G, 512):
                    graphs[f"{name}/{config}"] = CheckedGraph(f"{name}/{config}", CONTENDERS[name], calls)
    return race(graphs)
