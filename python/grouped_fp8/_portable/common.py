"""What the portable operators share."""

import warnings
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._ops.library import backend


@cache
def _warn_once(device: torch.device) -> None:
    if backend(device) == "sm100":
        advice = "Blackwell has kernels for every recipe but blockwise, and none for wgrad_bf16."
    elif torch.cuda.get_device_capability(device) == (10, 0):
        advice = (
            "Its own kernels are compiled but have never run on hardware. To try them, set GROUPED_FP8_SM100=1 "
            "and run `python -m grouped_fp8 check`."
        )
    else:
        advice = "There are GEMM kernels for sm_90 and sm_100 only."
    warnings.warn(
        f"grouped_fp8 is running its portable backend on this GPU: results are right, but it is slower than "
        f"BF16. {advice}",
        stacklevel=2,
    )


def as_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function act like a compiled kernel: no autograd, no autocast, and never in Hopper's stead."""

    @wraps(function)
    def kernel(first: Tensor, *args: Any, **kwargs: Any) -> Any:
        try:
            if first.is_cuda:
                _warn_once(first.device)  # raises, each time, on a GPU whose kernels were left out of the build
            with torch.no_grad(), torch.autocast(first.device.type, enabled=False):
                return function(first, *args, **kwargs)
        except Exception as error:
            _core.note_portable_error(str(error))  # the CUDA kernel that may have called this cannot see the error
            raise

    return kernel


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(tensor: Tensor | None) -> tuple[list[int], str, int] | None:
    """A tensor as the checks in _core take it."""
    return None if tensor is None else (list(tensor.shape), dtype_name(tensor.dtype), tensor.get_device())
