"""The grouped GEMM on checked arguments, with or without gradients."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _ops
from .._formats.recipe import Recipe, dgrad_recipe
from .._formats.table import format_of
from .._ops.autograd import NeedsGrad, guard_export, is_recorded, record
from .._records import Record
from .._tensors.tensor import wrap
from .accumulate import total_of, with_total
from .cache import WeightCache, cached_transpose, cached_weight
from .dgrad import DgradWeight, ForwardWeight, suits_dgrad
from .operands import Fp8, Operand, fp8_activation, fp8_both_ways, fp8_weight, group_alignment, row_count
from .projection import (
    Fp8Weight,
    Layout,
    Projection,
    ProjectionGradients,
    WgradOperand,
    bias_grad,
    gemm,
    gradient_layout,
    wgrad,
)

_ROWWISE = Recipe("rowwise")


class _Gradients(NamedTuple):
    x: Tensor | None
    projection: ProjectionGradients


class _ForDgrad(NamedTuple):
    weight: DgradWeight
    offs: Tensor | None
    sizes: Tensor | None
    layout: Layout

    def run(self, grad: Tensor, dy: Fp8 | None, recipe: Recipe) -> Tensor:
        """`dy` is the gradient in the recipe's format, if that has come free."""
        weight, offs, sizes, layout = self
        own_recipe = _ROWWISE if isinstance(weight, ForwardWeight) else dgrad_recipe(recipe)
        if not isinstance(weight, ForwardWeight):
            dy = dy or fp8_activation(grad, recipe, offs, sizes)
        elif weight.has_prescales:
            extents = _ops.group_extents(grad, offs, sizes, group_alignment(recipe))
            dy = Fp8(*_ops.quantize_prescaled(grad, weight.prescales(), extents, None))
        else:
            dy = fp8_activation(grad, _ROWWISE, offs, sizes)
        dx = gemm(dy, Fp8Weight(*weight.transposed(grad, recipe)), offs, sizes, own_recipe, layout.dtype)
        return layout.applied_to(dx)


class _ForWgrad(NamedTuple):
    x: WgradOperand
    extents: Tensor
    layout: Layout


class _ForBias(NamedTuple):
    extents: Tensor
    layout: Layout


@dataclass
class _Saved(Record):
    """A gradient that is not needed has nothing saved."""

    recipe: Recipe
    for_dgrad: _ForDgrad | None
    for_wgrad: _ForWgrad | None
    for_bias: _ForBias | None

    def backward(self, grad: Tensor) -> _Gradients:
        recipe, dy, dx, dw = self.recipe, None, None, None
        if self.for_wgrad is not None:
            x, extents, layout = self.for_wgrad
            shares_dy = self.for_dgrad is not None and not isinstance(self.for_dgrad.weight, ForwardWeight)
            dy, dy_for_wgrad = _both_ways(grad, extents, recipe, shares_dy)
            dw = wgrad(dy_for_wgrad, x, extents, row_count(grad), recipe, layout)
            del dy_for_wgrad
        if self.for_dgrad is not None:
            dx = self.for_dgrad.run(grad, dy, recipe)
        return _Gradients(dx, ProjectionGradients(dw, self.for_bias and bias_grad(grad, *self.for_bias)))

    def split(self, grad: Tensor) -> tuple[_Gradients, "_Saved"]:
        return replace(self, for_wgrad=None).backward(grad), replace(self, for_dgrad=None, for_bias=None)


def _both_ways(x: Tensor, extents: Tensor, recipe: Recipe, with_rows: bool) -> tuple[Fp8 | None, WgradOperand]:
    """x in FP8, if `with_rows` and if that comes free; and x as wgrad reads it."""
    if recipe.wgrad_bf16:
        return None, x.bfloat16()
    by_rows, transposed = fp8_both_ways(x, extents, recipe, with_rows)
    return by_rows if with_rows else None, transposed


@dataclass
class _Inputs(Record):
    function: str
    x: Operand
    x_fp8: Fp8 | None
    projection: Projection
    offs: Tensor | None
    sizes: Tensor | None
    recipe: Recipe
    out_dtype: torch.dtype

    def forward(self, needs_grad: NeedsGrad) -> tuple[Tensor, _Saved]:
        x, x_fp8, projection, offs, sizes, recipe = (
            self.x,
            self.x_fp8,
            self.projection,
            self.offs,
            self.sizes,
            self.recipe,
        )
        dx, layouts = gradient_layout(x, needs_grad), projection.gradient_layouts(needs_grad)
        for_wgrad, for_bias = None, None
        if layouts.weight or layouts.bias:
            extents = _ops.group_extents(x if isinstance(x, Tensor) else x.data, offs, sizes, group_alignment(recipe))
            for_bias = layouts.bias and _ForBias(extents, layouts.bias)
        if layouts.weight:
            plain = x if isinstance(x, Tensor) else x.dequantize()
            by_rows, x_for_wgrad = _both_ways(plain, extents, recipe, x_fp8 is None and isinstance(x, Tensor))
            x_fp8, for_wgrad = x_fp8 or by_rows, _ForWgrad(x_for_wgrad, extents, layouts.weight)
        x_fp8 = x_fp8 or fp8_activation(x, recipe, offs, sizes)
        projection.has_dgrad = dx is not None
        y = gemm(x_fp8, projection.in_fp8(recipe), offs, sizes, recipe, self.out_dtype)
        for_dgrad = dx and _ForDgrad(
            projection.for_dgrad(recipe, suits_dgrad(projection.weight, recipe)), offs, sizes, dx
        )
        return y, _Saved(recipe, for_dgrad, for_wgrad, for_bias)


def _as_one_group(operand: Operand, is_weight: bool) -> Operand:
    if isinstance(operand, Tensor):
        total = total_of(operand)
        return operand[None] if total is None else with_total(operand[None], total)
    keeps_scale = format_of(operand.recipe.name, is_weight).granularity == "tensor"
    return wrap(operand.data[None], operand.scale if keeps_scale else operand.scale[None], operand.recipe)


def linear(
    function: str,
    x: Operand,
    weight: Operand,
    offs: Tensor | None,
    sizes: Tensor | None,
    bias: Tensor | None,
    recipe: Recipe,
    out_dtype: torch.dtype,
    cache: WeightCache | None,
    out: Tensor | None = None,
    x_fp8: Fp8 | None = None,
) -> Tensor:
    """`x_fp8`, if given, is multiplied in x's place, and x serves only the gradients. `out` must not be recorded."""
    if out is not None or not is_recorded(x, weight, bias):
        a = x_fp8 or fp8_activation(x, recipe, offs, sizes)
        b = Fp8Weight(*cached_weight(cache, weight, recipe) or fp8_weight(weight, recipe), bias)
        y = gemm(a, b, offs, sizes, recipe, out_dtype, out)
        return y if out is not None else guard_export(function, y, x, weight, bias)

    if len(weight.shape) == 2:
        x, weight, bias = _as_one_group(x, False), _as_one_group(weight, True), None if bias is None else bias[None]
        return linear(function, x, weight, None, None, bias, recipe, out_dtype, cache).squeeze(0)
    transposed = cached_transpose(cache, weight, recipe) if isinstance(x, Tensor) and x.requires_grad else None
    projection = Projection(weight, bias, cached_weight(cache, weight, recipe), transposed)
    return record(_Inputs(function, x, x_fp8, projection, offs, sizes, recipe, out_dtype))
