"""What the portable operators share."""

import warnings
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from ... import _core
from ..choice import backend, capability, triton_obstacle


@cache
def _warn_once(device: torch.device) -> None:
    if backend(device) == "triton":
        advice = "This build has no quantizers for the GPU, or the program was exported on another. Redo that here."
    elif capability(device) >= 89 and triton_obstacle():
        advice = f"The Triton backend is faster, but {triton_obstacle()}."
    else:
        advice = "The Triton backend is the default from sm_89 on, and GROUPED_FP8_PORTABLE=triton asks for it."
    warnings.warn(
        f"grouped_fp8 is running its portable backend on this GPU: results are right, but it is slower than "
        f"BF16. {advice}",
        stacklevel=2,
    )


def as_kernel(function: Callable[..., Any], is_slow: bool = True) -> Callable[..., Any]:
    """Makes a function act like a compiled kernel: no autograd, no autocast, and never in Hopper's stead."""

    @wraps(function)
    def kernel(first: Tensor, *args: Any, **kwargs: Any) -> Any:
        try:
            if is_slow and first.is_cuda:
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
