"""The operators that run in Triton where they can, and otherwise on the portable backend."""

import importlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..choice import falls_back_on_triton
from ..portable.common import as_kernel

_GEMMS = ("grouped_gemm", "grouped_gemm_out", "_wgrad_gemm", "_wgrad_gemm_bf16")
_OF_OTHER_OPERATORS = ("_moe", "_moe_out")  # each of their steps chooses its own backend


def preferring_triton(name: str, portable: Callable[..., Any]) -> Callable[..., Any] | None:
    """The operator's kernel, or None if Triton has no part in it."""
    if name in _OF_OTHER_OPERATORS:
        return as_kernel(portable, is_slow=False)
    if name not in _GEMMS:
        return None
    slow = as_kernel(portable)

    def choose(first: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not falls_back_on_triton(first.device):
            return slow(first, *args, **kwargs)
        # Importing Triton takes a while, and a CPU-only torch comes without it.
        return getattr(importlib.import_module(".gemm", __package__), name.lstrip("_"))(first, *args, **kwargs)

    return as_kernel(choose, is_slow=False)
