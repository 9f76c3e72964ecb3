"""Padding groups of rows, and the blocked layout of MX scales."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _ops
from .._arguments import GroupList, as_group_tensor, check_group_count, check_tensor
from .._portable.layout import BLOCKED_COLUMNS, BLOCKED_ROWS
from .storage import round_up


def _check_count(function: str, name: str, value: int, least: int) -> None:
    if not isinstance(value, int | torch.SymInt) or isinstance(value, bool):
        raise TypeError(f"{function}: {name} must be an integer, got {type(value).__name__}")
    if value < least:
        raise ValueError(f"{function}: {name} must be at least {least}, got {value}")


def _check_rows(function: str, name: str, tensor: Tensor, alignment: int) -> None:
    check_tensor(function, name, tensor)
    if tensor.ndim == 0:
        raise ValueError(f"{function}: {name} must have rows, got a 0-D tensor")
    _check_count(function, "alignment", alignment, 1)


def _repad(source: Tensor, offs: Tensor, alignment: int, rows: int, pad: bool) -> tuple[Tensor, Tensor]:
    matrix = source.reshape(source.shape[0], math.prod(source.shape[1:]))
    result, padded_offs = _ops.repad(matrix, offs, alignment, rows, pad)
    return result.view(rows, *source.shape[1:]), padded_offs


def pad_groups(x: Tensor, offs: GroupList, alignment: int = 32) -> tuple[Tensor, Tensor]:
    """Zero-pads each group of rows to a multiple of `alignment`, and returns the result and its offsets.

    The result has `round_up(M + G * (alignment - 1), alignment)` rows, so that its size needs no host sync.
    """
    _check_rows("pad_groups", "x", x, alignment)
    offs = as_group_tensor("pad_groups", "offs", offs, x.device, x.shape[0])
    return _repad(x, offs, alignment, round_up(x.shape[0] + offs.shape[0] * (alignment - 1), alignment), True)


def unpad_groups(padded: Tensor, offs: GroupList, alignment: int, rows: int) -> Tensor:
    """Undoes `pad_groups`, given the original offsets and row count. Rows outside every group are zero."""
    _check_rows("unpad_groups", "padded", padded, alignment)
    _check_count("unpad_groups", "rows", rows, 0)
    offs = as_group_tensor("unpad_groups", "offs", offs, padded.device, rows)
    return _repad(padded, offs, alignment, rows, False)[0]


def _check_blocked_call(
    function: str, name: str, tensor: Tensor, shape: Sequence[int], offs: GroupList | None, groups_along: str
) -> Tensor | None:
    if tensor.dtype not in (torch.float8_e8m0fnu, torch.uint8):
        raise TypeError(f"{function}: {name} must be float8_e8m0fnu or uint8, got {tensor.dtype}")
    if groups_along not in ("rows", "columns"):
        raise ValueError(f"{function}: groups_along must be 'rows' or 'columns', got {groups_along!r}")
    if len(shape) != 2 and (len(shape) != 3 or offs is not None):
        raise ValueError(f"{function}: the scale must be [R, C], or [G, R, C] with no offs, got shape {list(shape)}")
    if len(shape) == 3:
        check_group_count(function, "the scale", shape[0])
    if offs is None:
        return None
    return as_group_tensor(function, "offs", offs, tensor.device, shape[0 if groups_along == "rows" else 1])


def _blocked_shape(shape: Sequence[int], offs: Tensor | None, along_rows: bool) -> tuple[int, int]:
    groups = 0 if offs is None else offs.shape[0]
    rows = round_up(shape[-2] + (groups * (BLOCKED_ROWS - 1) if along_rows else 0), BLOCKED_ROWS)
    columns = round_up(shape[-1] + (0 if along_rows else groups * (BLOCKED_COLUMNS - 1)), BLOCKED_COLUMNS)
    return (shape[0], rows * columns) if len(shape) == 3 else (rows, columns)


def to_blocked(scale: Tensor, offs: GroupList | None = None, *, groups_along: str = "rows") -> Tensor:
    """Writes MX scales in the 128x4 layout that Blackwell and `torch._scaled_grouped_mm` read.

    Each matrix of a 3-D scale, or each group of `offs`, is padded with zeros and laid out on its own.
    """
    check_tensor("to_blocked", "scale", scale)
    offs = _check_blocked_call("to_blocked", "scale", scale, scale.shape, offs, groups_along)
    along_rows = offs is None or groups_along == "rows"
    matrix, slabs = scale.view(torch.uint8).flatten(0, -2), math.prod(scale.shape[:-2])
    blocked = _ops.reblock(matrix, offs, slabs, along_rows, True, *_blocked_shape(scale.shape, offs, along_rows))
    return blocked.view(scale.dtype)


def from_blocked(
    blocked: Tensor, shape: Sequence[int], offs: GroupList | None = None, *, groups_along: str = "rows"
) -> Tensor:
    """Undoes `to_blocked`, given the scale's shape. Entries outside every group are zero."""
    check_tensor("from_blocked", "blocked", blocked)
    for size in shape:
        _check_count("from_blocked", "each size in shape", size, 0)
    offs = _check_blocked_call("from_blocked", "blocked", blocked, shape, offs, groups_along)
    along_rows = offs is None or groups_along == "rows"
    # Other libraries reserve more or less room after the groups, so only an ungrouped size is fixed.
    size = math.prod(_blocked_shape(shape, None, True))
    if offs is None and blocked.numel() != size:
        raise ValueError(f"from_blocked: blocked must have {size} bytes for shape {list(shape)}, got {blocked.numel()}")
    flat, slabs = blocked.view(torch.uint8).reshape(1, blocked.numel()), math.prod(shape[:-2])
    scale = _ops.reblock(flat, offs, slabs, along_rows, False, slabs * shape[-2], shape[-1])
    return scale.view(blocked.dtype).view(*shape)
