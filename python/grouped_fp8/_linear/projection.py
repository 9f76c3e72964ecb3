"""A weight and its bias, in the forms that a forward GEMM, dgrad and wgrad each need."""

from dataclasses import dataclass
from typing import NamedTuple, final

import torch
from torch import Tensor

from .. import _ops
from .._formats.recipe import MX_WEIGHTS, Recipe, kernel_recipe
from .._ops.autograd import NeedsGrad, written
from .._records import Record
from .accumulate import Total, total_of
from .dgrad import DgradWeight, ForwardWeight, RequantizedWeight
from .operands import Fp8, Operand, as_frozen, fp8_weight, fp8_weight_and_amax

# A transposed copy in FP8 or, under `wgrad_bf16`, the rows themselves in bfloat16.
WgradOperand = Fp8 | Tensor

_ORDERS = {2: ((0, 1), (1, 0)), 3: ((0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0))}


@final
@dataclass
class Layout:
    """What a gradient copies from its input."""

    dtype: torch.dtype
    order: tuple[int, ...] | None  # the dimensions from outermost to innermost; None if they are in order
    total: Total | None = None  # where a weight's gradient is added, under `accumulate`

    def applied_to(self, gradient: Tensor) -> Tensor:
        order = self.order
        if order is None:
            return gradient.to(self.dtype).contiguous()
        dense = gradient.to(self.dtype).permute(order).contiguous()
        return dense.permute([order.index(dim) for dim in range(len(order))])


def gradient_layout(value: object, needs_grad: NeedsGrad) -> Layout | None:
    """None if it needs no gradient. A tensor that is not dense counts as contiguous."""
    if not isinstance(value, Tensor) or not needs_grad(value):
        return None
    if not value.is_contiguous():
        for order in _ORDERS[value.ndim][1:]:
            if value.permute(order).is_contiguous():
                return Layout(value.dtype, order)
    return Layout(value.dtype, None)


class Fp8Weight(NamedTuple):
    """What a GEMM multiplies by, and adds."""

    data: Tensor
    scale: Tensor
    bias: Tensor | None = None


class ProjectionGradients(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None


@dataclass
class GradientLayouts:
    """Of a projection's weight and bias. One that needs no gradient has none."""

    weight: Layout | None
    bias: Layout | None


@dataclass
class Projection(Record):
    weight: Operand
    bias: Tensor | None
    cached: Fp8 | None = None
    cached_transpose: Fp8 | None = None
    has_dgrad: bool = False  # then `in_fp8` also finds `column_amax`, where that comes free
    column_amax: Tensor | None = None
    kept: Operand | None = None  # what `in_fp8` gave, if dgrad is to read that

    def in_fp8(self, recipe: Recipe) -> Fp8Weight:
        fp8 = self.cached
        if recipe.keep_weight and self.has_dgrad and isinstance(self.weight, Tensor):
            fp8 = fp8 or fp8_weight(self.weight, recipe)
            self.kept = as_frozen(fp8, recipe)
        elif fp8 is None and self.has_dgrad:
            fp8, self.column_amax = fp8_weight_and_amax(self.weight, recipe)
        return Fp8Weight(*fp8 or fp8_weight(self.weight, recipe), self.bias)

    def for_dgrad(self, recipe: Recipe, reads_forward_weight: bool) -> DgradWeight:
        weight = self.weight if self.kept is None else self.kept
        if reads_forward_weight:
            return ForwardWeight(*fp8_weight(weight, recipe), self.kept is not None)
        return RequantizedWeight(weight, self.column_amax, self.cached_transpose)

    def followed_by(self, second: "Projection", its_weight: Tensor) -> RequantizedWeight:
        """Gate's and up's plain weights, for one dgrad."""
        maxima = (self.column_amax, second.column_amax)
        amax = None if maxima[0] is None or maxima[1] is None else maxima[0].maximum(maxima[1])
        return RequantizedWeight(self.weight, amax, self.cached_transpose, its_weight)

    def gradient_layouts(self, needs_grad: NeedsGrad) -> GradientLayouts:
        weight = gradient_layout(self.weight, needs_grad)
        if weight is not None:
            weight.total = total_of(self.weight)
        return GradientLayouts(weight, gradient_layout(self.bias, needs_grad))


def gemm(
    a: Fp8,
    weight: Fp8Weight,
    offs: Tensor | None,
    sizes: Tensor | None,
    recipe: Recipe,
    dtype: torch.dtype,
    out: Tensor | None = None,
    row_weights: Tensor | None = None,
) -> Tensor:
    """Rows outside the groups are zero or, in `out`, left as they were."""
    a_scale, (b, b_scale, bias) = a.scale, weight
    scaling = kernel_recipe(recipe, a_scale.ndim == a.data.ndim, b_scale.ndim == b.ndim)
    if out is None:
        return _ops.grouped_gemm(
            a.data, b, a_scale, b_scale, offs, scaling, sizes, bias, recipe.fast_accum, dtype, row_weights
        )
    options = (offs, scaling, sizes, bias, recipe.fast_accum)
    if scaling in MX_WEIGHTS and torch.compiler.is_compiling():  # see _ops/inductor.py
        a_scale = a_scale if a_scale.dtype == torch.float32 else a_scale.view(torch.uint8)
        _ops.mx_gemm_out(out, a.data, b, a_scale, b_scale.view(torch.uint8), *options, row_weights)
    else:
        _ops.grouped_gemm_out(out, a.data, b, a_scale, b_scale, *options, row_weights)
    return written(out)


def wgrad(
    dy: WgradOperand, x: WgradOperand, extents: Tensor, rows: int, recipe: Recipe, layout: Layout
) -> Tensor | None:
    """`dy^T @ x` for each group, or None if that has been added to the layout's total."""
    total = None if layout.total is None else layout.total.tensor()
    # Swapping the operands writes a transposed weight's gradient in its own order.
    is_swapped = layout.order is not None and layout.order[-1] == 1
    a, b = (x, dy) if is_swapped else (dy, x)
    if total is None:
        dw = _wgrad_gemm(a, b, extents, rows, recipe, layout.dtype)
        return layout.applied_to(dw.mT if is_swapped else dw)
    total = total if total.ndim == 3 else total[None]  # a dense weight is one group
    _add_wgrad_gemm(total.mT if is_swapped else total, a, b, extents, rows, recipe)
    return None


def _wgrad_gemm(
    a: WgradOperand, b: WgradOperand, extents: Tensor, rows: int, recipe: Recipe, dtype: torch.dtype
) -> Tensor:
    if isinstance(a, Fp8) and isinstance(b, Fp8):
        return _ops.wgrad_gemm(a.data, b.data, a.scale, b.scale, extents, rows, kernel_recipe(recipe), dtype)
    return _ops.wgrad_gemm_bf16(a, b, extents, dtype)


def _add_wgrad_gemm(
    total: Tensor, a: WgradOperand, b: WgradOperand, extents: Tensor, rows: int, recipe: Recipe
) -> None:
    """The product is rounded to the total's dtype, and then added. `total` may have any strides."""
    if isinstance(a, Fp8) and isinstance(b, Fp8):
        _ops.add_wgrad_gemm(total, a.data, b.data, a.scale, b.scale, extents, rows, kernel_recipe(recipe))
        written(total)
    else:
        total.add_(_wgrad_gemm(a, b, extents, rows, recipe, total.dtype))


def bias_grad(dy: Tensor, extents: Tensor, layout: Layout) -> Tensor:
    """Each group's sum of `dy`."""
    return layout.applied_to(_ops.group_sums(dy, extents))
