"""Weights' MX scales in the layout that Blackwell reads, made once for each scale tensor."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .._backends.choice import backend
from .layouts import to_blocked


@dataclass
class _Copy:
    version: int
    blocked: Tensor
    written: torch.cuda.Event | None


# By storage, because modules wrap a new view of the same scales for each call.
_copies: WeakKeyDictionary[torch.UntypedStorage, dict[tuple[object, ...], _Copy]] = WeakKeyDictionary()


def as_read_fastest(scale: Tensor) -> Tensor:
    """The scale itself wherever a blocked copy is of no use, is not ready, or could go stale unnoticed."""
    if torch.compiler.is_compiling() or scale.is_inference() or backend(scale.device) != "sm100":
        return scale
    is_capturing = scale.is_cuda and torch.cuda.is_current_stream_capturing()
    views, view = _copies.setdefault(scale.untyped_storage(), {}), (scale.storage_offset(), scale.shape, scale.stride())
    copy = views.get(view)
    if copy and copy.version == scale._version:
        # Another stream may still be writing it. A capture starts with the device idle, and may not ask.
        return copy.blocked if is_capturing or copy.written is None or copy.written.query() else scale
    if is_capturing:
        return scale
    with torch.inference_mode(False):
        blocked = to_blocked(scale).view(*scale.shape[:-2], -1)
        blocked = copy.blocked.copy_(blocked) if copy else blocked  # in place, for the graphs that captured it
    written = torch.cuda.current_stream(scale.device).record_event() if scale.is_cuda else None
    views[view] = _Copy(scale._version, blocked, written)
    return blocked
