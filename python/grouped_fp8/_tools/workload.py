"""The data and routing that a problem is timed on."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from .._formats.recipe import PACKED, Recipe
from .._formats.storage import ceil_div
from .._tensors.quantize import quantize, quantize_weight
from .._tensors.tensor import QuantizedTensor
from .shapes import Shape

COLD_BYTES = 300_000_000  # weights that pass between two uses of the same ones: six times the H100's L2
MIN_CALLS, MAX_CALLS = 4, 96
_DEQUANTIZED_AT_ONCE = 1 << 28  # weights

Routing = Callable[[Shape, int], Tensor]  # the rows of each group, in a call with this number


def route(shape: Shape, loads: Tensor, generator: torch.Generator) -> Tensor:
    return torch.multinomial(loads, shape.M, replacement=True, generator=generator).bincount(minlength=shape.G)


def random_routing(shape: Shape, call: int, skew: float = 0.0) -> Tensor:
    """Each row goes to a random group. `skew` is the standard deviation of the log of the groups' loads."""
    generator = torch.Generator().manual_seed(call)
    loads = (skew * torch.randn(shape.G, generator=generator)).softmax(0) if skew else torch.ones(shape.G)
    return route(shape, loads, generator)


def random_values(*size: int, std: float = 1.0, exact: bool = False) -> Tensor:
    """With `exact`, each is 1.75 times a power of two, which every FP8 recipe quantizes with no error."""
    values = torch.empty(size, dtype=torch.bfloat16, device="cuda").normal_(std=std)
    if exact:
        values.view(torch.int16).bitwise_and_(-0x80).bitwise_or_(0x60)
    return values


class Operands:
    """One random set of activations and weights, made and quantized on demand."""

    def __init__(self, shape: Shape, exact: bool = False) -> None:
        self.shape, self._exact = shape, exact
        self._quantized: dict[tuple[str, bool], tuple[QuantizedTensor, QuantizedTensor]] = {}

    @cached_property
    def x(self) -> Tensor:
        return random_values(self.shape.M, self.shape.K, exact=self._exact)

    @cached_property
    def dy(self) -> Tensor:
        return random_values(self.shape.M, self.shape.N, exact=self._exact)

    @cached_property
    def w(self) -> Tensor:
        return random_values(self.shape.G, self.shape.N, self.shape.K, std=self.shape.K**-0.5, exact=self._exact)

    def multiplied_weight(self, recipe: Recipe) -> Tensor:
        """`w`, but with the rounding to 4 bits if the recipe has that."""
        if recipe.name not in PACKED:
            return self.w
        w, result = self.quantized(recipe)[1], torch.empty_like(self.w)
        step = ceil_div(_DEQUANTIZED_AT_ONCE, self.shape.N * self.shape.K)
        for part, data, scale in zip(result.split(step), w.data.split(step), w.scale.split(step), strict=True):
            part.copy_(QuantizedTensor(data, scale, recipe).dequantize())
        return result

    def quantized(self, recipe: Recipe) -> tuple[QuantizedTensor, QuantizedTensor]:
        key = recipe.name, recipe.fold
        if key not in self._quantized:
            x, w = quantize(self.x, recipe.name), quantize_weight(self.w, recipe.name)
            self._quantized[key] = (x.fold(), w.fold()) if recipe.fold else (x, w)
        return self._quantized[key]


class Call:
    """One of the calls in a graph: a set of operands, and a routing of its own."""

    def __init__(self, operands: Operands, sizes: Tensor) -> None:
        self.shape, self.operands = operands.shape, operands
        self.host_sizes: list[int] = sizes.tolist()
        self.sizes = sizes.cuda()
        self.offs = self.sizes.cumsum(0).int()

    @property
    def bytes_moved(self) -> int:
        """Active FP8 weights, FP8 input and BF16 output."""
        shape = self.shape
        return sum(size > 0 for size in self.host_sizes) * shape.N * shape.K + shape.M * (shape.K + 2 * shape.N)


def make_calls(shape: Shape, routing: Routing) -> list[Call]:
    """Enough calls, on enough sets of operands, that each finds its weights out of L2."""
    # Where the rows are that large, they evict the weights themselves.
    most = min(ceil_div(4 * COLD_BYTES, shape.M * shape.K), MAX_CALLS)
    sets = [Operands(shape) for _ in range(min(ceil_div(COLD_BYTES, shape.G * shape.N * shape.K), most))]
    active = max(int(routing(shape, 0).count_nonzero()), 1)
    count = max(min(ceil_div(COLD_BYTES, active * shape.N * shape.K), most), MIN_CALLS)
    count = ceil_div(count, len(sets)) * len(sets)
    return [Call(sets[call % len(sets)], routing(shape, call)) for call in range(count)]
