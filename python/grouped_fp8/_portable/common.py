"""What the portable operators share."""

import math
import warnings
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from .._arguments import group_spans
from .._native import backend


@cache
def _warn_once() -> None:
    warnings.warn(
        "grouped_fp8 is running its portable backend on this GPU: results are right, but it is slower than BF16 "
        "and waits for the host. The kernels run on Hopper (sm_90) only.",
        stacklevel=2,
    )


def as_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function act like a compiled kernel: no autograd, no autocast, and never in Hopper's stead."""

    @wraps(function)
    def kernel(first: Tensor, *args: Any, **kwargs: Any) -> Any:
        if first.is_cuda:
            backend(first.device)  # raises on a Hopper GPU whose kernels were not built
            _warn_once()
        with torch.no_grad(), torch.autocast(first.device.type, enabled=False):
            return function(first, *args, **kwargs)

    return kernel


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(tensor: Tensor | None) -> tuple[list[int], str, int] | None:
    """A tensor as the checks in _core take it."""
    return None if tensor is None else (list(tensor.shape), dtype_name(tensor.dtype), tensor.get_device())


def read_spans(
    function: str, name: str, values: Tensor, rows: int, masked: bool = False
) -> list[tuple[int, int]] | None:
    """Each group's rows. Bad values raise on the CPU; on a GPU they give None, and the result must be NaN."""
    try:
        return group_spans(function, name, values.tolist(), rows, masked)
    except ValueError:
        if values.is_cpu:
            raise
        return None


def row_spans(function: str, x: Tensor, offs: Tensor | None, sizes: Tensor | None) -> list[tuple[int, int]] | None:
    """The groups of `x`, with its leading dimensions taken as one run of rows."""
    rows = math.prod(x.shape[:-1])
    if offs is not None:
        return read_spans(function, "offs", offs, rows)
    if sizes is not None:
        return read_spans(function, "sizes", sizes, rows, masked=x.ndim == 3)
    slabs = x.shape[0] if x.ndim == 3 else 1
    return [(slab * rows // slabs, (slab + 1) * rows // slabs) for slab in range(slabs)]
