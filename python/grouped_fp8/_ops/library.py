"""Loading the CUDA kernels, and telling which backend serves a device."""

import os
from pathlib import Path

import torch

from .. import _core

LIBRARY = Path(__file__).parents[1] / "libgrouped_fp8_cuda.so"
SM100_REQUESTED = os.environ.get("GROUPED_FP8_SM100") == "1"


def load_kernels() -> None:
    """Registers the CUDA kernels, if they were built and this torch can use them. Needs no driver."""
    if LIBRARY.exists() and torch.version.cuda is not None:
        torch.ops.load_library(str(LIBRARY))


def capability(device: torch.device | str | int) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def backend(device: torch.device | str | int) -> str:
    """Says what runs the GEMMs on `device`: "sm90", "sm100" or "portable".

    Example:
        >>> g8.backend("cpu")
        'portable'
    """
    device = torch.device(device)
    if device.type != "cuda":
        return "portable"
    if not torch.cuda.is_available():
        raise ValueError(f"backend: device is {device}, but torch sees no GPU")
    if torch.version.cuda is None:
        return "portable"
    name, is_missing = _core.backend(capability(device))
    if is_missing or (name != "portable" and not LIBRARY.exists()):
        raise RuntimeError(
            f"{device} is an sm_{capability(device)} GPU, but grouped-fp8 was built without its kernels. Reinstall it "
            "with nvcc on PATH and G8_ARCHITECTURES unset, or set GROUPED_FP8_PORTABLE=1 to accept the slow portable "
            "backend."
        )
    return name
