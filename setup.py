"""Drives CMake and Ninja; CMakeLists.txt describes the build.

G8_CUDA, G8_ARCHITECTURES, G8_BUILD_DIR, CUTLASS_DIR and CMAKE_BUILD_PARALLEL_LEVEL are read from the environment.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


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
            # Unsetting it restores the default in a folder that an earlier build has configured.
            architectures = os.environ.get("G8_ARCHITECTURES")
            options.append(f"-DG8_ARCHITECTURES={architectures}" if architectures else "-UG8_ARCHITECTURES")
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
