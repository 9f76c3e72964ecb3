"""Stand-ins for the grouped GEMMs of `torch.nn.functional`, whose arguments differ from the underscored ones'."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from .. import Recipe, RecipeName
from . import _torch

__all__ = ["ScalingType", "SwizzleType", "grouped_mm", "scaled_grouped_mm"]

_NAME = "scaled_grouped_mm"
_Value = TypeVar("_Value")


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    recipe: Recipe | RecipeName = "rowwise",
) -> Tensor:
    """`compat.grouped_mm`, under the argument names of `torch.nn.functional.grouped_mm`."""
    return _torch.grouped_mm(mat_a, mat_b, offs, bias, out_dtype, recipe=recipe)


def _only(name: str, value: _Value | list[_Value]) -> _Value:
    """torch takes lists for formats with two levels of scales. FP8 has one."""
    if not isinstance(value, list):
        return value
    if len(value) != 1:
        raise ValueError(f"{_NAME}: {name} must have one entry, since FP8 has one level of scales, got {len(value)}")
    return value[0]


def _check_scale(
    side: str, scale: Tensor, scaling: ScalingType, swizzle: SwizzleType | list[SwizzleType] | None
) -> None:
    kind = getattr(scaling, "value", None)  # torch.compile cannot compare the enums themselves
    if kind == ScalingType.RowWise.value:
        is_mx, layout = False, SwizzleType.NO_SWIZZLE
    elif kind == ScalingType.BlockWise1x32.value:
        is_mx, layout = True, SwizzleType.SWIZZLE_32_4_4
    else:
        raise ValueError(
            f"{_NAME}: scale_recipe_{side} must be ScalingType.RowWise or BlockWise1x32, got {scaling!r}; "
            "grouped_linear takes the other recipes"
        )
    given = (
        SwizzleType.NO_SWIZZLE
        if swizzle is None or (isinstance(swizzle, list) and not swizzle)
        else _only(f"swizzle_{side}", swizzle)
    )
    if getattr(given, "value", None) != layout.value:
        raise ValueError(f"{_NAME}: under {scaling.name}, swizzle_{side} must be {layout.name}, got {given!r}")
    if isinstance(scale, Tensor) and (scale.dtype in _torch.MX_SCALE_DTYPES) != is_mx:
        dtype = "float8_e8m0fnu" if is_mx else "float32"
        raise TypeError(f"{_NAME}: under {scaling.name}, scale_{side} must be {dtype}, got {scale.dtype}")


def scaled_grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scale_a: Tensor | list[Tensor],
    scale_recipe_a: ScalingType | list[ScalingType],
    scale_b: Tensor | list[Tensor],
    scale_recipe_b: ScalingType | list[ScalingType],
    swizzle_a: SwizzleType | list[SwizzleType] | None = None,
    swizzle_b: SwizzleType | list[SwizzleType] | None = None,
    bias: Tensor | None = None,
    offs: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.bfloat16,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    """`compat.scaled_grouped_mm`, with each scale's kind named: `RowWise`, or `BlockWise1x32` with `SWIZZLE_32_4_4`."""
    scale_a, scale_b = _only("scale_a", scale_a), _only("scale_b", scale_b)
    _check_scale("a", scale_a, _only("scale_recipe_a", scale_recipe_a), swizzle_a)
    _check_scale("b", scale_b, _only("scale_recipe_b", scale_recipe_b), swizzle_b)
    if contraction_dim and (
        len(contraction_dim) != 2
        or contraction_dim[0] not in (-1, mat_a.ndim - 1)
        or contraction_dim[1] not in (-2, mat_b.ndim - 2)
    ):
        raise ValueError(
            f"{_NAME}: contraction_dim must be empty or (-1, -2), got {contraction_dim}; transpose the operands"
        )
    return _torch.scaled_grouped_mm(mat_a, mat_b, scale_a, scale_b, offs, bias, None, output_dtype, use_fast_accum)
