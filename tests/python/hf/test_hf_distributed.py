"""DDP, FSDP2, and transformers' tensor and expert parallelism: two ranks on gloo over loopback, against one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def test_two_ranks(tmp_path):
    """All cases share the processes, because starting them takes longer than the cases do."""
    pytest.importorskip("transformers")
    pytest.importorskip("peft", "0.22")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    path = os.pathsep.join([str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": path}
    environment["PYTHONFAULTHANDLER"] = "1"  # a rank that dies in native code prints each thread's stack
    command = [*launcher, HERE / "hf_worker.py", tmp_path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stdout + result.stderr
    counts = [int(count) for count in re.findall(r"^ran (\d+)$", result.stdout, re.MULTILINE)]
    assert len(counts) == 2 and result.stdout.count(": ok\n") == sum(counts), result.stdout
