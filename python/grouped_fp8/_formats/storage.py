"""The shapes and strides of quantized tensors. The CUDA operators allocate theirs the same way."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .table import FORMATS, MXFP4, PER_ROW, PER_TENSOR, Format, format_of

_ROW_ALIGNMENT = 16  # bytes, for TMA
_MX_SCALES_PER_WORD = 4


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def element_shape(data: Tensor, format: Format) -> torch.Size:
    """The shape that `data` stands for, whose bytes may hold several elements."""
    return data.shape if format.per_byte == 1 else torch.Size((*data.shape[:-1], data.shape[-1] * format.per_byte))


def scale_shape(shape: Sequence[int], format: Format) -> tuple[int, ...]:
    """The shape of the scales of data `[..., rows, K]`."""
    if format.granularity == "tensor":
        return ()
    if format.granularity == "matrix":
        return tuple(shape[:-2])
    if format.granularity == "row":
        return tuple(shape[:-1])
    if format.granularity == "block":
        sizes = list(shape)
        sizes[-1] = ceil_div(sizes[-1], format.block_columns)
        if format.block_rows > 1:
            sizes[-2] = ceil_div(sizes[-2], format.block_rows)
        return tuple(sizes)
    raise format.unsupported("lay out the scales of")


def _row_strides(shape: Sequence[int], row_stride: int) -> list[int]:
    """Strides that lay the leading dimensions out as one run of rows, and last the stride past them all."""
    strides = [row_stride]
    for size in reversed(shape[:-1]):
        strides.append(strides[-1] * torch.sym_max(size, 1))
    return [*reversed(strides[:-1]), strides[-1]]


def _empty_padded(shape: Sequence[int], multiple: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    strides = _row_strides(shape, round_up(shape[-1], multiple))
    return torch.empty_strided(shape, (*strides[:-1], 1), dtype=dtype, device=device)


def empty_quantized(shape: Sequence[int], format: Format, device: torch.device) -> tuple[Tensor, Tensor]:
    """Data and scales, in the strides that the kernels read fastest."""
    if format == MXFP4:  # dense, as checkpoints hold them
        data = torch.empty(*shape[:-1], shape[-1] // format.per_byte, dtype=format.element, device=device)
        return data, torch.empty(scale_shape(shape, format), dtype=format.scale_dtype, device=device)
    if format.bits != 8:
        raise format.unsupported("allocate")
    data, scales = _empty_padded(shape, _ROW_ALIGNMENT, format.element, device), scale_shape(shape, format)
    if format.is_mx:
        return data, _empty_padded(scales, _MX_SCALES_PER_WORD, format.scale_dtype, device)
    if format.has_blocks and format.block_rows == 1:
        # Column-major, because a pipeline stage reads one column for many rows.
        return data, torch.empty_strided(scales, _row_strides(scales, 1), dtype=format.scale_dtype, device=device)
    return data, torch.empty(scales, dtype=format.scale_dtype, device=device)


def copy_quantized(data: Tensor, scale: Tensor, format_name: str, device: torch.device) -> tuple[Tensor, Tensor]:
    format = FORMATS[format_name]
    copies = empty_quantized(element_shape(data, format), format, device)
    return copies[0].copy_(data), copies[1].copy_(scale)


def empty_dispatched(x: Tensor, x_scale: Tensor | None, rows: int, recipe: str, fold: bool) -> tuple[Tensor, Tensor]:
    """For `rows` of x's rows. An x that is FP8 already keeps its own kind of scale, whatever the recipe."""
    format = format_of(recipe, False, fold)
    if x_scale is not None:
        format = (PER_TENSOR, PER_ROW, format_of(recipe, False))[x_scale.ndim]
    return empty_quantized((rows, x.shape[1]), format, x.device)


def empty_transposed(
    shape: Sequence[int], device: torch.device, groups: int, recipe: str, fold: bool, padded_rows: int, with_rows: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Data and scale along a tensor's rows (none unless `with_rows`), then along its columns.

    Without blocks, every row has a scale, and so has each column in each group.
    """
    format, columns = format_of(recipe, False, fold), shape[-1]
    format = format if format.has_blocks else PER_ROW
    transposed, scale = empty_quantized((columns, padded_rows), format, device)
    scale = scale if format.has_blocks else scale.new_empty(groups, columns)
    return *empty_quantized(shape if with_rows else (0, columns), format, device), transposed, scale
