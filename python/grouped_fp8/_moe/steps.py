"""The layer in steps that each have their own gradient, so that PyTorch code can run between them.

That code is a callable activation, or a low-rank adapter.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from .. import _ops
from .._arguments import check_like
from .._backends.portable.activation import ActivationGradients
from .._formats.gates import ActivationOptions, activation_options, as_function
from .._formats.recipe import Recipe, stored_recipe
from .._linear.autograd import linear
from .._linear.operands import Fp8, Operand, fp8_activation
from .._ops.autograd import NeedsGrad, check_out_is_not_recorded, guard_export, is_recorded, record
from .._records import Record
from .._tensors.tensor import wrap
from .adapters import Adapter, ends_of_all_rows, unweighted_dtype
from .arguments import Layer
from .forward import as_tokens
from .gating import gates_into_blocks
from .rows import Picks, RoutedRows, Routing, SortedRows, are_valid, group_of_row

_BLOCKWISE = Recipe("blockwise")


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
    is_read: bool = True  # if not, the rows serve only to take a gradient, and nothing is moved

    def forward(self, needs_grad: NeedsGrad) -> tuple[Tensor, _MoveBack]:
        source, weights = self.source, self.weights
        needed = (source.dtype if needs_grad(source) else None, source if needs_grad(weights) else None)
        if self.is_read:
            moved = _moved(source, weights, self.rows, self.to_rows, self.dtype)
        else:
            moved = source.new_zeros(source.shape[1], dtype=self.dtype).expand(self.rows.slot_of_row.shape[0], -1)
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
        dtype = x.dtype if weights is None else unweighted_dtype(x.dtype)  # for the rows' gradient
        if not is_plain and weights is None and not is_recorded(*layer.ups):
            return record(_Move(layer.function, x, None, rows, True, dtype, is_read=False)), Fp8(data, scale), rows
        return _move(layer, x, weights, rows, True, dtype), Fp8(data, scale), rows
    stored = stored_recipe(recipe if isinstance(x, Tensor) else x.recipe, recipe.fold)
    return wrap(data, scale, stored), Fp8(data, scale), rows


def combine(layer: Layer, picks: Tensor, weights: Tensor | None, rows: Routing, out: Tensor | None = None) -> Tensor:
    """The weighted sum of each token's rows."""
    if out is None:
        return _move(layer, picks, weights, rows, False, layer.dtype)
    check_out_is_not_recorded(layer.function, picks)
    return rows.combine(picks, weights, layer.dtype, out)


class _HiddenGradient(NamedTuple):
    hidden: Tensor


@dataclass
class _Activation(Record):
    """A fused activation on bfloat16 rows. The layer's backward kernel gives its result too, each in one pass."""

    function: str
    hidden: Tensor
    ends: Tensor
    inner: int
    options: ActivationOptions

    def _run(self, grad: Tensor, is_forward: bool) -> ActivationGradients:
        wanted = (False, not is_forward, is_forward)
        return ActivationGradients(
            *_ops.activation_backward(self.hidden, grad, self.ends, *[None] * 6, *wanted, *self.options, None, None)
        )

    def forward(self, needs_grad: NeedsGrad) -> tuple[Tensor, "_Activation"]:
        return self._run(self.hidden.new_zeros(self.inner).expand(self.hidden.shape[0], -1), True).activated, self

    def backward(self, grad: Tensor) -> _HiddenGradient:
        return _HiddenGradient(self._run(grad, False).plain)


def _up(layer: Layer, x: Operand, x_fp8: Fp8 | None, rows: SortedRows) -> Tensor:
    options = (layer.recipe, layer.gemm_dtype, layer.cache, None, x_fp8)
    halves = [
        linear(layer.function, x, up, rows.offs, rows.sizes, bias, *options)
        for up, bias in zip(layer.ups, layer.up_biases, strict=True)
    ]
    return halves[0] if len(halves) == 1 else torch.cat(halves, -1)


def _activate(layer: Layer, hidden: Tensor, ends: Tensor | None = None) -> Tensor:
    if ends is not None and layer.is_fused and hidden.dtype == torch.bfloat16:
        step = _Activation(layer.function, hidden, ends, layer.inner, activation_options(layer.activation))
        if is_recorded(hidden):
            return record(step)
        return guard_export(layer.function, step.forward(lambda _: False)[0], hidden)
    activated, shape = as_function(layer.activation)(hidden), (*hidden.shape[:-1], layer.inner)
    return check_like(layer.function, "activation's result", activated, shape, hidden.device)


def _down(layer: Layer, activated: Tensor, rows: SortedRows, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    if out is not None:
        check_out_is_not_recorded(layer.function, activated)  # a callable may have parameters
    in_blocks = None
    # As in the fused sequence, so that an adapter of zeros changes nothing.
    if layer.is_fused and gates_into_blocks(layer.recipe, activation_options(layer.activation), activated.device):
        in_blocks = fp8_activation(activated.detach().bfloat16(), _BLOCKWISE, rows.offs, rows.sizes)
    options = (layer.down_bias, layer.recipe, dtype, layer.cache, out, in_blocks)
    return linear(layer.function, activated, layer.down, rows.offs, rows.sizes, *options)


def on_tokens(layer: Layer, x: Operand, picks: Picks, out: Tensor | None, adapters: Sequence[Adapter] = ()) -> Tensor:
    """`moe`. Adapters need a plain x, routing weights that come after the experts, and no `out`."""
    of_up, of_down = [each for each in adapters if not each.is_down], [each for each in adapters if each.is_down]
    tokens, x_fp8, routed = dispatch(layer, x, picks, is_plain=not all(each.runs_on_tokens(picks) for each in of_up))
    rows, ends = SortedRows(routed.offs, None), ends_of_all_rows(routed) if adapters else routed.offs
    hidden = _up(layer, tokens, x_fp8, rows)
    for adapter in of_up:
        if adapter.runs_on_tokens(picks):
            hidden = hidden + adapter.from_tokens(cast(Tensor, x), picks, routed, ends).to(hidden.dtype)
        else:
            hidden = hidden + adapter.on_rows(cast(Tensor, tokens), ends).to(hidden.dtype)
    del tokens, x_fp8
    activated = _activate(layer, hidden, ends if adapters else None)
    del hidden
    results = _down(
        layer, activated, rows, layer.gemm_dtype if picks.weight_input else unweighted_dtype(layer.gemm_dtype)
    )
    sums = []
    for adapter in of_down:
        if adapter.runs_on_tokens(picks):
            sums.append(adapter.to_tokens(activated, picks, routed, ends).to(layer.dtype))
        else:
            results = results + adapter.on_rows(activated, ends).to(results.dtype)
    del activated
    return sum(sums, combine(layer, results, picks.weights_after, routed, out))


def on_rows(layer: Layer, x: Operand, rows: SortedRows, row_weights: Tensor | None, out: Tensor | None) -> Tensor:
    """`experts`."""
    x_fp8 = fp8_activation(x, layer.recipe, rows.offs, rows.sizes) if len(layer.ups) > 1 else None
    if row_weights is None:
        return _down(layer, _activate(layer, _up(layer, x, x_fp8, rows)), rows, layer.dtype, out)
    results = _down(layer, _activate(layer, _up(layer, x, x_fp8, rows)), rows, unweighted_dtype(layer.gemm_dtype))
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
