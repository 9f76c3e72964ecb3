"""Quantizes trainable experts once for a generated sequence, and not for each of its tokens.

The FP8 copies last as long as the sequence's key-value cache, and each new prompt makes them again.
"""

from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from transformers import Cache, StaticCache

from .. import WeightCache

_caches: WeakKeyDictionary[Cache, WeightCache] = WeakKeyDictionary()
_running: ContextVar[WeightCache | None] = ContextVar("running", default=None)


def before_step(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return
    past = next((each for each in kwargs.values() if isinstance(each, Cache)), None)  # its name varies by release
    if past is None or isinstance(past, StaticCache):  # a model keeps that from one call of generate to the next
        return
    tokens = args[0] if args else kwargs.get("input_ids")
    if past not in _caches or tokens is None or tokens.shape[1] > 1:
        _caches[past] = WeightCache()
    _running.set(_caches[past])


def after_step(*_: Any) -> None:
    if not torch.compiler.is_compiling():
        _running.set(None)


def decoding_cache(experts: nn.Module) -> WeightCache | None:
    """None under FSDP, where each rank would hold all the weights."""
    return None if torch.compiler.is_compiling() or "_is_fsdp_managed_module" in vars(experts) else _running.get()
