"""The benchmark's problems, and the data and routing that every contender gets."""

import csv
import math
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import torch
from torch import Tensor

import grouped_fp8 as g8

HERE = Path(__file__).parent
COLD_BYTES = 300e6  # weights that pass between two uses of the same ones: six times the H100's L2
MIN_CALLS, MAX_CALLS = 4, 96


@dataclass(frozen=True)
class Shape:
    suite: str
    name: str
    G: int
    M: int
    N: int
    K: int


def read_shapes(path: Path) -> list[Shape]:
    with path.open(newline="") as file:
        return [Shape(row["suite"], row["name"], *(int(row[key]) for key in "GMNK")) for row in csv.DictReader(file)]


@cache
def _real_routings() -> list[Tensor]:
    with (HERE / "routing.csv").open(newline="") as file:
        return [torch.tensor([float(n) for n in row["rows_per_expert"].split()]) for row in csv.DictReader(file)]


def draw_sizes(shape: Shape, routing: str, call: int) -> Tensor:
    """Rows per group. Skewed routing stretches a real layer's spread of loads over G groups, in a new order."""
    generator = torch.Generator().manual_seed(call)
    weights = torch.ones(shape.G)
    if routing == "skewed":
        loads = _real_routings()[call % len(_real_routings())].sort().values
        quantiles = ((torch.arange(shape.G) + 0.5) * len(loads) / shape.G).long()
        weights = loads[quantiles][torch.randperm(shape.G, generator=generator)]
    return torch.multinomial(weights, shape.M, replacement=True, generator=generator).bincount(minlength=shape.G)


class Operands:
    """One random set of activations and weights, quantized on demand."""

    def __init__(self, shape: Shape) -> None:
        self.x = torch.randn(shape.M, shape.K, dtype=torch.bfloat16, device="cuda")
        self.w = torch.empty(shape.G, shape.N, shape.K, dtype=torch.bfloat16, device="cuda").normal_(std=shape.K**-0.5)
        self._quantized: dict[str, tuple[g8.QuantizedTensor, g8.QuantizedTensor]] = {}

    def quantized(self, recipe: str) -> tuple[g8.QuantizedTensor, g8.QuantizedTensor]:
        if recipe not in self._quantized:
            self._quantized[recipe] = g8.quantize(self.x, recipe), g8.quantize_weight(self.w, recipe)
        return self._quantized[recipe]

    @cached_property
    def folded(self) -> tuple[g8.QuantizedTensor, g8.QuantizedTensor]:
        x, w = self.quantized("mxfp8")
        return x.fold(), w.fold()


class Call:
    """One of the calls in a graph: a set of operands, and a routing of its own."""

    def __init__(self, shape: Shape, operands: Operands, sizes: Tensor) -> None:
        self.shape, self.operands = shape, operands
        self.host_sizes: list[int] = sizes.tolist()
        self.sizes = sizes.cuda()
        self.offs = self.sizes.cumsum(0).int()

    @property
    def bytes_moved(self) -> int:
        """Active FP8 weights, FP8 input and BF16 output."""
        shape = self.shape
        return sum(size > 0 for size in self.host_sizes) * shape.N * shape.K + shape.M * (shape.K + 2 * shape.N)

    @cached_property
    def reference(self) -> Tensor:
        parts = zip(self.operands.x.split(self.host_sizes), self.operands.w, strict=True)
        return torch.cat([(rows @ weight.T).float() for rows, weight in parts if len(rows)])


def make_calls(shape: Shape, routing: str) -> list[Call]:
    sets = [Operands(shape) for _ in range(math.ceil(COLD_BYTES / (shape.G * shape.N * shape.K)))]
    active = int(draw_sizes(shape, routing, 0).count_nonzero())
    count = min(max(math.ceil(COLD_BYTES / (active * shape.N * shape.K)), MIN_CALLS), MAX_CALLS)
    count = math.ceil(count / len(sets)) * len(sets)
    return [Call(shape, sets[call % len(sets)], draw_sizes(shape, routing, call)) for call in range(count)]
