"""The layer in steps that each have their own gradient, so that PyTorch code can run between them.

That code is a callable activation, or a low-rank adapter.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from .. import _ops
from .._arguments import check_like
from .._formats.gates import as_function
from .._formats.recipe import stored_recipe
from .._linear.autograd import linear
from .._linear.operands import Fp8, Operand, fp8_activation
from .._ops.autograd import NeedsGrad, check_out_is_not_recorded, guard_export, is_recorded, record
from .._records import Record
from .._tensors.tensor import wrap
from .arguments import Layer
from .forward import as_tokens
from .rows import Picks, RoutedRows, Routing, SortedRows, are_valid, group_of_row

_RANK_ALIGNMENT = 8  # torch's grouped GEMM needs rows of whole 16-byte units


class Adapter(NamedTuple):
    """Adds `lora_b @ lora_a` to a projection's weight. It runs beside the FP8 GEMM, so no weight is rebuilt."""

    is_down: bool
    lora_a: Tensor  # [G, r, K]
    lora_b: Tensor  # [G, N, r]

    def product(self, rows: Tensor, offs: Tensor) -> Tensor:
        dtype = torch.bfloat16 if rows.is_cuda else _unweighted_dtype(rows.dtype)  # on a GPU, others make the host wait
        padding = -self.lora_a.shape[1] % _RANK_ALIGNMENT
        lora_a = functional.pad(self.lora_a.to(dtype), (0, 0, 0, padding)).contiguous()
        lora_b = functional.pad(self.lora_b.to(dtype), (0, padding)).contiguous()
        # torch leaves rows past the last group unwritten, so that group takes them too.
        offs = functional.pad(offs[:-1], (0, 1), value=rows.shape[0])
        reduced = functional.grouped_mm(rows.to(dtype), lora_a.mT, offs=offs)
        return functional.grouped_mm(reduced, lora_b.mT, offs=offs)


def _unweighted_dtype(dtype: torch.dtype) -> torch.dtype:
    """For values that a routing weight has yet to multiply, which may be too large for float16 until then."""
    return torch.float32 if dtype == torch.float16 else dtype


class _MoveGradients(NamedTuple):
    source: Tensor | None
    weights: Tensor | None


@dataclass
class _MoveBack(Record):
    rows: Routing
    to_rows: bool
    weights: Tensor | None
    source_dtype: torch.dtype | None  # if the source needs a gradient
    source: Tensor | None  # if the weights do

    def backward(self, grad: Tensor) -> _MoveGradients:
        source_grad = None
        if self.source_dtype is not None:
            source_grad = _moved(grad, self.weights, self.rows, not self.to_rows, self.source_dtype)
        if self.source is None or self.weights is None:
            return _MoveGradients(source_grad, None)
        of_rows, of_tokens = (grad, self.source) if self.to_rows else (self.source, grad)
        dots = _ops.gather_dot(of_rows, self.rows.row_of_slot, of_tokens.to(of_rows.dtype))
        return _MoveGradients(source_grad, dots.to(self.weights.dtype))


@dataclass
class _Move(Record):
    """Each direction is the other's gradient."""

    function: str
    source: Tensor
    weights: Tensor | None
    rows: Routing
    to_rows: bool
    dtype: torch.dtype

    def forward(self, needs_grad: NeedsGrad) -> tuple[Tensor, _MoveBack]:
        source, weights = self.source, self.weights
        needed = (source.dtype if needs_grad(source) else None, source if needs_grad(weights) else None)
        moved = _moved(source, weights, self.rows, self.to_rows, self.dtype)
        return moved, _MoveBack(self.rows, self.to_rows, weights, *needed)


def _moved(source: Tensor, weights: Tensor | None, rows: Routing, to_rows: bool, dtype: torch.dtype) -> Tensor:
    return rows.gather(source, weights, dtype) if to_rows else rows.combine(source, weights, dtype)


def _move(
    layer: Layer, source: Tensor, weights: Tensor | None, rows: Routing, to_rows: bool, dtype: torch.dtype
) -> Tensor:
    if is_recorded(source, weights):
        return record(_Move(layer.function, source, weights, rows, to_rows, dtype))
    return guard_export(layer.function, _moved(source, weights, rows, to_rows, dtype), source, weights)


def dispatch(layer: Layer, x: Operand, picks: Picks, is_plain: bool = False) -> tuple[Operand, Fp8, RoutedRows]:
    """Each row's token: plain if that is asked for or a gradient needs it, and as the up GEMM reads it."""
    recipe, weights = layer.recipe, picks.weights_before
    (data, scale), rows = picks.dispatch(as_tokens(x, recipe), layer.groups, recipe)
    if isinstance(x, Tensor) and (is_plain or is_recorded(x, weights, *layer.ups)):
        dtype = x.dtype if weights is None else _unweighted_dtype(x.dtype)  # for the rows' gradient
        return _move(layer, x, weights, rows, True, dtype), Fp8(data, scale), rows
    stored = stored_recipe(recipe if isinstance(x, Tensor) else x.recipe, recipe.fold)
    return wrap(data, scale, stored), Fp8(data, scale), rows


def combine(layer: Layer, picks: Tensor, weights: Tensor | None, rows: Routing, out: Tensor | None = None) -> Tensor:
    """The weighted sum of each token's rows."""
    if out is None:
        return _move(layer, picks, weights, rows, False, layer.dtype)
    check_out_is_not_recorded(layer.function, picks)
    return rows.combine(picks, weights, layer.dtype, out)


def _adapted(result: Tensor, x: Operand, rows: SortedRows, adapters: Sequence[Adapter]) -> Tensor:
    for adapter in adapters:
        result = result + adapter.product(cast(Tensor, x), cast(Tensor, rows.offs)).to(result.dtype)
    return result


def _up(layer: Layer, x: Operand, x_fp8: Fp8 | None, rows: SortedRows, adapters: Sequence[Adapter] = ()) -> Tensor:
    """The up GEMMs, and the activation."""
    options = (layer.recipe, layer.gemm_dtype, layer.cache, None, x_fp8)
    halves = [
        linear(layer.function, x, up, rows.offs, rows.sizes, bias, *options)
        for up, bias in zip(layer.ups, layer.up_biases, strict=True)
    ]
    hidden = _adapted(halves[0] if len(halves) == 1 else torch.cat(halves, -1), x, rows, adapters)
    del halves
    activated, shape = as_function(layer.activation)(hidden), (*hidden.shape[:-1], layer.inner)
    return check_like(layer.function, "activation's result", activated, shape, hidden.device)


def _down(layer: Layer, activated: Tensor, rows: SortedRows, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    if out is not None:
        check_out_is_not_recorded(layer.function, activated)  # a callable may have parameters
    options = (layer.down_bias, layer.recipe, dtype, layer.cache, out)
    return linear(layer.function, activated, layer.down, rows.offs, rows.sizes, *options)


def on_tokens(layer: Layer, x: Operand, picks: Picks, out: Tensor | None, adapters: Sequence[Adapter] = ()) -> Tensor:
    """`moe`. Adapters need a plain x."""
    of_up, of_down = [each for each in adapters if not each.is_down], [each for each in adapters if each.is_down]
    tokens, x_fp8, routed = dispatch(layer, x, picks, is_plain=bool(of_up))
    rows = SortedRows(routed.offs, None)
    activated = _up(layer, tokens, x_fp8, rows, of_up)
    del tokens, x_fp8
    dtype = layer.gemm_dtype if picks.weight_input else _unweighted_dtype(layer.gemm_dtype)
    results = _adapted(_down(layer, activated, rows, dtype), activated, rows, of_down)
    del activated
    return combine(layer, results, picks.weights_after, routed, out)


def on_rows(layer: Layer, x: Operand, rows: SortedRows, row_weights: Tensor | None, out: Tensor | None) -> Tensor:
    """`experts`."""
    x_fp8 = fp8_activation(x, layer.recipe, rows.offs, rows.sizes) if len(layer.ups) > 1 else None
    if row_weights is None:
        return _down(layer, _up(layer, x, x_fp8, rows), rows, layer.dtype, out)
    results = _down(layer, _up(layer, x, x_fp8, rows), rows, _unweighted_dtype(layer.gemm_dtype))
    # Each row is a token with one pick, unless it lies outside the groups. Bad groups have made every row NaN.
    extents, own_row = rows.extents(results, layer.recipe), rows.row_of_each_slot(results)
    is_written = (group_of_row(extents, own_row) >= 0) | ~are_valid(extents)
    index = own_row.where(is_written, -1)
    as_picks = Routing(index, index[:, 0])
    y = combine(layer, results.flatten(0, -2), row_weights.reshape(-1, 1), as_picks).view(results.shape)
    if out is None:
        return y
    check_out_is_not_recorded(layer.function, y)
    return out.copy_(y.where(is_written.view(*y.shape[:-1], 1), out))
