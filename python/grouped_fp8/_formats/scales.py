"""Applying scales to FP8 data in plain PyTorch."""

import torch
from torch import Tensor

from .table import MXFP4, Format

E8M0_NAN = 255


def e8m0_to_float(scale: Tensor) -> Tensor:
    """Built from bits, because not every backend can cast e8m0."""
    exponent = scale.view(torch.uint8).to(torch.int32)
    value = (exponent << 23).clamp_min(1 << 22).view(torch.float32)
    return value.masked_fill(exponent == E8M0_NAN, torch.nan)


def widen_e2m1(data: Tensor) -> Tensor:
    """Bytes `[..., K / 2]` of two e2m1 values each, as the same values in e4m3."""
    codes = torch.stack([data & 15, data >> 4], -1).flatten(-2)
    size = codes & 7
    # From 1 up, only the exponent's bias differs. Code 1 is the subnormal 0.5.
    magnitude = torch.where(size > 1, (size << 2) + 0x30, size * 0x30)
    return (magnitude | (codes & 8) << 4).view(torch.float8_e4m3fn)


def spread(scale: Tensor, shape: torch.Size, format: Format) -> Tensor:
    """Float32 scales that broadcast against data of `shape`."""
    if format.is_mx:
        scale = e8m0_to_float(scale)
    scale = scale.float()
    if not format.has_blocks:
        return scale.reshape(*scale.shape, *[1] * (len(shape) - scale.ndim))
    if format.block_rows > 1:
        scale = scale.repeat_interleave(format.block_rows, -2)[..., : shape[-2], :]
    return scale.repeat_interleave(format.block_columns, -1)[..., : shape[-1]]


def dequantize(data: Tensor, scale: Tensor, format: Format, dtype: torch.dtype = torch.float32) -> Tensor:
    if format == MXFP4:
        data = widen_e2m1(data)
    elif format.bits != 8:
        raise format.unsupported("dequantize")
    working = torch.float64 if dtype == torch.float64 else torch.float32
    return (data.to(working) * spread(scale, data.shape, format)).to(dtype)
