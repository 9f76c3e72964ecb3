"""The layouts that the adapters share, as our operands."""

import math
from typing import Literal

import torch
from torch import Tensor

from .. import QuantizedTensor, _ops, from_blocked, grouped_linear
from .._arguments import as_group_tensor, check_device, check_float, check_tensor
from .._formats.storage import ceil_div, round_up

FP8 = torch.float8_e4m3fn
_MX_BLOCK = 32
_TILE_K = 128  # the weight gradient's kernel needs each group to start on a multiple of this


def check_fp8(function: str, name: str, data: Tensor, *dims: int) -> None:
    check_tensor(function, name, data)
    if data.dtype != FP8:
        raise TypeError(f"{function}: {name} must be {FP8}, got {data.dtype}")
    if dims and data.ndim not in dims:
        raise ValueError(
            f"{function}: {name} must be {' or '.join(f'{d}-D' for d in dims)}, got shape {list(data.shape)}"
        )


def row_scales(function: str, name: str, scale: Tensor, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """The originals take one scale a row in that shape, flat, or with more sizes of 1."""
    check_tensor(function, name, scale)
    check_float(function, name, scale.dtype)
    check_device(function, name, scale, device)
    squeezed = [[size for size in sizes if size != 1] for sizes in (scale.shape, shape)]
    if scale.numel() != math.prod(shape) or (len(squeezed[0]) > 1 and squeezed[0] != squeezed[1]):
        raise ValueError(f"{function}: {name} needs one scale a row, {list(shape)}, got shape {list(scale.shape)}")
    return scale.reshape(shape).float()


def rowwise(function: str, name: str, data: Tensor, scale: Tensor) -> QuantizedTensor:
    return QuantizedTensor(data, row_scales(function, name, scale, data.shape[:-1], data.device), "rowwise")


def _unblocked(
    blocked: Tensor, data: Tensor, offs: Tensor | None, groups_along: Literal["rows", "columns"] = "rows"
) -> Tensor:
    shape = (*data.shape[:-1], ceil_div(data.shape[-1], _MX_BLOCK))
    return from_blocked(blocked, shape, offs, groups_along=groups_along)


def mx_over_rows(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, offs: Tensor, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    """`[M, K]` by `[G, N, K]`, with blocked scales."""
    x = QuantizedTensor(a, _unblocked(a_scale, a, offs), "mxfp8")
    return grouped_linear(x, QuantizedTensor(b, _unblocked(b_scale, b, None), "mxfp8"), offs, out_dtype=dtype, out=out)


def over_k_groups(
    function: str,
    operands: tuple[Tensor, Tensor],
    scales: tuple[Tensor, Tensor],
    offs: Tensor,
    recipe: str,
    dtype: torch.dtype,
) -> Tensor:
    """`[M, K]` by `[N, K]` over each group of K, as `[G, M, N]`. Scales are `[G, rows]`, or blocked."""
    total_k = operands[0].shape[1]
    check_device(function, "the second operand", operands[1], operands[0].device)
    offs = as_group_tensor(function, "offs", offs, operands[0].device, total_k)
    if 0 in (*operands[0].shape, *operands[1].shape):
        return operands[0].new_zeros(len(offs), len(operands[0]), len(operands[1]), dtype=dtype)
    columns = round_up(total_k + len(offs) * (_TILE_K - 1), _TILE_K)

    def padded(matrices: tuple[Tensor, ...], ends: Tensor, block: int) -> tuple[Tensor, list[Tensor]]:
        extents = _ops.group_extents(matrices[0].T, ends, None, _TILE_K // block)
        arguments = (extents, _TILE_K // block, columns // block)
        return extents, [_ops.pad_columns(each.view(torch.uint8), *arguments) for each in matrices]

    if recipe == "mxfp8":
        if offs.is_cpu and (offs % _MX_BLOCK).any():
            raise ValueError(f"{function}: MXFP8 groups along K must end on multiples of 32, got {offs.tolist()}")
        offs = offs.where(offs % _MX_BLOCK == 0, -1)  # a bad offset, which makes the result NaN
        ends = offs // _MX_BLOCK
        plain = tuple(_unblocked(*pair, ends, "columns") for pair in zip(scales, operands, strict=True))
        first, second = (scale.view(torch.float8_e8m0fnu) for scale in padded(plain, ends, _MX_BLOCK)[1])
    else:
        first, second = (scale.contiguous() for scale in scales)
    extents, (a, b) = padded(operands, offs, 1)
    return _ops.wgrad_gemm(a.view(FP8), b.view(FP8), first, second, extents, total_k, recipe, dtype)
