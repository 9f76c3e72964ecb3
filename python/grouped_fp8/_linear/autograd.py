"""The grouped GEMM on checked arguments, with or without gradients."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import _ops
from .._formats.recipe import MX_WEIGHTS, Recipe, dgrad_recipe, kernel_recipe
from .._formats.table import format_of
from .._ops.autograd import Tensors, guard_export, is_recorded, record, written
from .._tensors.tensor import wrap
from .cache import WeightCache, cached_weight
from .operands import (
    Fp8,
    Operand,
    fp8_activation,
    fp8_both_ways,
    fp8_transposed_weight,
    fp8_weight,
    group_alignment,
    row_count,
)
from .projection import SAVED, Layout, Projection, as_fp8, joined, layout_of, parts_of, projection


@dataclass
class _Linear:
    """Forward, dgrad, wgrad and the bias's gradient.

    Its inputs are x, the projection's, a quantized x's scale, the groups, and any FP8 form of x that was made earlier.
    """

    name: str
    projection: Projection
    out_dtype: torch.dtype
    x_recipe: Recipe | None
    x_layout: Layout

    def forward(self, inputs: Tensors, wanted: Sequence[bool]) -> tuple[Tensor, Tensors]:
        x_data, *of_weight, x_scale, offs, sizes, ready, ready_scale = inputs
        x, a = joined(x_data, x_scale, self.x_recipe), as_fp8(ready, ready_scale)
        wants_dx, wants_dw, wants_dbias = wanted[:3]
        recipe, extents = self.projection.recipe, None
        for_wgrad: tuple[Tensor, ...] = ()
        if wants_dw or wants_dbias:
            extents = _ops.group_extents(x_data, offs, sizes, group_alignment(recipe))
        if wants_dw and extents is not None:
            plain = x if isinstance(x, Tensor) else x.dequantize()
            if recipe.wgrad_bf16:
                for_wgrad = (plain.to(torch.bfloat16),)
            else:
                with_rows = a is None and isinstance(x, Tensor)
                by_rows, for_wgrad = fp8_both_ways(plain, extents, recipe, with_rows)
                a = by_rows if with_rows else a
        if a is None:
            a = fp8_activation(x, recipe, offs, sizes)
        b, for_dgrad = self.projection.forward_weight(of_weight, wants_dx)
        y = _gemm(a, b, offs, sizes, of_weight[1], recipe, self.out_dtype)
        return y, (extents, *((offs, sizes) if wants_dx else (None, None)), *for_dgrad, *for_wgrad)

    def backward(self, grad: Tensor, saved: Tensors, wanted: Sequence[bool]) -> Tensors:
        extents, offs, sizes, *rest = saved
        wants_dx, wants_dw, wants_dbias = wanted[:3]
        recipe, dx, dw, a = self.projection.recipe, None, None, None
        if wants_dw:
            dy: Tensors
            a, dy = (None, [grad.bfloat16()]) if recipe.wgrad_bf16 else fp8_both_ways(grad, extents, recipe, wants_dx)
            dw = self.projection.wgrad(dy, rest[SAVED:], extents, row_count(grad))
            del dy
        if wants_dx:
            a = a or fp8_activation(grad, recipe, offs, sizes)
            b = self.projection.dgrad_weight(grad, rest[:SAVED])
            dx = _gemm(a, b, offs, sizes, None, dgrad_recipe(recipe), self.x_layout.dtype)
            dx = self.x_layout.applied_to(dx)
        return dx, dw, self.projection.bias_grad(grad, extents) if wants_dbias else None


def _gemm_arguments(
    a: Fp8, b: Fp8, offs: Tensor | None, sizes: Tensor | None, bias: Tensor | None, recipe: Recipe
) -> tuple[object, ...]:
    return a[0], b[0], a[1], b[1], offs, kernel_recipe(recipe), sizes, bias, recipe.fast_accum


def _gemm(
    a: Fp8, b: Fp8, offs: Tensor | None, sizes: Tensor | None, bias: Tensor | None, recipe: Recipe, dtype: torch.dtype
) -> Tensor:
    return _ops.grouped_gemm(*_gemm_arguments(a, b, offs, sizes, bias, recipe), dtype)


def _as_one_group(operand: Operand, is_weight: bool) -> Operand:
    if isinstance(operand, Tensor):
        return operand[None]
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
        b = cached_weight(cache, weight, recipe) or fp8_weight(weight, recipe)
        arguments = _gemm_arguments(a, b, offs, sizes, bias, recipe)
        if out is None:
            return guard_export(function, _ops.grouped_gemm(*arguments, out_dtype), x, weight, bias)
        if kernel_recipe(recipe) in MX_WEIGHTS and torch.compiler.is_compiling():
            scales = (a[1] if a[1].dtype == torch.float32 else a[1].view(torch.uint8), b[1].view(torch.uint8))
            _ops.mx_gemm_out(out, a[0], b[0], *scales, offs, kernel_recipe(recipe), sizes, bias)
        else:
            _ops.grouped_gemm_out(out, *arguments)
        return written(out)

    if len(weight.shape) == 2:
        x, weight, bias = _as_one_group(x, False), _as_one_group(weight, True), None if bias is None else bias[None]
        return linear(function, x, weight, None, None, bias, recipe, out_dtype, cache).squeeze(0)
    x_data, x_scale, x_recipe = parts_of(x)
    transposed = cached_weight(cache, weight, recipe, fp8_transposed_weight) if x_data.requires_grad else None
    described, of_weight = projection(weight, bias, recipe, cache, transposed)
    step = _Linear(function, described, out_dtype, x_recipe, layout_of(x_data))
    return record(step, x_data, *of_weight, x_scale, offs, sizes, *(x_fp8 or (None, None)))
