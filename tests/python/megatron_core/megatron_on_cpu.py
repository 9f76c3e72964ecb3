"""Lets Megatron-Core run on the CPU, which it does not support.

Only the answers about CUDA are replaced: its tensors, streams and random numbers become the CPU's. The model, the
wrapper, the schedules, the optimizer and the checkpoints are Megatron's own.
"""

import contextlib
import functools
from unittest import mock

import torch
from megatron.core.tensor_parallel import random
from megatron.core.transformer.moe import token_dispatcher


def _on_cpu(factory):
    @functools.wraps(factory)
    def make(*arguments, **options):
        if str(options.get("device")).startswith("cuda"):
            options["device"] = "cpu"
        return factory(*arguments, **options)

    return make


def _counts_on_host(counts, as_numpy=False, **options):
    """Megatron's makes an array only of counts that come from a GPU."""
    return counts.numpy() if as_numpy and torch.is_tensor(counts) else counts


def pose_as_cuda(patch):
    """`patch` is a `pytest.MonkeyPatch`."""
    stream, type_name = mock.Mock(), torch.Tensor.type
    answers = {
        "current_device": lambda: "cpu",
        "current_stream": lambda device=None: stream,
        "Stream": type("Stream", (), {"__new__": lambda *arguments, **options: stream}),
        "stream": lambda stream: contextlib.nullcontext(),
        "synchronize": lambda device=None: None,
        "is_current_stream_capturing": lambda: False,
        "manual_seed": torch.default_generator.manual_seed,
        "get_rng_state": torch.get_rng_state,
    }
    for name, answer in answers.items():
        patch.setattr(torch.cuda, name, answer)
    for name in ("zeros", "ones", "tensor", "empty"):
        patch.setattr(torch, name, _on_cpu(getattr(torch, name)))
    patch.setattr(torch.cuda.random, "get_rng_state", lambda device: torch.get_rng_state())
    patch.setattr(random, "_set_cuda_rng_state", lambda state, **options: torch.set_rng_state(state))
    patch.setattr(token_dispatcher, "maybe_move_tensor_to_cpu", _counts_on_host)
    patch.setattr(torch.Tensor, "cuda", lambda self, *arguments, **options: self)
    patch.setattr(torch.Tensor, "type", lambda x, *to: type_name(x, *to) if to else type_name(x).replace(".", ".cuda."))
