"""Runs a script on two CPU ranks over loopback, with one gloo worker thread for each process group.

gloo's default is two threads, which both write the name of the last finished collective with no lock. So overlapping
collectives can corrupt the heap: "malloc(): unaligned tcache chunk detected".
"""

import os
import runpy
import subprocess
import sys
from pathlib import Path

from torch.distributed import ProcessGroupGloo


def run_on_two_ranks(script, *arguments, timeout=200):
    """Returns what the ranks printed. Each runs this file, and the script inside it."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", __file__, script, *arguments]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    environment["PYTHONFAULTHANDLER"] = "1"  # a rank that dies in native code prints each thread's stack
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        try:
            output, errors = job.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            job.terminate()  # the launcher then stops its ranks, which a kill would leave running
            raise AssertionError(f"{script} ran past {timeout} s:\n" + "".join(job.communicate())) from None
    assert job.returncode == 0, output + errors
    return output


def _threads():
    return set(os.listdir("/proc/self/task"))


def _limit_gloo():
    """torch passes gloo no options, so they go in through its constructor. Returns a list that notes each group."""
    construct, sizes = ProcessGroupGloo.__init__, []

    def with_one_thread(self, store, rank, size, timeout, **others):
        options = ProcessGroupGloo._Options()
        options._devices = [ProcessGroupGloo.create_device(interface="lo")]
        options._threads, options._timeout = 1, timeout
        for name, value in others.items():  # a later torch passes more, each under its option's name
            setattr(options, name, value)
        before = _threads()
        construct(self, store, rank, size, options)
        started = len(_threads() - before)
        assert started == 1, f"a gloo group started {started} threads"
        sizes.append(size)

    ProcessGroupGloo.__init__ = with_one_thread
    return sizes


if __name__ == "__main__":
    groups, sys.argv = _limit_gloo(), sys.argv[1:]
    sys.path[:0] = [str(Path(sys.argv[0]).parent), str(Path(__file__).parents[2])]  # as pytest gives a test
    runpy.run_path(sys.argv[0], run_name="__main__")
    assert groups, f"{sys.argv[0]} made no gloo group through the constructor that limits its threads"
