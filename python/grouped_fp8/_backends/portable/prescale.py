"""Moving a rowwise weight's scales into the gradient that dgrad multiplies it by."""

import torch
from torch import Tensor

from ..._formats.storage import empty_quantized
from ..._formats.table import PER_ROW
from .groups import take
from .quantize import float_scale, store


def prescales(w: Tensor, scale: Tensor) -> Tensor:
    return (scale * (w.view(torch.uint8) & 0x7F).any(-1)).contiguous()


def store_prescaled(results: tuple[Tensor, Tensor], rows: Tensor, prescales: Tensor, extents: Tensor) -> None:
    """Quantizes float32 rows, each times its group's factors."""
    numbers = torch.arange(rows.shape[:-1].numel(), dtype=extents.dtype, device=rows.device)
    group = torch.searchsorted(extents[:, 0].contiguous(), numbers, right=True) - 1
    rows = rows * prescales[group].view(rows.shape)
    scale = float_scale(rows.abs().amax(-1))
    store(results, rows * scale.reciprocal()[..., None], scale)


def empty_prescaled(x: Tensor, x_row_of_row: Tensor | None) -> tuple[Tensor, Tensor]:
    return empty_quantized(x.shape if x_row_of_row is None else (x_row_of_row.shape[0], x.shape[1]), PER_ROW, x.device)


def quantize_prescaled(
    x: Tensor, prescales: Tensor, extents: Tensor, x_row_of_row: Tensor | None
) -> tuple[Tensor, Tensor]:
    results = empty_prescaled(x, x_row_of_row)
    rows = x if x_row_of_row is None else take(x, x_row_of_row, x_row_of_row >= 0)
    store_prescaled(results, rows.float(), prescales, extents)
    return results
