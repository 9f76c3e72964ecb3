"""Padding groups of rows, and the blocked layout of MX scales."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .. import _ops
from .._arguments import GroupList, as_group_tensor, check_group_count, check_tensor
from .._backends.portable.layout import BLOCKED_COLUMNS, BLOCKED_ROWS
from .._formats.storage import round_up
from .._ops.autograd import is_transformed

GroupsAlong = Literal["rows", "columns"]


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


class _Repad(torch.autograd.Function):
    """The operator's own gradient, which torch.func does not see. Padding is linear, so it is its own derivative."""

    generate_vmap_rule = True

    @staticmethod
    def forward(source: Tensor, offs: Tensor, alignment: int, rows: int, pad: bool) -> tuple[Tensor, Tensor]:
        return _ops.repad(source, offs, alignment, rows, pad)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.source_rows, ctx.options = len(inputs[0]), inputs[2:]
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor, offs_grad: Tensor) -> tuple[Tensor | None, ...]:
        alignment, _, pad = ctx.options
        return _Repad.apply(grad, *ctx.saved_tensors, alignment, ctx.source_rows, not pad)[0], None, None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *others: None) -> tuple[Tensor, None]:
        return _Repad.apply(tangent, *ctx.saved_tensors, *ctx.options)[0], None


def _repad(source: Tensor, offs: Tensor, alignment: int, rows: int, pad: bool) -> tuple[Tensor, Tensor]:
    matrix = source.reshape(source.shape[0], math.prod(source.shape[1:]))
    result, padded_offs = (_Repad.apply if is_transformed() else _ops.repad)(matrix, offs, alignment, rows, pad)
    return result.view(rows, *source.shape[1:]), padded_offs


def pad_groups(x: Tensor, offs: GroupList, alignment: int = 32) -> tuple[Tensor, Tensor]:
    """Zero-pads each group of rows to a multiple of `alignment`, and returns the result and its offsets.

    Args:
        x: `[M, ...]` of any dtype. The result is differentiable in it.
        offs: `[G]`, int32 or int64, or a list; where each group ends.
        alignment: a positive number of rows.

    Returns:
        `round_up(M + G * (alignment - 1), alignment)` rows, a size that needs no host sync, and `[G]` offsets.

    Example:
        >>> g8.pad_groups(torch.tensor([1, 2, 3]), [1, 3], alignment=2)
        (tensor([1, 0, 2, 3, 0, 0]), tensor([2, 4], dtype=torch.int32))
    """
    _check_rows("pad_groups", "x", x, alignment)
    offs = as_group_tensor("pad_groups", "offs", offs, x.device, x.shape[0])
    return _repad(x, offs, alignment, round_up(x.shape[0] + offs.shape[0] * (alignment - 1), alignment), True)


def unpad_groups(padded: Tensor, offs: GroupList, alignment: int, rows: int) -> Tensor:
    """Undoes `pad_groups`. Rows outside every group are zero.

    Args:
        padded: `[P, ...]` of any dtype. The result is differentiable in it.
        offs, alignment: as they were given to `pad_groups`.
        rows: M, the rows of the original and of the result.

    Example:
        >>> g8.unpad_groups(torch.tensor([1, 0, 2, 3, 0, 0]), [1, 3], 2, 3)
        tensor([1, 2, 3])
    """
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


def to_blocked(scale: Tensor, offs: GroupList | None = None, *, groups_along: GroupsAlong = "rows") -> Tensor:
    """Writes MX scales in the 128x4 layout that Blackwell and `torch._scaled_grouped_mm` read.

    Each matrix of a 3-D scale, or each group of `offs`, is padded with zeros and laid out on its own.

    Args:
        scale: `[R, C]`, or `[G, R, C]` with no `offs`; float8_e8m0fnu or uint8.
        offs: `[G]`, int32 or int64, or a list; where each group ends.
        groups_along: the dimension that `offs` divides.

    Example:
        >>> g8.to_blocked(torch.ones(3, 5, dtype=torch.uint8)).shape
        torch.Size([128, 8])
    """
    check_tensor("to_blocked", "scale", scale)
    offs = _check_blocked_call("to_blocked", "scale", scale, scale.shape, offs, groups_along)
    along_rows = offs is None or groups_along == "rows"
    matrix, slabs = scale.view(torch.uint8).flatten(0, -2), math.prod(scale.shape[:-2])
    blocked = _ops.reblock(matrix, offs, slabs, along_rows, True, *_blocked_shape(scale.shape, offs, along_rows))
    return blocked.view(scale.dtype)


def from_blocked(
    blocked: Tensor, shape: Sequence[int], offs: GroupList | None = None, *, groups_along: GroupsAlong = "rows"
) -> Tensor:
    """Undoes `to_blocked`. Entries outside every group are zero.

    Args:
        blocked: float8_e8m0fnu or uint8, of any shape.
        shape: of the original scale and of the result.
        offs, groups_along: as they were given to `to_blocked`.

    Example:
        >>> g8.from_blocked(g8.to_blocked(torch.ones(3, 5, dtype=torch.uint8)), (3, 5)).sum()
        tensor(15)
    """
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
