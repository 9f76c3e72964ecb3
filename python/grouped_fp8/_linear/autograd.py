"""The differentiable grouped GEMM, for the three grouped layouts."""

from typing import Any

import torch
from torch import Tensor

from .. import _ops
from .._formats.recipe import Recipe, kernel_recipe
from .._formats.tensor import QuantizedTensor, wrap
from .operands import (
    Fp8,
    Operand,
    fp8_activation,
    fp8_both_ways,
    fp8_transposed_weight,
    fp8_weight,
    fp8_weight_and_maxima,
    group_alignment,
    row_count,
)

_Parts = tuple[Tensor, Tensor | None, Recipe | None]


def _split(operand: Operand) -> _Parts:
    """Autograd and torch.compile follow only the tensors that are arguments themselves."""
    if isinstance(operand, QuantizedTensor):
        return operand.data, operand.scale, operand.recipe
    return operand, None, None


def _join(data: Tensor, scale: Tensor | None, recipe: Recipe | None) -> Operand:
    return data if scale is None or recipe is None else wrap(data, scale, recipe)


def _multiply(
    a: Fp8, b: Fp8, offs: Tensor | None, sizes: Tensor | None, bias: Tensor | None, recipe: Recipe, dtype: torch.dtype
) -> Tensor:
    return _ops.grouped_gemm(a[0], b[0], a[1], b[1], offs, kernel_recipe(recipe), sizes, bias, recipe.fast_accum, dtype)


def _order(tensor: Tensor) -> tuple[int, ...]:
    """The dimensions from outermost to innermost, if the tensor is dense; otherwise in their own order."""
    orders = (
        ((0, 1), (1, 0)) if tensor.ndim == 2 else ((0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0))
    )
    for order in orders:
        if tensor.permute(order).is_contiguous():
            return order
    return orders[0]


def _in_order(gradient: Tensor, order: tuple[int, ...]) -> Tensor:
    return gradient.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


def _weight_gradient(dy: tuple[Tensor, ...], x: tuple[Tensor, ...], extents: Tensor, rows: int, ctx: Any) -> Tensor:
    # Swapping the operands writes a transposed weight's gradient in its own order.
    swapped = ctx.weight_order[-1] == 1
    a, b = (x, dy) if swapped else (dy, x)
    if ctx.recipe.wgrad_bf16:
        gradient = _ops.wgrad_gemm_bf16(a[0], b[0], extents, ctx.weight_dtype)
    else:
        gradient = _ops.wgrad_gemm(a[0], b[0], a[1], b[1], extents, rows, kernel_recipe(ctx.recipe), ctx.weight_dtype)
    return _in_order(gradient.mT if swapped else gradient, ctx.weight_order)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x_data: Tensor,
        weight_data: Tensor,
        bias: Tensor | None,
        x_scale: Tensor | None,
        weight_scale: Tensor | None,
        offs: Tensor | None,
        sizes: Tensor | None,
        x_recipe: Recipe | None,
        weight_recipe: Recipe | None,
        recipe: Recipe,
        out_dtype: torch.dtype,
        wanted: tuple[bool, bool, bool],
    ) -> Tensor:
        x, weight = _join(x_data, x_scale, x_recipe), _join(weight_data, weight_scale, weight_recipe)
        wants_dx, wants_dw, wants_dbias = wanted
        extents = _ops.group_extents(x_data, offs, sizes, group_alignment(recipe)) if wants_dw or wants_dbias else None
        kept: tuple[Tensor, ...] = ()
        a = None
        if wants_dw and extents is not None:
            is_plain = isinstance(x, Tensor)
            plain = x if isinstance(x, Tensor) else x.dequantize()
            if recipe.wgrad_bf16:
                kept = (plain.to(torch.bfloat16),)
            else:
                by_rows, kept = fp8_both_ways(plain, extents, recipe, is_plain)
                a = by_rows if is_plain else None
        a = fp8_activation(x, recipe, offs, sizes) if a is None else a
        b, maxima = fp8_weight_and_maxima(weight, recipe) if wants_dx else (fp8_weight(weight, recipe), None)

        ctx.recipe, ctx.weight_recipe, ctx.wanted = recipe, weight_recipe, wanted
        ctx.x_dtype, ctx.x_order = x_data.dtype, _order(x_data)
        ctx.weight_dtype, ctx.weight_order = weight_data.dtype, _order(weight_data)
        ctx.bias_dtype, ctx.bias_order = (bias.dtype, _order(bias)) if bias is not None else (None, None)
        # The weight itself, not an FP8 copy: it costs nothing, and FSDP can still free it between the passes.
        for_dx = (weight_data, weight_scale, maxima, offs, sizes) if wants_dx else (None,) * 5
        ctx.save_for_backward(extents, *for_dx, *kept)
        return _multiply(a, b, offs, sizes, bias, recipe, out_dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("grouped_linear: has no second derivative, so create_graph=True is not supported")
        extents, weight_data, weight_scale, maxima, offs, sizes, *kept = ctx.saved_tensors
        wants_dx, wants_dw, wants_dbias = ctx.wanted
        recipe = ctx.recipe
        dx = dw = dbias = by_rows = None
        if wants_dw:
            if recipe.wgrad_bf16:
                dw = _weight_gradient((dy.to(torch.bfloat16),), tuple(kept), extents, row_count(dy), ctx)
            else:
                by_rows, transposed = fp8_both_ways(dy, extents, recipe, wants_dx)
                dw = _weight_gradient(transposed, tuple(kept), extents, row_count(dy), ctx)
                del transposed
        if wants_dx:
            a = fp8_activation(dy, recipe, offs, sizes) if by_rows is None else by_rows
            b = fp8_transposed_weight(_join(weight_data, weight_scale, ctx.weight_recipe), recipe, maxima)
            dx = _in_order(_multiply(a, b, offs, sizes, None, recipe, ctx.x_dtype), ctx.x_order)
        if wants_dbias:
            dbias = _in_order(_ops.group_sums(dy, extents).to(ctx.bias_dtype), ctx.bias_order)
        return (dx, dw, dbias, *[None] * 9)


def _as_one_group(operand: Operand, is_weight: bool) -> Operand:
    if isinstance(operand, Tensor):
        return operand[None]
    keeps_scale = operand.recipe.name == "tensorwise" and not is_weight
    return wrap(operand.data[None], operand.scale if keeps_scale else operand.scale[None], operand.recipe)


def differentiable_linear(
    x: Operand,
    weight: Operand,
    offs: Tensor | None,
    sizes: Tensor | None,
    bias: Tensor | None,
    recipe: Recipe,
    out_dtype: torch.dtype,
) -> Tensor:
    if len(weight.shape) == 2:
        x, weight, bias = _as_one_group(x, False), _as_one_group(weight, True), None if bias is None else bias[None]
        return differentiable_linear(x, weight, None, None, bias, recipe, out_dtype).squeeze(0)
    (x_data, x_scale, x_recipe), (weight_data, weight_scale, weight_recipe) = _split(x), _split(weight)
    wanted = (x_data.requires_grad, weight_data.requires_grad, bias is not None and bias.requires_grad)
    return _GroupedLinear.apply(
        x_data,
        weight_data,
        bias,
        x_scale,
        weight_scale,
        offs,
        sizes,
        x_recipe,
        weight_recipe,
        recipe,
        out_dtype,
        wanted,
    )
