"""Runs a script on two NCCL ranks over loopback. They share a GPU if there is only one, each posing as a host."""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch

_LOOPBACK = {
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_RAS_ENABLE": "0",
}


def run_on_two_gpu_ranks(script, folder, *arguments, timeout=300):
    """Returns what the ranks printed. The script gets `folder` first, and its ranks meet through a file there."""
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    common = os.environ | _LOOPBACK | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONFAULTHANDLER": "1"}
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count())))).split(",")
    logs, ranks, deadline = [folder / f"{rank}.log" for rank in range(2)], [], time.monotonic() + timeout
    try:
        for rank, log in enumerate(logs):
            own = {"RANK": str(rank), "NCCL_HOSTID": f"rank{rank}", "CUDA_VISIBLE_DEVICES": gpus[rank % len(gpus)]}
            with log.open("w") as file:
                command = [sys.executable, "-u", script, folder, *arguments]
                ranks.append(subprocess.Popen(command, env=common | own, stdout=file, stderr=file))
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.2)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    output = "".join(log.read_text() for log in logs)
    assert codes == [0, 0], f"{script} ended with {codes}, where None ran past {timeout} s:\n{output}"
    return output
