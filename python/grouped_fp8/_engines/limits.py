"""The devices and sizes that rule a layer out, in any engine. Each function gives the reason, or None."""

import os
from collections.abc import Sequence

import torch

from .. import backend

BLOCK = (128, 128)
MX_BLOCK = 32
_MAX_EXPERTS = 4096
_ROW_ALIGNMENT = 16  # FP8 weights whose rows are not aligned to this would be copied on every call


def device_fault(device: torch.device) -> str | None:
    if device.type == "cpu" or backend(device) != "portable" or os.environ.get("GROUPED_FP8_PORTABLE") == "1":
        return None
    return (
        f"grouped-fp8 has no kernels for this {device.type} device; set GROUPED_FP8_PORTABLE=1 to accept the slow "
        "portable backend"
    )


def size_fault(experts: int, hidden: int, inner: int, is_mx: bool = False) -> str | None:
    """The sizes are one rank's."""
    if experts > _MAX_EXPERTS:
        return f"a rank may hold at most {_MAX_EXPERTS} experts, got {experts}; spread them with expert parallelism"
    multiple = MX_BLOCK if is_mx else _ROW_ALIGNMENT
    if hidden % multiple or inner % multiple:
        return (
            f"the hidden size and a rank's intermediate size must be multiples of {multiple}, got {hidden} and {inner}"
        )
    return None


def block_fault(block: Sequence[int] | None, wanted: tuple[int, int] = BLOCK) -> str | None:
    """For FP8 weights. Those with no blocks have None."""
    if block is None or tuple(block) == wanted:
        return None
    return f"weight blocks must be {list(wanted)}, got {list(block)}"
