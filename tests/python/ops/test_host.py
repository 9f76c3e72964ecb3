"""What a long-lived process needs: flat host memory, errors that it can recover from, and its own CUDA context."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import grouped_fp8 as g8

ROOT = Path(__file__).parents[3]


def run_worker(*arguments):
    command = [sys.executable, Path(__file__).with_name("host_worker.py"), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.stdout == "ok\n", result.stderr


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("check", ["host_memory", "out_of_memory", "green_context"])
def test_in_a_process_of_its_own(check):
    run_worker(check)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_names_reach_a_portable_twin_and_are_freed(tmp_path):
    library, torch_folder = tmp_path / "hand_over.so", Path(torch.__file__).parent
    sources = [ROOT / "tests/cpp/hand_over.cpp", Path(g8.__file__).with_name("libgrouped_fp8_core.so")]
    options = ["-std=c++20", "-shared", "-fPIC", "-DTORCH_TARGET_VERSION=0x020B000000000000"]
    options += [f"-I{ROOT}/csrc", f"-I{torch_folder}/include", f"-L{torch_folder}/lib", "-ltorch_cpu"]
    subprocess.run(["g++", *sources, *options, "-o", library], check=True)
    run_worker("hand_over", library)
