"""Drives CMake and Ninja; CMakeLists.txt describes the build.

G8_CUDA, G8_ARCHITECTURES, G8_BUILD_DIR, CUTLASS_DIR and CMAKE_BUILD_PARALLEL_LEVEL are read from the environment.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ARCHITECTURES = (89, 90, 100, 120)


def gpus_present() -> set[int]:
    """The compute capabilities of this machine's GPUs. Asks the driver, since the build's torch may be CPU-only."""
    command = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return set()
    return {10 * int(major) + int(minor) for major, minor in re.findall(r"^(\d+)\.(\d)$", listing, re.MULTILINE)}


def architectures() -> str:
    """What G8_ARCHITECTURES lists. If it is unset, those that this machine's GPUs run, or all if there are none."""
    requested = os.environ.get("G8_ARCHITECTURES", "")
    if requested.lower() not in ("", "all"):
        return requested
    gpus = set() if requested else gpus_present()
    # Machine code also runs on later GPUs of the same major version.
    needed = [each for each in ARCHITECTURES if any(each // 10 == gpu // 10 and each <= gpu for gpu in gpus)]
    return ",".join(map(str, needed or ARCHITECTURES))


class CMakeBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        package = Path(self.get_ext_fullpath(extension.name)).resolve().parent
        # A library left by an earlier build must not end up in a portable-only wheel.
        for stale in package.glob("*.so"):
            stale.unlink()
        # A new folder by default: CMake would remember the tools of pip's last, deleted build environment.
        with tempfile.TemporaryDirectory() as scratch:
            build = os.environ.get("G8_BUILD_DIR", scratch)
            options = [f"-DPython_EXECUTABLE={sys.executable}", f"-DG8_CUDA={os.environ.get('G8_CUDA', 'AUTO')}"]
            options.append(f"-DG8_ARCHITECTURES={architectures()}")
            subprocess.run(
                ["cmake", "-S", Path(__file__).resolve().parent, "-B", build, "-GNinja", *options], check=True
            )
            subprocess.run(["cmake", "--build", build], check=True)
            subprocess.run(["cmake", "--install", build, "--prefix", package, "--strip"], check=True)

    def copy_extensions_to_source(self) -> None:
        """An editable install needs the libraries beside the extension module too."""
        for library in Path(self.build_lib, "grouped_fp8").glob("*.so"):
            self.copy_file(str(library), str(Path("python", "grouped_fp8", library.name)))


setup(ext_modules=[Extension("grouped_fp8._core", sources=[])], cmdclass={"build_ext": CMakeBuild})
