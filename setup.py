"""Drives CMake and Ninja; CMakeLists.txt describes the build.

G8_CUDA, G8_ARCHITECTURES, G8_BUILD_DIR, CUDACXX, CUTLASS_DIR and CMAKE_BUILD_PARALLEL_LEVEL are read from the
environment.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ARCHITECTURES = (89, 90, 100, 120)
OLDEST_NVCC = (12, 8)
OLDEST_CUDA_13_DRIVER = 580
PYPI_NVCC = [f"nvidia-{part}==13.0.*" for part in ("cuda-nvcc", "cuda-crt", "nvvm", "cuda-cccl", "cuda-runtime")]


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def _ask_driver(field: str) -> list[tuple[int, int]]:
    """A version number for each GPU. The build's torch may be CPU-only, so it is not asked."""
    listing = _output("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader")
    return [(int(major), int(minor)) for major, minor in re.findall(r"^(\d+)\.(\d+)", listing, re.MULTILINE)]


def architectures_present() -> list[int]:
    """Those that this machine's GPUs run. Machine code also runs on later GPUs of the same major version."""
    gpus = _ask_driver("compute_cap")
    return [each for each in ARCHITECTURES if any(each // 10 == major and each % 10 <= minor for major, minor in gpus)]


def architectures() -> str:
    """What G8_ARCHITECTURES lists. If it is unset, those that this machine's GPUs run, or all if there are none."""
    requested = os.environ.get("G8_ARCHITECTURES", "")
    if requested.lower() not in ("", "all"):
        return requested
    return ",".join(map(str, (not requested and architectures_present()) or ARCHITECTURES))


def _cuda_setting() -> str:
    return os.environ.get("G8_CUDA", "AUTO").upper()


def needs_pypi_nvcc() -> bool:
    """Whether kernels are wanted, and this machine has no nvcc that can build them."""
    is_wanted = _cuda_setting() == "ON" or (_cuda_setting() == "AUTO" and bool(architectures_present()))
    if not is_wanted or os.environ.get("CUDACXX"):
        return False
    release = re.search(r"release (\d+)\.(\d+)", _output("nvcc", "--version"))
    return not release or (int(release[1]), int(release[2])) < OLDEST_NVCC


def pypi_nvcc() -> Path:
    drivers = _ask_driver("driver_version")
    if drivers and min(drivers)[0] < OLDEST_CUDA_13_DRIVER:
        remedy = (
            f"PyPI has only CUDA 13's, whose code needs driver {OLDEST_CUDA_13_DRIVER}, not {min(drivers)[0]}. Put "
            "nvcc 12.8 or 12.9 on PATH (conda-forge's cuda-nvcc has them), or install the wheel from `make release`"
        )
    else:
        with suppress(metadata.PackageNotFoundError):
            for file in metadata.files("nvidia-cuda-nvcc") or ():
                if file.match("bin/nvcc"):
                    return Path(file.locate())
        remedy = f"Leave out --no-build-isolation, or first run: pip install {shlex.join(PYPI_NVCC)}"
    sys.exit(f"grouped-fp8: found no nvcc 12.8 or later. {remedy}. G8_CUDA=OFF builds without the kernels.")


def _toolkit_options(nvcc: Path) -> list[str]:
    """PyPI's toolkit has no lib64, where nvcc looks, and no plain libcudart.so, which CMake looks for."""
    libraries = nvcc.parents[1] / "lib"
    return [
        f"-DCMAKE_CUDA_COMPILER={nvcc}",
        f"-DCMAKE_CUDA_FLAGS_INIT={shlex.quote(f'-L{libraries}')}",
        f"-DCUDA_CUDART={libraries / 'libcudart.so.13'}",
    ]


class CMakeBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        package = Path(self.get_ext_fullpath(extension.name)).resolve().parent
        # A library left by an earlier build must not end up in a portable-only wheel.
        for stale in package.glob("*.so"):
            stale.unlink()
        # A new folder by default: CMake would remember the tools of pip's last, deleted build environment.
        with tempfile.TemporaryDirectory() as scratch:
            build = os.environ.get("G8_BUILD_DIR", scratch)
            options = [f"-DPython_EXECUTABLE={sys.executable}", f"-DG8_CUDA={_cuda_setting()}"]
            options.append(f"-DG8_ARCHITECTURES={architectures()}")
            if needs_pypi_nvcc():
                options += _toolkit_options(pypi_nvcc())
            subprocess.run(
                ["cmake", "-S", Path(__file__).resolve().parent, "-B", build, "-GNinja", *options], check=True
            )
            subprocess.run(["cmake", "--build", build], check=True)
            subprocess.run(["cmake", "--install", build, "--prefix", package, "--strip"], check=True)

    def copy_extensions_to_source(self) -> None:
        """An editable install needs the libraries beside the extension module too."""
        for library in Path(self.build_lib, "grouped_fp8").glob("*.so"):
            self.copy_file(str(library), str(Path("python", "grouped_fp8", library.name)))


setup(
    ext_modules=[Extension("grouped_fp8._core", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    setup_requires=PYPI_NVCC if needs_pypi_nvcc() else [],  # which pip adds to its build environment
)
