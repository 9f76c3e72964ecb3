"""How time and memory grow at ten times the rows and the groups."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import grouped_fp8 as g8
from grouped_fp8._tools.shapes import Shape
from grouped_fp8._tools.workload import Call, Operands, random_routing

from .harness import AddedMemory, Parser, Queued, Work, describe_run, document, race, table

USUAL = [Shape("decode", 384, 1024, 512, 2048), Shape("prefill", 128, 32768, 1536, 2048)]
GROWTH = {"10 M": (1, 10), "10 G": (10, 1), "both": (10, 10)}
RECIPES = ("rowwise", "blockwise", "mxfp8")


def _serve(call: Call, recipe: Any) -> Work:
    return partial(g8.grouped_linear, call.operands.x, g8.quantize_weight(call.operands.w, recipe), call.offs)


def _train(call: Call, recipe: Any) -> Work:
    x, w = (tensor.detach().requires_grad_() for tensor in (call.operands.x, call.operands.w))
    return lambda: torch.autograd.grad(g8.grouped_linear(x, w, call.offs, recipe=recipe), (x, w), call.operands.dy)


def _measure(run: Work) -> tuple[float, float]:
    """Microseconds, and the peak megabytes beyond the inputs."""
    timed = Queued(run)
    memory = AddedMemory()
    return race({0: timed}, rounds=5)[0], memory.peak() / 1e6


def _rows(usual: Shape) -> Iterator[list[object]]:
    shapes = [Shape("", usual.G * g, usual.M * m, usual.N, usual.K) for g, m in [(1, 1), *GROWTH.values()]]
    calls = [Call(Operands(shape), random_routing(shape, 0)) for shape in shapes]
    for name, prepare in (("forward", _serve), ("forward and backward", _train)):
        for recipe in RECIPES:
            (us, megabytes), *grown = (_measure(prepare(call, recipe)) for call in calls)
            ratios = (f"{time / us:.1f}x / {memory / megabytes:.1f}x" for time, memory in grown)
            yield [f"{usual.G}, {usual.M}, {usual.N}, {usual.K}", name, recipe, f"{us:.0f} / {megabytes:.0f}", *ratios]


def main() -> None:
    output = Parser("bench.scaling", __doc__, output="-scaling.md").parse_for_gpu().output
    rows = table(["G, M, N, K", "pass", "recipe", "usual", *GROWTH], (row for usual in USUAL for row in _rows(usual)))
    text = document(describe_run(), "Microseconds / peak megabytes", rows)
    output.write_text(text)
    print(text)


if __name__ == "__main__":
    main()
