"""DDP, FSDP2, and transformers' tensor and expert parallelism: two ranks over loopback, against one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from two_ranks import run_on_two_ranks

HERE = Path(__file__).parent


def assert_all_passed(output):
    counts = [int(count) for count in re.findall(r"^ran (\d+)$", output, re.MULTILINE)]
    assert len(counts) == 2 and output.count(": ok\n") == sum(counts), output


def test_two_ranks(tmp_path):
    """All cases share the processes, because starting them takes longer than the cases do."""
    pytest.importorskip("transformers")
    pytest.importorskip("peft", "0.22")
    output = run_on_two_ranks(HERE / "hf_worker.py", tmp_path, timeout=400)
    assert_all_passed(output)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("part", range(4))
def test_two_nccl_ranks(part, tmp_path):
    """NCCL lets two ranks share one GPU if each poses as a host of its own. They talk over loopback."""
    pytest.importorskip("transformers")
    pytest.importorskip("peft", "0.22")
    settings = {"WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    settings |= dict.fromkeys(("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE", "HF_HUB_OFFLINE"), "1")
    settings |= {
        "NCCL_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_NET_PLUGIN": "none",
        "NCCL_RAS_ENABLE": "0",
    }
    settings["PYTHONPATH"] = os.pathsep.join([str(HERE.parent), *sys.path])
    command, ranks = ["timeout", "-k", "3", os.environ.get("G8_RANK_SECONDS", "300"), sys.executable], []
    for rank in "01":
        with open(tmp_path / f"{rank}.log", "w") as log:
            environment = os.environ | settings | {"RANK": rank, "NCCL_HOSTID": f"rank{rank}"}
            arguments = [HERE / "hf_worker.py", tmp_path, str(part), "4"]
            ranks.append(subprocess.Popen(command + arguments, env=environment, stdout=log, stderr=log))
    for rank in ranks:
        rank.wait()
    assert_all_passed("".join(log.read_text() for log in sorted(tmp_path.glob("*.log"))))


def test_what_frozen_weights_refuse_on_two_ranks():
    pytest.importorskip("transformers")
    assert run_on_two_ranks(HERE / "frozen_worker.py", timeout=200).count(": ok\n") == 4
