"""The grouped GEMM on checked arguments, with or without gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _ops
from .._formats.recipe import MX, Recipe, kernel_recipe
from .._formats.table import format_of
from .._formats.tensor import QuantizedTensor, wrap
from .._ops.autograd import Tensors, guard_export, is_recorded, record, written
from .cache import WeightCache, cached_weight
from .operands import (
    Fp8,
    Operand,
    dgrad_weight,
    fp8_activation,
    fp8_both_ways,
    fp8_transposed_weight,
    fp8_weight,
    fp8_weight_and_amax,
    group_alignment,
    row_count,
)


class _Layout(NamedTuple):
    """What a gradient copies from its input."""

    dtype: torch.dtype
    order: tuple[int, ...]  # the dimensions from outermost to innermost

    def applied_to(self, gradient: Tensor) -> Tensor:
        order = self.order
        dense = gradient.to(self.dtype).permute(order).contiguous()
        return dense.permute([order.index(dim) for dim in range(len(order))])


_ORDERS = {2: ((0, 1), (1, 0)), 3: ((0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0))}


def _layout_of(tensor: Tensor) -> _Layout:
    """A tensor that is not dense counts as contiguous."""
    for order in _ORDERS[tensor.ndim]:
        if tensor.permute(order).is_contiguous():
            return _Layout(tensor.dtype, order)
    return _Layout(tensor.dtype, _ORDERS[tensor.ndim][0])


def _parts(operand: Operand) -> tuple[Tensor, Tensor | None, Recipe | None]:
    """Autograd and torch.compile follow only the tensors that are arguments themselves."""
    if isinstance(operand, QuantizedTensor):
        return operand.data, operand.scale, operand.recipe
    return operand, None, None


def _joined(data: Tensor, scale: Tensor | None, recipe: Recipe | None) -> Operand:
    return data if scale is None or recipe is None else wrap(data, scale, recipe)


def _pair(data: Tensor | None, scale: Tensor | None) -> Fp8 | None:
    return None if data is None or scale is None else (data, scale)


@dataclass
class _Linear:
    """Forward, dgrad, wgrad and the bias's gradient.

    Besides x, weight and bias, its inputs hold their scales if they are quantized, the groups, and any FP8 forms that
    were made earlier: of x, of the weight, and of the weight's transpose.
    """

    name: str
    recipe: Recipe
    out_dtype: torch.dtype
    x_recipe: Recipe | None
    weight_recipe: Recipe | None
    layouts: tuple[_Layout, ...]  # of x, the weight and any bias

    def forward(self, inputs: Tensors, wanted: Sequence[bool]) -> tuple[Tensor, Tensors]:
        x_data, weight_data, bias, x_scale, weight_scale, offs, sizes, *ready = inputs
        x, weight = _joined(x_data, x_scale, self.x_recipe), _joined(weight_data, weight_scale, self.weight_recipe)
        a, b, transposed = _pair(ready[0], ready[1]), _pair(ready[2], ready[3]), ready[4:]
        wants_dx, wants_dw, wants_dbias = wanted[:3]
        recipe, extents, column_amax = self.recipe, None, None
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
        if b is None:
            b, column_amax = fp8_weight_and_amax(weight, recipe) if wants_dx else (fp8_weight(weight, recipe), None)
        # The weight itself, not an FP8 copy: it costs nothing, and FSDP can still free it between the passes.
        for_dgrad = (weight_data, weight_scale, column_amax, *transposed, offs, sizes) if wants_dx else (None,) * 7
        return self._gemm(a, b, offs, sizes, bias, self.out_dtype), (extents, *for_dgrad, *for_wgrad)

    def backward(self, grad: Tensor, saved: Tensors, wanted: Sequence[bool]) -> Tensors:
        extents, weight_data, weight_scale, column_amax, transposed, transposed_scale, offs, sizes, *x = saved
        wants_dx, wants_dw, wants_dbias = wanted[:3]
        dx = dw = dbias = a = None
        if wants_dw:
            dw, a = self._wgrad(grad, x, extents, wants_dx)
        if wants_dx:
            if a is None:
                a = fp8_activation(grad, self.recipe, offs, sizes)
            b = _pair(transposed, transposed_scale)
            if b is None:
                weight = _joined(weight_data, weight_scale, self.weight_recipe)
                b = dgrad_weight(grad, weight, self.recipe, column_amax)
            dx = self.layouts[0].applied_to(self._gemm(a, b, offs, sizes, None, self.layouts[0].dtype))
        if wants_dbias:
            dbias = self.layouts[2].applied_to(_ops.group_sums(grad, extents))
        return dx, dw, dbias

    def _gemm(
        self, a: Fp8, b: Fp8, offs: Tensor | None, sizes: Tensor | None, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        return _ops.grouped_gemm(*_gemm_arguments(a, b, offs, sizes, bias, self.recipe), dtype)

    def _wgrad(self, grad: Tensor, x: Tensors, extents: Tensor, with_rows: bool) -> tuple[Tensor, Fp8 | None]:
        """The weight's gradient and, if asked for and the same pass can make it, `grad` quantized for dgrad."""
        recipe, layout = self.recipe, self.layouts[1]
        by_rows, dy = None, [grad.to(torch.bfloat16)] if recipe.wgrad_bf16 else []
        if not recipe.wgrad_bf16:
            by_rows, transposed = fp8_both_ways(grad, extents, recipe, with_rows)
            dy = [*transposed]
        # Swapping the operands writes a transposed weight's gradient in its own order.
        is_swapped = layout.order[-1] == 1
        a, b = (x, dy) if is_swapped else (dy, x)
        if recipe.wgrad_bf16:
            dw = _ops.wgrad_gemm_bf16(a[0], b[0], extents, layout.dtype)
        else:
            dw = _ops.wgrad_gemm(a[0], b[0], a[1], b[1], extents, row_count(grad), kernel_recipe(recipe), layout.dtype)
        return layout.applied_to(dw.mT if is_swapped else dw), by_rows


def _gemm_arguments(
    a: Fp8, b: Fp8, offs: Tensor | None, sizes: Tensor | None, bias: Tensor | None, recipe: Recipe
) -> tuple[object, ...]:
    return a[0], b[0], a[1], b[1], offs, kernel_recipe(recipe), sizes, bias, recipe.fast_accum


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
        if kernel_recipe(recipe) in MX and torch.compiler.is_compiling():
            scales = (a[1].view(torch.uint8), b[1].view(torch.uint8))
            _ops.mx_gemm_out(out, a[0], b[0], *scales, offs, kernel_recipe(recipe), sizes, bias)
        else:
            _ops.grouped_gemm_out(out, *arguments)
        return written(out)

    if len(weight.shape) == 2:
        x, weight, bias = _as_one_group(x, False), _as_one_group(weight, True), None if bias is None else bias[None]
        return linear(function, x, weight, None, None, bias, recipe, out_dtype, cache).squeeze(0)
    (x_data, x_scale, x_recipe), (weight_data, weight_scale, weight_recipe) = _parts(x), _parts(weight)
    layouts = tuple(_layout_of(tensor) for tensor in (x_data, weight_data, bias) if tensor is not None)
    transposed = cached_weight(cache, weight, recipe, fp8_transposed_weight) if x_data.requires_grad else None
    ready = [part for fp8 in (x_fp8, cached_weight(cache, weight, recipe), transposed) for part in fp8 or (None, None)]
    step = _Linear(function, recipe, out_dtype, x_recipe, weight_recipe, layouts)
    return record(step, x_data, weight_data, bias, x_scale, weight_scale, offs, sizes, *ready)
