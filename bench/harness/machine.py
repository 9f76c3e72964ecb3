"""The GPU, packages and processes that a benchmark runs on."""

import gc
import importlib.util
import os
import sys
from pathlib import Path

import torch

import grouped_fp8 as g8

_MAX_WORKERS = 14  # each holds a layer and its scratch memory on the GPU


def require_kernels() -> None:
    if not torch.cuda.is_available() or g8.backend("cuda") == "portable":
        sys.exit("bench: needs a Hopper GPU, and a build with its kernels")


def gpu_model() -> str:
    """For the names of files: h100."""
    return torch.cuda.get_device_name().split()[1].lower()


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def worker_count() -> int:
    """Of the processes that compile the peers' kernels side by side."""
    return min(max(len(os.sched_getaffinity(0)) - 2, 1), _MAX_WORKERS)


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def join_ranks(backend: str, folder: Path, rank: int = 0, ranks: int = 1) -> None:
    """The ranks meet through a file, and talk over the loopback interface."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank))
    torch.distributed.init_process_group(backend, (folder / "store").as_uri(), rank=rank, world_size=ranks)
