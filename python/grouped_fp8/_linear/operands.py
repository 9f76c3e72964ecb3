"""Checking operands, plain or quantized, and turning them into the FP8 data and scales that the GEMMs read."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _ops
from .._arguments import check_float
from .._core import MAX_AMAX_COLUMNS
from .._formats.recipe import FLOATS, MX, PACKED, ROW_SCALED, Recipe, RecipeLike, as_recipe, kernel_recipe
from .._formats.storage import ceil_div, round_up
from .._formats.table import PER_ROW, RECIPE_FORMATS, format_of
from .._ops.definition import implement_in_python
from .._tensors.tensor import QuantizedTensor, check_packed_columns, wrap

Operand = Tensor | QuantizedTensor

_HAVE_TWO_FORMATS = tuple(
    name for name, (activations, weights) in RECIPE_FORMATS.items() if activations != weights and name not in PACKED
)
_FOLDED = Recipe("mxfp8", fold=True)
_NARROW_SCALES = (torch.bfloat16, torch.float16)
_DEFAULT_ALIGNMENT = 128
_STAGE = 128  # columns of a transposed copy in one pipeline stage, and under one word of block scales


class Fp8(NamedTuple):
    """An operand as the GEMMs read it."""

    data: Tensor
    scale: Tensor


def data_of(function: str, name: str, operand: Operand) -> Tensor:
    if isinstance(operand, QuantizedTensor):
        return operand.data
    if not isinstance(operand, Tensor):
        raise TypeError(f"{function}: {name} must be a Tensor or a QuantizedTensor, got {type(operand).__name__}")
    if operand.dtype not in FLOATS:
        check_float(function, name, operand.dtype)
    return operand


def choose_recipe(function: str, recipe: RecipeLike | None, *operands: Operand) -> Recipe:
    """The one given, else that of the first quantized operand, else rowwise."""
    if recipe is None:
        for operand in operands:
            if isinstance(operand, QuantizedTensor):
                return operand.recipe
    return as_recipe(function, "rowwise" if recipe is None else recipe)


def _check_packed_weight(function: str, name: str, weight: Tensor, recipe: Recipe) -> None:
    """For a plain weight under a recipe that packs it."""
    check_packed_columns(function, name, weight.shape or (0,), recipe.name)
    if weight.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{function}: {recipe.name} is for frozen weights, got a {name} that requires grad; use quantize_weight"
        )


def _takes_rows(recipe: Recipe, is_weight: bool) -> bool:
    return kernel_recipe(recipe) in ROW_SCALED or (recipe.name in PACKED and not is_weight)


def check_recipe(function: str, name: str, operand: Operand, recipe: Recipe, is_weight: bool) -> None:
    if not isinstance(operand, QuantizedTensor):
        if is_weight and recipe.name in PACKED:
            _check_packed_weight(function, name, operand, recipe)
        return
    own = operand.recipe.name
    if own in PACKED and not is_weight:
        raise ValueError(f"{function}: {name} must be plain or FP8, got {own}, which is for weights")
    if own != recipe.name and not (own in ROW_SCALED and _takes_rows(recipe, is_weight)):
        raise ValueError(
            f"{function}: {name} is {own}, but the recipe is {recipe.name}; only tensorwise and rowwise operands mix, "
            "and mxfp4 weights take either as x"
        )
    if own in _HAVE_TWO_FORMATS and operand.scale.ndim and not operand.has_scale_of(is_weight):
        kind, remedy = ("an activation's", "quantize_weight") if is_weight else ("a weight's", "quantize")
        raise ValueError(f"{function}: {name} has {kind} scale, of shape {list(operand.scale.shape)}; use {remedy}")


def _as_stored(operand: QuantizedTensor, is_weight: bool) -> Fp8:
    """The kernels read no 16-bit scales. Converting those on each call means that a write in place is seen."""
    data, scale = operand.data, operand.scale
    if scale.dtype in _NARROW_SCALES:
        scale = scale.float()
    if is_weight and operand.recipe.name == "tensorwise" and not scale.ndim:
        scale = scale.expand(data.shape[:-2])
    return Fp8(data, scale)


def fp8_activation(x: Operand, recipe: Recipe, offs: Tensor | None, sizes: Tensor | None) -> Fp8:
    if not isinstance(x, QuantizedTensor):
        return Fp8(*_ops.quantize(x, recipe.name, None, recipe.rounding, recipe.fold, None, None, offs, sizes))
    if recipe.fold and x.recipe.name in MX:
        return Fp8(*_ops.fold(x.data, x.scale))
    return _as_stored(x, False)


def fp8_weight(weight: Operand, recipe: Recipe) -> Fp8:
    if isinstance(weight, QuantizedTensor):
        if recipe.fold and weight.recipe.name in MX:
            return Fp8(*_ops.fold(weight.data, weight.scale))
        return _as_stored(weight, True)
    if weight.ndim == 3 and weight.stride(-1) != 1 and weight.stride(-2) == 1 and recipe.name not in PACKED:
        return _quantize_transposed_weight(weight.mT, recipe)
    return Fp8(*_ops.quantize_weight(weight, recipe.name, recipe.rounding, recipe.fold))


def as_frozen(weight: Fp8, recipe: Recipe) -> QuantizedTensor:
    """What `fp8_weight` made of a plain one. A transposed one has a scale for each row even under tensorwise."""
    has_row_scales = weight.scale.ndim == weight.data.ndim - 1
    return wrap(*weight, as_recipe("as_frozen", "rowwise" if has_row_scales else recipe.name))


def fp8_weight_and_amax(weight: Operand, recipe: Recipe) -> tuple[Fp8, Tensor | None]:
    """Also gives the column maxima that `fp8_transposed_weight` needs, where the same pass can find them."""
    by_rows = format_of(recipe.name, True, recipe.fold) is PER_ROW
    if by_rows and isinstance(weight, Tensor) and weight.stride(-1) == 1 and weight.shape[-1] <= MAX_AMAX_COLUMNS:
        data, scale, column_amax = _ops.quantize_trainable(weight, recipe.name, recipe.rounding, recipe.fold)
        return Fp8(data, scale), column_amax
    return fp8_weight(weight, recipe), None


def fp8_transposed_weight(
    weight: Operand, recipe: Recipe, column_amax: Tensor | None = None, second_half: Tensor | None = None
) -> Fp8:
    """`[G, N, K]` quantized along N, as `[G, K, N]`, in `dgrad_recipe(recipe)`.

    A plain weight may have a `second_half` along N, unless the recipe packs it.
    """
    if recipe.name in PACKED:
        # Folding takes a power of two for each row's scale, under which 4-bit values are exact in FP8.
        data, scale = fp8_weight(weight, recipe)
        return _quantize_transposed_weight(_ops.widen_e2m1(data), _FOLDED, scale, _FOLDED.name)
    if isinstance(weight, QuantizedTensor):
        return _quantize_transposed_weight(weight.data, recipe, _as_stored(weight, True).scale, weight.recipe.name)
    if column_amax is not None or second_half is not None:
        return _quantize_transposed_weight(weight, recipe, column_amax=column_amax, second_half=second_half)
    return fp8_weight(weight.mT, recipe)


def _dgrad_weight(
    grad: Tensor,
    data: Tensor,
    scale: Tensor | None,
    column_amax: Tensor | None,
    second_half: Tensor | None,
    own: Any,
    *recipe: Any,
) -> tuple[Tensor, ...]:
    name, rounding, fold = recipe
    weight = data if scale is None else wrap(data, scale, Recipe(own))
    return tuple(fp8_transposed_weight(weight, Recipe(name, rounding=rounding, fold=fold), column_amax, second_half))


implement_in_python("_dgrad_weight", _dgrad_weight)


def dgrad_weight(
    grad: Tensor, weight: Operand, recipe: Recipe, column_amax: Tensor | None, second_half: Tensor | None
) -> Fp8:
    """`fp8_transposed_weight`, which the compiler cannot move out of the backward pass."""
    if not torch.compiler.is_compiling():
        return fp8_transposed_weight(weight, recipe, column_amax, second_half)
    data, scale, own = (
        (weight, None, None) if isinstance(weight, Tensor) else (weight.data, weight.scale, weight.recipe.name)
    )
    options = (own, recipe.name, recipe.rounding, recipe.fold)
    return Fp8(*_ops.dgrad_weight(grad, data, scale, column_amax, second_half, *options))


def _quantize_transposed_weight(
    weight: Tensor,
    recipe: Recipe,
    x_scale: Tensor | None = None,
    x_recipe: str | None = None,
    column_amax: Tensor | None = None,
    second_half: Tensor | None = None,
) -> Fp8:
    groups, rows, columns = weight.shape
    rows = rows if second_half is None else 2 * rows
    padded = round_up(rows, _STAGE)
    extents = _ops.group_extents(
        weight if second_half is None else weight[:, :1].expand(-1, rows, -1), None, None, _STAGE
    )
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
        None,
        second_half,
    )
    data = data.view(columns, groups, padded).transpose(0, 1)[..., :rows]
    format = format_of(recipe.name, True, recipe.fold)
    if not format.has_blocks:
        return Fp8(data, scale)
    block = format.block_columns
    scale = scale.view(columns, groups, padded // block).transpose(0, 1)[..., : ceil_div(rows, block)]
    return Fp8(data, scale[:, :: format.block_rows])  # the operator repeats a square block's scale for each row


def group_alignment(recipe: Recipe) -> int:
    alignment = recipe.alignment or _DEFAULT_ALIGNMENT
    return alignment if kernel_recipe(recipe) in ROW_SCALED else math.lcm(alignment, _STAGE)


def row_count(x: Tensor) -> int:
    return x.shape[0] * x.shape[1] if x.ndim == 3 else x.shape[0]


def transposed_length(rows: int, extents: Tensor, recipe: Recipe) -> int:
    """The columns of a transposed copy, however the rows fall into groups."""
    return round_up(rows + extents.shape[0] * (group_alignment(recipe) - 1), _STAGE)


def fp8_both_ways(
    x: Tensor, extents: Tensor, recipe: Recipe, with_rows: bool, x_row_of_row: Tensor | None = None
) -> tuple[Fp8, Fp8]:
    """An activation quantized along its rows, if `with_rows`, and its transpose along each group's."""
    length = transposed_length(row_count(x) if x_row_of_row is None else x_row_of_row.shape[0], extents, recipe)
    options = (recipe.name, recipe.rounding, recipe.fold, group_alignment(recipe), length, False, with_rows)
    data, scale, transposed, transposed_scale = _ops.quantize_transposed(
        x, extents, *options, None, None, None, x_row_of_row
    )
    return Fp8(data, scale), Fp8(transposed, transposed_scale)
