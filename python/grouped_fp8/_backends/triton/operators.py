"""The operators that run in Triton where they can, and otherwise on the portable backend."""

import importlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._formats.table import MIXED, TRANSPOSED
from ..choice import falls_back_on_triton
from ..portable.common import as_kernel

_GEMMS = ("grouped_gemm", "grouped_gemm_out", "_wgrad_gemm", "_wgrad_gemm_bf16")


def preferring_triton(name: str, portable: Callable[..., Any]) -> Callable[..., Any]:
    """The operator's kernel."""
    slow = as_kernel(portable)
    if name not in _GEMMS:
        return slow

    def choose(first: Tensor, *args: Any, **kwargs: Any) -> Any:
        # Only a program that was exported on Hopper or the CPU brings these recipes here.
        is_hoppers = any(type(each) is str and each in (MIXED, TRANSPOSED) for each in args)
        if not falls_back_on_triton(first.device) or is_hoppers:
            return slow(first, *args, **kwargs)
        # Importing Triton takes a while, and a CPU-only torch comes without it.
        return getattr(importlib.import_module(".gemm", __package__), name.lstrip("_"))(first, *args, **kwargs)

    return as_kernel(choose, is_slow=False)
