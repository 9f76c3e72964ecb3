"""The shapes and strides of quantized tensors. The CUDA operators allocate theirs the same way."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .recipe import BLOCK, FP8

_ROW_ALIGNMENT = 16  # bytes, for TMA
_MX_SCALES_PER_WORD = 4


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def scale_shape(shape: Sequence[int], recipe: str, is_weight: bool) -> tuple[int, ...]:
    if recipe == "tensorwise":
        return tuple(shape[:-2]) if is_weight else ()
    if recipe == "rowwise":
        return tuple(shape[:-1])
    blocks = ceil_div(shape[-1], BLOCK[recipe])
    if recipe == "blockwise" and is_weight:
        return (*shape[:-2], ceil_div(shape[-2], BLOCK[recipe]), blocks)
    return (*shape[:-1], blocks)


def _row_strides(shape: Sequence[int], row_stride: int) -> list[int]:
    """Strides that lay the leading dimensions out as one run of rows, and last the stride past them all."""
    strides = [row_stride]
    for size in reversed(shape[:-1]):
        strides.append(strides[-1] * torch.sym_max(size, 1))
    return [*reversed(strides[:-1]), strides[-1]]


def _empty_padded(shape: Sequence[int], multiple: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    strides = _row_strides(shape, round_up(shape[-1], multiple))
    return torch.empty_strided(shape, (*strides[:-1], 1), dtype=dtype, device=device)


def empty_data(shape: Sequence[int], device: torch.device) -> Tensor:
    return _empty_padded(shape, _ROW_ALIGNMENT, FP8, device)


def empty_scale(data_shape: Sequence[int], recipe: str, is_weight: bool, device: torch.device) -> Tensor:
    shape = scale_shape(data_shape, recipe, is_weight)
    if recipe == "mxfp8":
        return _empty_padded(shape, _MX_SCALES_PER_WORD, torch.float8_e8m0fnu, device)
    if recipe == "blockwise" and not is_weight:
        # Column-major, because a pipeline stage reads one column for many rows.
        return torch.empty_strided(shape, _row_strides(shape, 1), dtype=torch.float32, device=device)
    return torch.empty(shape, dtype=torch.float32, device=device)


def empty_quantized(
    x: Tensor, recipe: str, is_weight: bool, is_gated: bool = False, fold: bool = False
) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[:-1], x.shape[-1] // 2 if is_gated else x.shape[-1])
    return empty_data(shape, x.device), empty_scale(shape, "rowwise" if fold else recipe, is_weight, x.device)


def empty_dispatched(x: Tensor, x_scale: Tensor | None, rows: int, recipe: str, fold: bool) -> tuple[Tensor, Tensor]:
    """For `rows` of x's rows. An x that is FP8 already keeps its own kind of scale, whatever the recipe."""
    stored = "rowwise" if fold else recipe
    if x_scale is not None and x_scale.ndim < 2:
        stored = "rowwise" if x_scale.ndim else "tensorwise"
    shape = (rows, x.shape[1])
    return empty_data(shape, x.device), empty_scale(shape, stored, False, x.device)


def empty_transposed(
    x: Tensor, groups: int, recipe: str, fold: bool, padded_rows: int, with_rows: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Data and scale along x's rows (none unless `with_rows`), then along its columns."""
    stored = recipe if recipe in BLOCK and not fold else "rowwise"
    shape, transposed = x.shape if with_rows else (0, x.shape[-1]), (x.shape[-1], padded_rows)
    scale_of = transposed if stored in BLOCK else (groups, *transposed)
    return (
        empty_data(shape, x.device),
        empty_scale(shape, stored, False, x.device),
        empty_data(transposed, x.device),
        empty_scale(scale_of, stored, False, x.device),
    )
