"""Argument rules that several public functions share. They run on every call, so a good argument passes quickly."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from numbers import Integral

import torch
from torch import Tensor

from ._core import MAX_GROUPS
from ._formats.recipe import FLOATS

GroupList = Tensor | Sequence[int]
_INTEGERS = (torch.int32, torch.int64)


def check_tensor(function: str, name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{function}: {name} must be a Tensor, got {type(value).__name__}")
    return value


def check_float(function: str, name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOATS:
        is_fp8 = isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize == 1
        remedy = "; wrap FP8 data and its scales in a QuantizedTensor" if is_fp8 and "out" not in name else ""
        raise TypeError(f"{function}: {name} must be bfloat16, float16 or float32, got {dtype}{remedy}")


def check_device(function: str, name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{function}: {name} must be on the input's device ({device}), got {tensor.device}")


def check_like(function: str, name: str, tensor: object, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Checks that `tensor` is a plain float tensor of this shape, on this device."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in FLOATS or tensor.device != device:
        tensor = check_tensor(function, name, tensor)
        check_float(function, name, tensor.dtype)
        check_device(function, name, tensor, device)
    if tensor.shape != shape:
        raise ValueError(f"{function}: {name} must have shape {list(shape)}, got {list(tensor.shape)}")
    return tensor


def check_integers(function: str, name: str, tensor: Tensor, device: torch.device) -> None:
    if isinstance(tensor, Tensor) and tensor.dtype in _INTEGERS and tensor.device == device:
        return
    check_tensor(function, name, tensor)
    if tensor.dtype not in _INTEGERS:
        raise TypeError(f"{function}: {name} must be int32 or int64, got {tensor.dtype}")
    check_device(function, name, tensor, device)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """None outside autocast."""
    if not torch._C._is_any_autocast_enabled():  # which is quicker to ask than a device's type
        return None
    kind = device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def check_group_count(function: str, name: str, groups: int) -> None:
    if not 1 <= groups <= MAX_GROUPS:
        raise ValueError(f"{function}: {name} must have from 1 to {MAX_GROUPS} groups, got {groups}")


def group_bounds(function: str, name: str, values: Sequence[int], rows: int, masked: bool) -> list[tuple[int, int]]:
    """Each group's first and past-the-last row, from offs or sizes on the host. `rows` counts all slabs."""
    sizes = [end - start for start, end in pairwise([0, *values])] if name == "offs" else values
    for group, size in enumerate(sizes):
        if size < 0:
            rule = "negative or decrease" if name == "offs" else "negative"
            raise ValueError(f"{function}: {name} must not be {rule}, got {values[group]} at index {group}")
    needed, available = (max(sizes), rows // len(sizes)) if masked else (sum(sizes), rows)
    if needed > available:
        raise ValueError(f"{function}: {name} must stay within the {available} rows available, got {needed}")
    if masked:
        return [(group * available, group * available + size) for group, size in enumerate(sizes)]
    return list(pairwise(accumulate(sizes, initial=0)))


def as_group_tensor(
    function: str, name: str, values: GroupList, device: torch.device, rows: int, masked: bool = False
) -> Tensor:
    """Checks offs or sizes without reading a tensor's values, and moves a list to the device."""
    if isinstance(values, Tensor):
        check_integers(function, name, values, device)
        if values.ndim != 1:
            raise ValueError(f"{function}: {name} must be 1-D, got shape {list(values.shape)}")
        check_group_count(function, name, values.shape[0])
        return values
    if not isinstance(values, list | tuple) or not all(isinstance(value, Integral) for value in values):
        raise TypeError(f"{function}: {name} must be an integer tensor or a list of integers, got {values!r:.60}")
    check_group_count(function, name, len(values))
    group_bounds(function, name, values, rows, masked)
    if device.type == "cuda" and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing():
        raise ValueError(f"{function}: {name} must be a tensor inside a CUDA graph, got a list")
    return torch.tensor(values, dtype=torch.int32, device="cpu").to(device, non_blocking=True)


def check_groups(
    function: str, name: str, x: Tensor, offs: GroupList | None, sizes: GroupList | None, groups: int | None = None
) -> tuple[Tensor | None, Tensor | None]:
    """Checks how `offs` or `sizes` divide the rows of `x`, and returns them as tensors.

    `groups` is the number of the weights' groups, if there are weights. Then a 2-D `x` needs one of the two.
    """
    if offs is not None and sizes is not None:
        raise ValueError(f"{function}: pass offs or sizes, not both")
    given, values = ("offs", offs) if offs is not None else ("sizes", sizes)
    if values is None and groups is None:
        return None, None
    shape = x.shape
    has_slabs = len(shape) == 3
    if groups is None and has_slabs:
        groups = shape[0]
    if len(shape) != 2 and not (has_slabs and shape[0] == groups):
        rule = "" if groups is None else f" with G = {groups}"
        raise ValueError(f"{function}: {name} must be [M, K] or [G, C, K]{rule}, got shape {list(shape)}")
    if has_slabs and offs is not None:
        raise ValueError(
            f"{function}: offs needs {name} as [M, K], got shape {list(shape)}; a [G, C, K] {name} takes sizes"
        )
    if values is None:
        if not has_slabs:
            raise ValueError(f"{function}: {name} as [M, K] with weight as [G, N, K] needs offs or sizes, got neither")
        return None, None
    values = as_group_tensor(function, given, values, x.device, shape[0] * (shape[1] if has_slabs else 1), has_slabs)
    count = values.shape[0]
    if groups is not None and count != groups:
        entry = "end offset" if offs is not None else "size"
        remedy = "; if it starts with 0, pass offs[1:]" if offs is not None and count == groups + 1 else ""
        raise ValueError(f"{function}: {given} needs one {entry} per group ({groups}), got {count}{remedy}")
    return (values, None) if offs is not None else (None, values)
