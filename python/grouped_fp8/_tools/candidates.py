"""Checking and timing every tile that the planner could choose for one problem."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _core, _ops
from .._formats.gates import Gate, activation_options
from .._formats.recipe import Recipe, kernel_recipe
from .._formats.storage import ceil_div
from .._linear.function import grouped_linear
from .._linear.operands import Fp8, fp8_both_ways, group_alignment
from .._planning.plan import override, problem_for, target_gpu
from .._tensors.tensor import wrap
from .shapes import Shape
from .timing import Graph, Queued, race
from .workload import MIN_CALLS, Call, Operands, Routing, make_calls

Choice = tuple[str, int]  # a configuration, and the widest that it cuts a group's tiles

_TOLERANCE = 0.05  # of an element's size plus a typical one's; bfloat16 and fast accumulation take a fifth
_GATE_TOLERANCE = 0.15  # a gate multiplies two such elements, and rounds their product to FP8
_ENOUGH_MICROSECONDS = 2000  # for one graph; a call that long has passed more than L2 holds
_LONG_MICROSECONDS = 300
_HOPELESS_RATIO = 2.5


def in_slabs(routing: Routing, fill: float = 1.0) -> Routing:
    """Routes a share of the rows, and drops what does not fit a group's slab."""

    def sizes(shape: Shape, call: int) -> Tensor:
        used = Shape(shape.name, shape.G, max(round(shape.M * fill), 1), shape.N, shape.K)
        return routing(used, call).clamp_max(shape.M // shape.G)

    return sizes


def evenly(shape: Shape, call: int) -> Tensor:
    return torch.full((shape.G,), shape.M // shape.G)


def _forward(call: Call, recipe: Recipe, layout: str, gates: bool) -> Callable[[], Any]:
    x, w = call.operands.quantized(recipe)
    offs, sizes = call.offs if layout == "stacked" else None, call.sizes if layout == "masked" else None
    if layout != "stacked":
        slabs = (call.shape.G, -1)
        x = wrap(x.data.unflatten(0, slabs), x.scale.unflatten(0, slabs) if x.scale.ndim else x.scale, x.recipe)
    if not gates:
        return partial(grouped_linear, x, w, offs, sizes=sizes, recipe=recipe)
    product = (x.data, x.scale, w.data, w.scale, None, recipe.name, recipe.fast_accum, torch.bfloat16)
    gated = partial(_ops.gated_gemm, *product, offs, sizes, *activation_options(Gate()))
    return lambda: wrap(*Fp8(*gated()), Recipe("blockwise"))


def _weight_gradient(call: Call, recipe: Recipe) -> Callable[[], Tensor]:
    x, dy = call.operands.x, call.operands.dy
    extents = _ops.group_extents(x, call.offs, None, group_alignment(recipe))
    (a, a_scale), (b, b_scale) = (fp8_both_ways(operand, extents, recipe, False)[1] for operand in (dy, x))
    operands = (a, b, a_scale, b_scale, extents, len(x), kernel_recipe(recipe), torch.bfloat16)
    return partial(_ops.wgrad_gemm, *operands)


def runner(call: Call, recipe: Recipe, layout: str, gates: bool = False) -> Callable[[], Any]:
    """The GEMM, on operands that are quantized now. With `gates`, its result goes through SwiGLU into FP8."""
    return _weight_gradient(call, recipe) if layout == "wgrad" else _forward(call, recipe, layout, gates)


def expected_result(call: Call, layout: str, dtype: torch.dtype = torch.bfloat16, w: Tensor | None = None) -> Tensor:
    """What `runner` should give, from torch's own products of the unquantized operands, or with `w` as the weight."""
    shape, operands = call.shape, call.operands
    size = (shape.G, shape.N, shape.K) if layout == "wgrad" else (shape.M, shape.N)
    result, first = operands.x.new_zeros(size, dtype=dtype), 0
    for group, count in enumerate(call.host_sizes):
        rows = slice(first, first + count)
        if count and layout == "wgrad":
            torch.mm(operands.dy[rows].T.to(dtype), operands.x[rows].to(dtype), out=result[group])
        elif count:
            torch.mm(operands.x[rows].to(dtype), (operands.w if w is None else w)[group].T.to(dtype), out=result[rows])
        first += count if layout in ("stacked", "wgrad") else shape.M // shape.G
    return result


def candidates(shape: Shape, recipe: Recipe, layout: str, gates: bool = False) -> list[Choice]:
    gpu = target_gpu(None)
    problem = problem_for("tune", shape.M, shape.N, shape.K, shape.G, recipe, layout)
    problem.gates = gates
    return _core.candidates(problem, gpu) if gpu else []


class Trial:
    """One shape, layout and routing, whose data every recipe shares."""

    gates = False

    def __init__(self, shape: Shape, layout: str, routing: Routing) -> None:
        self.shape, self.layout = shape, layout
        self._calls = make_calls(shape, routing)[: MIN_CALLS if layout == "wgrad" else None]
        # Timing needs random mantissas, which draw more power; checking is sharper without them.
        self._exact = Call(Operands(shape, exact=True), routing(shape, 0))

    def _bounds(self, recipe: Recipe) -> tuple[Tensor, Tensor]:
        w = None if self.layout == "wgrad" else self._exact.operands.multiplied_weight(recipe)
        expected = expected_result(self._exact, self.layout, w=w)
        expected = Gate()(expected) if self.gates else expected
        # Each group's gradient grows with its rows.
        typical = torch.linalg.vector_norm(expected, dim=(-2, -1), keepdim=True) / expected.shape[-2:].numel() ** 0.5
        return expected, expected.abs().add_(typical).mul_(_GATE_TOLERANCE if self.gates else _TOLERANCE)

    def _check(self, run: Callable[[], Any], choice: Choice, expected: Tensor, allowed: Tensor) -> None:
        result = run()
        if self.gates:  # which leaves the rows outside the groups unwritten
            result = result.dequantize().reshape_as(expected).where(expected.any(-1, keepdim=True), 0)
        if not (result.view_as(expected).sub_(expected).abs_() <= allowed).all():
            raise RuntimeError(f"{choice[0]} at {choice[1]} tokens gave a wrong result on {self.shape}, {self.layout}")

    def times(self, recipe: Recipe, rounds: int) -> dict[Choice, float]:
        """Microseconds for each candidate, all of which must give the right result."""
        choices = candidates(self.shape, recipe, self.layout)
        choices += candidates(self.shape, recipe, self.layout, gates=True) if self.gates else []
        if not choices:
            return {}
        run_on = partial(runner, recipe=recipe, layout=self.layout, gates=self.gates)
        exact, first = run_on(self._exact), run_on(self._calls[0])
        timer, bounds, once = Queued(first), self._bounds(recipe), {}
        for choice in choices:
            with override(choice[0], tokens=choice[1]):
                self._check(exact, choice, *bounds)
                once[choice] = round(timer.microseconds(), 2)
        best, pool, graphs = min(once.values()), torch.cuda.graph_pool_handle(), {}
        count = ceil_div(_ENOUGH_MICROSECONDS, max(round(best), 1))
        runs = [first, *map(run_on, self._calls[1:count])]
        for choice, microseconds in once.items():
            if microseconds < max(_HOPELESS_RATIO * best, _LONG_MICROSECONDS):
                with override(choice[0], tokens=choice[1]):
                    graphs[choice] = Graph(runs, pool)
        return once | race(graphs, rounds, pause=0.0)


class GateTrial(Trial):
    """An up GEMM with its gate, which a plain tile leaves to a pass of its own."""

    gates = True
