"""Loading the CUDA kernels, and telling which backend serves a device."""

import importlib.util
import os
import shutil
import sysconfig
from functools import cache
from pathlib import Path

import torch

from .. import _core

LIBRARY = Path(__file__).parents[1] / "libgrouped_fp8_cuda.so"
SM100_REQUESTED = os.environ.get("GROUPED_FP8_SM100") == "1"
_PORTABLE = os.environ.get("GROUPED_FP8_PORTABLE")


def load_kernels() -> None:
    """Registers the CUDA kernels, if they were built and this torch can use them. Needs no driver."""
    if LIBRARY.exists() and torch.version.cuda is not None:
        if torch.__version__ < "2.11.0.dev0":
            raise ImportError(f"grouped-fp8 needs torch 2.11 or later, found {torch.__version__}")
        torch.ops.load_library(str(LIBRARY))


def capability(device: torch.device | str | int) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def is_beyond_hopper_kernels(device: torch.device) -> bool:
    """Whether it is a GPU whose GEMMs are Triton's or Blackwell's. Unlike `backend`, the compiler can trace this."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return False
    return _PORTABLE == "triton" or torch.cuda.get_device_properties(device).major != 9


_is_beyond_hopper_kernels = cache(is_beyond_hopper_kernels)


def has_other_gemms(device: torch.device) -> bool:
    """The same answer, which only compiled code works out afresh."""
    return (is_beyond_hopper_kernels if torch.compiler.is_compiling() else _is_beyond_hopper_kernels)(device)


@cache
def triton_obstacle() -> str | None:
    """What keeps Triton from running here. It compiles a small C module on first use."""
    if importlib.util.find_spec("triton") is None:
        return "the triton package is not installed"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs gcc or clang on PATH, or a C compiler in CC"
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        return "Triton needs Python's headers, which Debian's python3-dev has"
    return None


def _fallback(device: torch.device) -> str:
    """What runs the GEMMs that we have no kernel for."""
    if _PORTABLE == "triton":
        obstacle = triton_obstacle() if capability(device) >= 80 else "Triton needs sm_80 or later"
        if obstacle:
            raise RuntimeError(f"GROUPED_FP8_PORTABLE is 'triton', but {obstacle}. Unset it for the portable backend.")
        return "triton"
    has_fp8 = capability(device) >= 89
    return "triton" if has_fp8 and _PORTABLE not in ("1", "gemm") and not triton_obstacle() else "portable"


@cache
def falls_back_on_triton(device: torch.device) -> bool:
    return backend(device) != "portable" and _fallback(device) == "triton"


def backend(device: torch.device | str | int) -> str:
    """Says what runs the GEMMs on `device`: "sm90", "sm100", "triton" or "portable".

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
            "with nvcc on PATH and G8_ARCHITECTURES unset, or set GROUPED_FP8_PORTABLE=triton to accept a slower "
            "backend."
        )
    return _fallback(device) if name == "portable" else name
