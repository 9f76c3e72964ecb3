"""A weight and its bias within a differentiable step, which sees them as a flat run of tensors."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _ops
from .._formats.recipe import Recipe, kernel_recipe
from .._ops.autograd import Tensors
from .._tensors.tensor import QuantizedTensor, wrap
from .cache import WeightCache, cached_weight
from .operands import Fp8, Operand, dgrad_weight, fp8_weight, fp8_weight_and_amax

# How many tensors a projection has among a step's inputs, and among what that saves.
INPUTS, SAVED = 7, 5


class Layout(NamedTuple):
    """What a gradient copies from its input."""

    dtype: torch.dtype
    order: tuple[int, ...]  # the dimensions from outermost to innermost

    def applied_to(self, gradient: Tensor) -> Tensor:
        order = self.order
        dense = gradient.to(self.dtype).permute(order).contiguous()
        return dense.permute([order.index(dim) for dim in range(len(order))])


_ORDERS = {2: ((0, 1), (1, 0)), 3: ((0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0))}


def layout_of(tensor: Tensor) -> Layout:
    """A tensor that is not dense counts as contiguous."""
    for order in _ORDERS[tensor.ndim]:
        if tensor.permute(order).is_contiguous():
            return Layout(tensor.dtype, order)
    return Layout(tensor.dtype, _ORDERS[tensor.ndim][0])


def parts_of(operand: Operand) -> tuple[Tensor, Tensor | None, Recipe | None]:
    """Autograd and torch.compile follow only the tensors that are arguments themselves."""
    if isinstance(operand, QuantizedTensor):
        return operand.data, operand.scale, operand.recipe
    return operand, None, None


def joined(data: Tensor, scale: Tensor | None, recipe: Recipe | None) -> Operand:
    return data if scale is None or recipe is None else wrap(data, scale, recipe)


def as_fp8(data: Tensor | None, scale: Tensor | None) -> Fp8 | None:
    return None if data is None or scale is None else (data, scale)


@dataclass
class Projection:
    """Its inputs are the weight, the bias, a frozen weight's scale, and the cache's FP8 weight and transpose."""

    recipe: Recipe
    weight_recipe: Recipe | None
    weight_layout: Layout
    bias_layout: Layout | None

    def forward_weight(self, inputs: Tensors, has_dgrad: bool) -> tuple[Fp8, Tensors]:
        """The weight in FP8, and what to save for `dgrad_weight`."""
        data, _, scale, ready, ready_scale, *transposed = inputs
        weight, fp8, column_amax = joined(data, scale, self.weight_recipe), as_fp8(ready, ready_scale), None
        if fp8 is None and has_dgrad:
            fp8, column_amax = fp8_weight_and_amax(weight, self.recipe)
        # The weight itself, not an FP8 copy: it costs nothing, and FSDP can still free it between the passes.
        saved = (data, scale, column_amax, *transposed) if has_dgrad else (None,) * SAVED
        return fp8 or fp8_weight(weight, self.recipe), saved

    def dgrad_weight(self, grad: Tensor, saved: Tensors, saved_of_second_half: Tensors | None = None) -> Fp8:
        """The weight's transpose in FP8. A second half is another plain projection, which continues this one's N."""
        data, scale, column_amax, transposed, transposed_scale = saved
        if transposed is not None:
            return transposed, transposed_scale
        second_half = None
        if saved_of_second_half is not None:
            second_half, _, other_amax = saved_of_second_half[:3]
            column_amax = None if column_amax is None or other_amax is None else column_amax.maximum(other_amax)
        return dgrad_weight(grad, joined(data, scale, self.weight_recipe), self.recipe, column_amax, second_half)

    def wgrad(self, dy: Tensors, x: Tensors, extents: Tensor, rows: int) -> Tensor:
        """From two transposed copies with their scales or, under `wgrad_bf16`, two bfloat16 tensors alone."""
        recipe, layout = self.recipe, self.weight_layout
        # Swapping the operands writes a transposed weight's gradient in its own order.
        is_swapped = layout.order[-1] == 1
        a, b = (x, dy) if is_swapped else (dy, x)
        if recipe.wgrad_bf16:
            dw = _ops.wgrad_gemm_bf16(a[0], b[0], extents, layout.dtype)
        else:
            dw = _ops.wgrad_gemm(a[0], b[0], a[1], b[1], extents, rows, kernel_recipe(recipe), layout.dtype)
        return layout.applied_to(dw.mT if is_swapped else dw)

    def bias_grad(self, grad: Tensor, extents: Tensor) -> Tensor | None:
        return None if self.bias_layout is None else self.bias_layout.applied_to(_ops.group_sums(grad, extents))


def projection(
    weight: Operand, bias: Tensor | None, recipe: Recipe, cache: WeightCache | None, transposed: Fp8 | None
) -> tuple[Projection, Tensors]:
    """With its inputs. `transposed` is the cache's, if dgrad will need it."""
    data, scale, weight_recipe = parts_of(weight)
    ready = cached_weight(cache, weight, recipe) or (None, None)
    described = Projection(recipe, weight_recipe, layout_of(data), None if bias is None else layout_of(bias))
    return described, (data, bias, scale, *ready, *(transposed or (None, None)))
