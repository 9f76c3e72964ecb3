"""Two processes on gloo over loopback, against one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def gaps_from_one_process(script, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        [*launcher, script, *arguments], env=environment, capture_output=True, text=True, timeout=200
    )
    assert result.returncode == 0, result.stderr
    return [float(line.split()[-1]) for line in result.stdout.splitlines()]


@pytest.mark.parametrize("recipe", ["rowwise", "mxfp8"])
def test_expert_parallel_example(recipe):
    gaps = gaps_from_one_process(HERE.parents[2] / "examples" / "expert_parallel.py", "--recipe", recipe)
    assert len(gaps) == 2 and max(gaps) < 1e-5


def test_fsdp2_training():
    gaps = gaps_from_one_process(HERE / "fsdp_worker.py")
    assert len(gaps) == 2 * 4 and max(gaps) < 1e-5
