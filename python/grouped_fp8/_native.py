"""Loading the CUDA kernels, and telling which backend serves a device."""

import os
from pathlib import Path

import torch

LIBRARY = Path(__file__).with_name("libgrouped_fp8_cuda.so")
HOPPER = (9, 0)
PORTABLE_REQUESTED = os.environ.get("GROUPED_FP8_PORTABLE") == "1"


def load_kernels() -> None:
    """Registers the CUDA kernels, if they were built and this torch can use them. Needs no driver."""
    if LIBRARY.exists() and torch.version.cuda is not None:
        torch.ops.load_library(str(LIBRARY))


def backend(device: torch.device | str | int) -> str:
    """Says what runs on `device`: "sm90" or "portable"."""
    device = torch.device(device)
    if device.type != "cuda":
        return "portable"
    if not torch.cuda.is_available():
        raise ValueError(f"backend: device is {device}, but torch sees no GPU")
    if PORTABLE_REQUESTED or torch.version.cuda is None or torch.cuda.get_device_capability(device) != HOPPER:
        return "portable"
    if not LIBRARY.exists():
        raise RuntimeError(
            f"{device} is a Hopper GPU, but grouped-fp8 was built without its kernels. Reinstall it with nvcc "
            "on PATH, or set GROUPED_FP8_PORTABLE=1 to accept the slow portable backend."
        )
    return "sm90"
