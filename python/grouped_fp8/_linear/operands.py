"""Checking operands, plain or quantized, and turning them into the FP8 data and scales that the GEMMs read."""

import math

from torch import Tensor

from .. import _ops
from .._arguments import check_float
from .._core import MAX_AMAX_COLUMNS
from .._formats.blocked_cache import as_read_fastest
from .._formats.recipe import BLOCK, Recipe, as_recipe, kernel_recipe
from .._formats.storage import ceil_div, round_up
from .._formats.tensor import QuantizedTensor
from .._ops.library import SM100_REQUESTED

Operand = Tensor | QuantizedTensor
Fp8 = tuple[Tensor, Tensor]

_DEFAULT_ALIGNMENT = 128
_STAGE = 128  # columns of a transposed copy in one pipeline stage, and under one word of block scales


def data_of(function: str, name: str, operand: Operand) -> Tensor:
    if isinstance(operand, QuantizedTensor):
        return operand.data
    if not isinstance(operand, Tensor):
        raise TypeError(f"{function}: {name} must be a Tensor or a QuantizedTensor, got {type(operand).__name__}")
    check_float(function, name, operand.dtype)
    return operand


def choose_recipe(function: str, recipe: Recipe | str | None, *operands: Operand) -> Recipe:
    """The one given, else that of the first quantized operand, else rowwise."""
    if recipe is None:
        for operand in operands:
            if isinstance(operand, QuantizedTensor):
                return operand.recipe
    return as_recipe(function, "rowwise" if recipe is None else recipe)


def check_recipe(function: str, name: str, operand: Operand, recipe: Recipe, is_weight: bool) -> None:
    if not isinstance(operand, QuantizedTensor):
        return
    held = operand.recipe.name
    if held != recipe.name and not (held not in BLOCK and kernel_recipe(recipe) == "rowwise"):
        raise ValueError(
            f"{function}: {name} is {held}, but the recipe is {recipe.name}; only tensorwise and rowwise operands mix"
        )
    if held in ("tensorwise", "blockwise") and operand.scale.ndim and not operand.has_scale_of(is_weight):
        kind, remedy = ("an activation's", "quantize_weight") if is_weight else ("a weight's", "quantize")
        raise ValueError(f"{function}: {name} has {kind} scale, of shape {list(operand.scale.shape)}; use {remedy}")


def _prequantized(operand: QuantizedTensor, recipe: Recipe) -> Fp8:
    if recipe.fold and operand.recipe.name == "mxfp8":
        return _ops.fold(operand.data, operand.scale)
    return operand.data, operand.scale


def _per_group(data: Tensor, scale: Tensor) -> Fp8:
    return data, scale if scale.ndim else scale.expand(data.shape[:-2])


def fp8_activation(x: Operand, recipe: Recipe, offs: Tensor | None, sizes: Tensor | None) -> Fp8:
    if isinstance(x, QuantizedTensor):
        return _prequantized(x, recipe)
    return _ops.quantize(x, recipe.name, None, recipe.rounding, recipe.fold, None, None, offs, sizes)


def fp8_weight(weight: Operand, recipe: Recipe) -> Fp8:
    if isinstance(weight, QuantizedTensor):
        if SM100_REQUESTED and kernel_recipe(recipe) == "mxfp8":
            return weight.data, as_read_fastest(weight.scale)
        return _per_group(*_prequantized(weight, recipe))
    if weight.ndim == 3 and weight.stride(-1) != 1 and weight.stride(-2) == 1:
        return _quantize_transposed_weight(weight.mT, recipe)
    return _ops.quantize_weight(weight, recipe.name, recipe.rounding, recipe.fold)


def fp8_weight_and_amax(weight: Operand, recipe: Recipe) -> tuple[Fp8, Tensor | None]:
    """Also gives the column maxima that `fp8_transposed_weight` needs, where the same pass can find them."""
    by_rows = recipe.name == "rowwise" or recipe.fold
    if by_rows and isinstance(weight, Tensor) and weight.stride(-1) == 1 and weight.shape[-1] <= MAX_AMAX_COLUMNS:
        data, scale, column_amax = _ops.quantize_trainable(weight, recipe.name, recipe.rounding, recipe.fold)
        return (data, scale), column_amax
    return fp8_weight(weight, recipe), None


def fp8_transposed_weight(weight: Operand, recipe: Recipe, column_amax: Tensor | None = None) -> Fp8:
    """`[G, N, K]` quantized along N, as `[G, K, N]`."""
    if isinstance(weight, QuantizedTensor):
        return _quantize_transposed_weight(
            weight.data, recipe, _per_group(weight.data, weight.scale)[1], weight.recipe.name
        )
    if column_amax is not None:
        return _quantize_transposed_weight(weight, recipe, column_amax=column_amax)
    return fp8_weight(weight.mT, recipe)


def dgrad_weight(grad: Tensor, weight: Operand, recipe: Recipe, column_amax: Tensor | None) -> Fp8:
    return fp8_transposed_weight(weight, recipe, column_amax)


def _quantize_transposed_weight(
    weight: Tensor,
    recipe: Recipe,
    x_scale: Tensor | None = None,
    x_recipe: str | None = None,
    column_amax: Tensor | None = None,
) -> Fp8:
    groups, rows, columns = weight.shape
    padded = round_up(rows, _STAGE)
    extents = _ops.group_extents(weight, None, None, _STAGE)
    _, _, data, scale = _ops.quantize_transposed(
        weight,
        extents,
        recipe.name,
        recipe.rounding,
        recipe.fold,
        _STAGE,
        groups * padded,
        True,
        False,
        x_scale,
        x_recipe,
        column_amax,
    )
    data = data.view(columns, groups, padded).transpose(0, 1)[..., :rows]
    if kernel_recipe(recipe) not in BLOCK:
        return data, scale
    block = BLOCK[recipe.name]
    scale = scale.view(columns, groups, padded // block).transpose(0, 1)[..., : ceil_div(rows, block)]
    return data, scale[:, ::block] if recipe.name == "blockwise" else scale


def group_alignment(recipe: Recipe) -> int:
    alignment = recipe.alignment or _DEFAULT_ALIGNMENT
    return math.lcm(alignment, _STAGE) if kernel_recipe(recipe) in BLOCK else alignment


def row_count(x: Tensor) -> int:
    return x.shape[0] * x.shape[1] if x.ndim == 3 else x.shape[0]


def fp8_both_ways(x: Tensor, extents: Tensor, recipe: Recipe, with_rows: bool) -> tuple[Fp8, Fp8]:
    """An activation quantized along its rows, if `with_rows`, and its transpose along each group's."""
    alignment = group_alignment(recipe)
    padded_rows = round_up(row_count(x) + extents.shape[0] * (alignment - 1), _STAGE)
    data, scale, transposed, transposed_scale = _ops.quantize_transposed(
        x, extents, recipe.name, recipe.rounding, recipe.fold, alignment, padded_rows, False, with_rows
    )
    return (data, scale), (transposed, transposed_scale)
