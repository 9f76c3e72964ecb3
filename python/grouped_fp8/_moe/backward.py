"""The expert layer as one step of autograd.

With h the up projection's result, a the activation's and s a row's routing weight, backward has four GEMMs:

    down_dgrad   da = dy @ w_down
    up_dgrad     dx = dh @ w_up, summed over each token's picks
    down_wgrad   dy^T @ (s * a), for each group
    up_wgrad     dh^T @ x, for each group

Between the first and the rest, the activation's backward gives a again, and dh for s * da.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _ops
from .._formats.recipe import PACKED, Recipe
from .._linear.cache import cached_transpose
from .._linear.dgrad import DgradWeight, ForwardWeight, suits_dgrad
from .._linear.operands import Fp8, Operand
from .._linear.projection import (
    Fp8Weight,
    Layout,
    Projection,
    ProjectionGradients,
    WgradOperand,
    bias_grad,
    gradient_layout,
    wgrad,
)
from .._ops.autograd import NeedsGrad, is_recorded, record
from .._records import Record
from .arguments import Layer
from .forward import Options, as_tokens, fused_forward, options_of, projections
from .rows import Dispatched, Rows, SortedRows, Tokens, are_valid, group_of_row
from .wanted import Wanted
from .wgrad import RowsOperand, Scheme, backward_recipe, gradient_recipe, parts, scheme_for


class Gradients(NamedTuple):
    x: Tensor | None
    routing_weights: Tensor | None
    ups: tuple[ProjectionGradients, ...]
    down: ProjectionGradients


_OtherGradients = tuple[Tensor | None, Tensor | None, list[Tensor | None], Tensor | None]  # `_gradients`' first four


def _gradients(
    x: Tensor | None,
    routing_weights: Tensor | None,
    up_biases: list[Tensor | None],
    down_bias: Tensor | None,
    ups: list[Tensor | None],
    down: Tensor | None,
) -> Gradients:
    of_ups = tuple(map(ProjectionGradients, ups, up_biases))
    return Gradients(x, routing_weights, of_ups, ProjectionGradients(down, down_bias))


@dataclass
class Saved(Record):
    """What no wanted gradient needs is None."""

    scheme: Scheme[Any, Any]
    inner: int  # features of an expert
    x: Any  # in the scheme's first stage
    hidden: Tensor | None
    routing_weights: Tensor | None
    ups: tuple[DgradWeight, ...]  # one for each dgrad
    down: DgradWeight | None
    down_bias: Tensor | None

    def backward(self, grad: Tensor) -> Gradients:
        others, wgrads = self._up_to_wgrads(grad)
        return _gradients(*others, *wgrads.run(grad))

    def split(self, grad: Tensor) -> tuple[Gradients, "Wgrads"]:
        others, wgrads = self._up_to_wgrads(grad)
        return _gradients(*others, [None] * len(self.scheme.wanted.ups), None), wgrads

    def _up_to_wgrads(self, grad: Tensor) -> tuple[_OtherGradients, "Wgrads"]:
        """The order of the steps, and what each frees, keep the peak of memory low."""
        scheme, wanted, weights = self.scheme, self.scheme.wanted, self.routing_weights
        hidden, self.hidden = self.hidden, None
        down_bias = wanted.down.bias and bias_grad(scheme.rows.gather(grad, weights), scheme.extents, wanted.down.bias)
        if hidden is None:
            return (None, None, self.up_bias_grads(None), down_bias), Wgrads(self, None, None, None)

        shares_dy = self.down is not None and not self.down.has_prescales
        dy_for_gemm, dy = scheme.prepare(grad, shares_dy) if wanted.down_wgrad else (grad, None)
        da = self.down_dgrad(grad, dy_for_gemm, hidden)
        del dy_for_gemm
        of_ups = [up.prescales() for up in self.ups if isinstance(up, ForwardWeight) and up.has_prescales]
        scheme.prescales = None if not of_ups else of_ups[0] if len(of_ups) == 1 else torch.cat(of_ups, 1)
        found = scheme.differentiate(hidden, da, weights, self.x, dy)
        del hidden, da
        scheme.finish(found)
        d_weights, up_biases = self.routing_weights_grad(grad, found.dots), self.up_bias_grads(found.plain)
        dh_for_dgrads, dh, activated = scheme.for_dgrads(found), found.dh, found.activated
        del found

        dx = wanted.x and self.up_dgrad(grad, dh_for_dgrads, wanted.x)
        del dh_for_dgrads
        return (dx, d_weights, up_biases, down_bias), Wgrads(self, dy, dh, activated)

    def down_dgrad(self, grad: Tensor, dy: Tokens, hidden: Tensor) -> Tensor:
        """The routing weights come in after this product, so that their own gradient can be made from it."""
        if self.down is None:
            return hidden.new_zeros(self.inner, dtype=torch.bfloat16).expand(*hidden.shape[:-1], -1)
        scheme, rows, recipe = self.scheme, self.scheme.rows, self.scheme.options.recipe
        if isinstance(self.down, ForwardWeight) and self.down.has_prescales:  # which differ between a token's picks
            dy = Dispatched(*_ops.quantize_prescaled(grad, self.down.prescales(), scheme.extents, scheme.token_of_row))
        weight = Fp8Weight(*self.down.transposed(grad, recipe))
        return rows.multiply(dy, [weight], gradient_recipe(recipe), torch.bfloat16)

    def up_dgrad(self, grad: Tensor, dh: list[Fp8], layout: Layout) -> Tensor:
        rows, options = self.scheme.rows, self.scheme.options
        recipe, dtypes = gradient_recipe(options.recipe), (options.gemm_dtype, layout.dtype)
        terms = [
            rows.multiply_back(part, Fp8Weight(*weight.transposed(grad, options.recipe)), recipe, *dtypes)
            for part, weight in zip(dh, self.ups, strict=True)
        ]
        return layout.applied_to(sum(terms[1:], terms[0]))

    def down_wgrad(self, grad: Tensor, dy: Any, activated: RowsOperand, layout: Layout) -> Tensor | None:
        return self._wgrad(grad, self.scheme.from_tokens(dy, activated), activated.operand, layout)

    def up_wgrad(self, grad: Tensor, dh: RowsOperand | None) -> list[Tensor | None]:
        """For up, or for gate and up."""
        ups = self.scheme.wanted.ups
        if dh is None:
            return [None] * len(ups)
        x, halves = self.scheme.from_tokens(self.x, dh), self.scheme.split(dh.operand, len(ups))
        return [up.weight and self._wgrad(grad, half, x, up.weight) for half, up in zip(halves, ups, strict=True)]

    def up_bias_grads(self, dh: Tensor | None) -> list[Tensor | None]:
        ups, extents = self.scheme.wanted.ups, self.scheme.extents
        if dh is None:
            return [None] * len(ups)
        return [
            up.bias and bias_grad(half, extents, up.bias) for half, up in zip(parts(dh, len(ups)), ups, strict=True)
        ]

    def routing_weights_grad(self, grad: Tensor, dots: Tensor) -> Tensor | None:
        """`da . a`, which `dots` holds, plus `dy . bias_down`."""
        rows, extents = self.scheme.rows, self.scheme.extents
        if self.routing_weights is None or not self.scheme.wanted.routing_weights:
            return None
        if self.down_bias is not None:
            groups = group_of_row(extents, rows.row_of_each_slot(grad))
            dots = dots + _ops.gather_dot(self.down_bias.to(grad.dtype), groups, grad.flatten(0, -2)).view(dots.shape)
        if isinstance(rows, SortedRows):
            dots = dots.where(are_valid(extents), torch.nan)
        return dots.to(self.routing_weights.dtype)

    def _wgrad(self, grad: Tensor, dy: WgradOperand, x: WgradOperand, layout: Layout) -> Tensor | None:
        scheme = self.scheme
        return wgrad(dy, x, scheme.extents, scheme.rows.count(grad), scheme.options.recipe, layout)


@dataclass
class Wgrads:
    """The last two GEMMs of backward, and their operands in the scheme's first stage."""

    saved: Saved
    dy: Any
    dh: Any
    activated: Any

    def backward(self, grad: Tensor) -> Gradients:
        return _gradients(None, None, self.saved.up_bias_grads(None), None, *self.run(grad))

    def run(self, grad: Tensor) -> tuple[list[Tensor | None], Tensor | None]:
        """The gradients of the up weights and of down's. It frees each operand after its use."""
        saved, scheme, layout = self.saved, self.saved.scheme, self.saved.scheme.wanted.down.weight
        self.dh = None if self.dh is None else scheme.from_rows(self.dh)
        self.activated = None if self.activated is None else scheme.from_rows(self.activated)
        down = layout and saved.down_wgrad(grad, self.dy, self.activated, layout)
        self.dy = self.activated = None
        return saved.up_wgrad(grad, self.dh), down


def _second_half(ups: tuple[Projection, ...], recipe: Recipe) -> Tensor | None:
    """Up's weight, if it can continue gate's in one transposed weight, and so in one dgrad."""
    gate, up, is_read_plain = ups[0].weight, ups[-1].weight, recipe.name not in PACKED and not recipe.keep_weight
    if len(ups) == 2 and isinstance(gate, Tensor) and isinstance(up, Tensor) and is_read_plain:
        return up if gate.dtype == up.dtype else None
    return None


@dataclass
class Inputs(Record):
    function: str
    options: Options
    x: Tensor | Fp8
    x_fp8: Fp8 | None  # if there is one, it is multiplied in x's place, and x serves only the gradients
    routing_weights: Tensor | None
    rows: Rows
    ups: tuple[Projection, ...]
    down: Projection

    def forward(self, needs_grad: NeedsGrad) -> tuple[Tensor, Saved]:
        x, rows, ups, down, recipe = self.x, self.rows, self.ups, self.down, self.options.recipe
        wanted = Wanted(
            gradient_layout(x, needs_grad),
            needs_grad(self.routing_weights),
            tuple(up.gradient_layouts(needs_grad) for up in ups),
            down.gradient_layouts(needs_grad),
        )
        second_half = _second_half(ups, recipe)
        dgrads = 0 if not wanted.up_dgrad else len(ups) if second_half is None else 1
        reads_forward_weights = all(suits_dgrad(each.weight, recipe) for each in (*ups, down))
        options = replace(self.options, recipe=backward_recipe(recipe, reads_forward_weights))
        extents = rows.extents(x if isinstance(x, Tensor) else x.data, options.recipe)
        scheme = scheme_for(options.recipe)(options, wanted, dgrads, rows, extents, rows.token_of_row())
        down.has_dgrad = wanted.down_dgrad
        for up in ups:
            up.has_dgrad = wanted.up_dgrad

        shares_x = self.x_fp8 is None and options.recipe.name == recipe.name
        tokens, saved_x = scheme.save(x, shares_x) if wanted.up_wgrad and isinstance(x, Tensor) else (x, None)
        keeps_hidden = wanted.down_dgrad or wanted.down_wgrad
        y, hidden = fused_forward(
            self.x_fp8 or tokens, rows, ups, down, self.routing_weights, self.options, None, keeps_hidden
        )

        for_dgrads = [up.for_dgrad(recipe, reads_forward_weights) for up in ups[:dgrads]]
        if dgrads and second_half is not None:
            for_dgrads = [ups[0].followed_by(ups[1], second_half)]
        return y, Saved(
            scheme,
            down.weight.shape[2],
            saved_x,
            hidden,
            self.routing_weights,
            tuple(for_dgrads),
            down.for_dgrad(recipe, reads_forward_weights) if wanted.down_dgrad else None,
            down.bias if wanted.routing_weights else None,
        )


def recorded(layer: Layer, x: Operand, rows: Rows, routing_weights: Tensor | None, x_fp8: Fp8 | None = None) -> Tensor:
    """The fused layer, with gradients. `x_fp8`, if given, is multiplied in the place of a plain x."""
    recipe, cache, (ups, down) = layer.recipe, layer.cache, projections(layer)
    tokens = as_tokens(x, recipe)
    if not isinstance(x, Tensor):  # only up's wgrad needs its plain values
        tokens, x_fp8 = (
            (x.dequantize(), tokens) if isinstance(tokens, Fp8) and is_recorded(*layer.ups) else (tokens, None)
        )
    if cache is not None and is_recorded(x, routing_weights, *layer.ups, *layer.up_biases):
        down.cached_transpose = cached_transpose(cache, down.weight, recipe)
    if cache is not None and isinstance(x, Tensor) and x.requires_grad:
        second_half = _second_half(ups, recipe)
        for up in ups if second_half is None else ups[:1]:
            up.cached_transpose = cached_transpose(cache, up.weight, recipe, second_half)
    return record(Inputs(layer.function, options_of(layer), tokens, x_fp8, routing_weights, rows, ups, down))
