"""Fills the peers' compilation caches from many processes, and learns which peers run here."""

import multiprocessing
import queue
import sys
import time
from collections.abc import Collection, Iterable
from itertools import product
from typing import Any

import torch

from ...harness import Contender, failure, free_memory, worker_count
from ..layers import PEER_FORMATS, Batch, Field, Layer, Weights, format_of

# Slowest to compile first, so that no worker is left with a long task at the end.
_NAMES = (
    *("triton_blockwise", "triton_rowwise", "humming_mxfp8", "humming_mxfp4", "humming_blockwise"),
    *("humming_rowwise", "deepgemm_blockwise", "cutlass_rowwise", "triton_bf16"),
)
_MAX_MXFP8_WORKERS = 8  # each may hold a layer in BF16 and in both of Humming's forms, in about 8 GB


def contenders(layer: Layer, tokens: int, formats: Collection[str] = PEER_FORMATS) -> list[Contender]:
    from . import humming_layers, vllm_layers  # slow, so the workers are started first

    peers = [*vllm_layers.contenders(layer, tokens), *humming_layers.contenders(layer, tokens)]
    return [peer for peer in peers if format_of(peer.name) in formats]


def _run_once(layer: Layer, name: str, sizes: Iterable[int], outcomes: Any) -> None:
    weights = Weights(layer)
    for tokens in sizes:
        batch = Batch(weights, tokens)
        for contender in (each for each in contenders(layer, tokens) if each.name == name):
            key = layer.name, tokens, str(contender)
            try:
                contender.build(weights)(*batch.inputs(0))
                torch.cuda.synchronize()
                outcomes.put((key, None))
            except Exception as error:
                print(*key, file=sys.stderr)
                outcomes.put((key, failure(error)))
                torch.cuda.synchronize()  # raises if the context is lost, which leaves the tasks to other workers
        torch.cuda.empty_cache()


@torch.no_grad()
def _work(tasks: Any, outcomes: Any) -> None:
    from .vllm_layers import session

    for name, layer, sizes in iter(tasks.get, None):
        with session(torch.device("cuda", torch.cuda.current_device())):
            _run_once(layer, name, sizes, outcomes)
        free_memory()


def warm(layers: list[Layer], sizes: list[int], formats: Collection[str], seconds: float) -> Field:
    """Runs each peer once, in other processes, for at most `seconds` in all."""
    context, start, processes = multiprocessing.get_context("spawn"), time.monotonic(), worker_count()
    tasks, outcomes = context.Queue(), context.Queue()
    names = [name for name in _NAMES if format_of(name) in formats]
    # With few peers, each size is a task of its own, so that every worker has some.
    shares = [sizes] if len(names) * len(layers) >= processes else [[tokens] for tokens in sizes]
    if "mxfp8" in formats and len(shares) > 1:
        processes = min(processes, _MAX_MXFP8_WORKERS)
    for task in [*product(names, layers, shares), *[None] * processes]:
        tasks.put(task)
    workers = [context.Process(target=_work, args=(tasks, outcomes)) for _ in range(processes)]
    found: dict[tuple[str, int, str], str | None] = {}  # by layer, tokens and peer: the error, if there was one
    try:
        for worker in workers:
            worker.start()
        total = sum(len(contenders(layer, tokens, formats)) for layer in layers for tokens in sizes)
        while len(found) < total and time.monotonic() < start + seconds:
            is_done = not any(worker.is_alive() for worker in workers)
            try:
                found.update([outcomes.get(timeout=0.2)])
            except queue.Empty:
                if is_done:
                    break
    finally:
        for worker in filter(lambda worker: worker.is_alive(), workers):
            worker.kill()
            worker.join()
    ran = sum(error is None for error in found.values())
    print(f"{ran} of the peers' {len(found)} first calls ran, in {time.monotonic() - start:.0f} s", file=sys.stderr)

    def field(layer: Layer, tokens: int) -> tuple[list[Contender], dict[str, str]]:
        late = "not compiled within --warm-seconds, or its process died"
        errors = {peer: found.get((layer.name, tokens, str(peer)), late) for peer in contenders(layer, tokens, formats)}
        return [peer for peer in errors if not errors[peer]], {str(peer): why for peer, why in errors.items() if why}

    return field
