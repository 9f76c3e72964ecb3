"""What a long-lived process needs: flat host memory, errors that it can recover from, and its own CUDA context."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("check", ["host_memory", "out_of_memory", "green_context"])
def test_in_a_process_of_its_own(check):
    command = [sys.executable, Path(__file__).with_name("host_worker.py"), check]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.stdout == "ok\n", result.stderr
