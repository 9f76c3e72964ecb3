"""Our own contenders, and BF16 as torchtitan writes it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

import grouped_fp8 as g8

from ..harness import Contender, recipes
from .layers import Batch, Outcome

OURS = recipes("rowwise", "blockwise", "folded", "tensorwise", "mxfp8", "fast", "kept", "blockwise_kept")
OURS |= dict.fromkeys(("cached", "compiled"), OURS["rowwise"])  # with a filled WeightCache; under torch.compile
PEERS = ("sonic", "bf16")
# Of the result and of each gradient, against the reference's. FP8 itself costs 0.06 to 0.08.
_BF16_ERROR, _FP8_ERROR = 0.02, 0.1


def _compile(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    from torch._dynamo import config as dynamo  # slow to import
    from torch._inductor import config as inductor

    # Kernels are compiled while other processes use the GPU, so the tile choices of that time must not be kept.
    inductor.autotune_local_cache = False
    dynamo.recompile_limit = 64  # one graph for each layer
    return torch.compile(function, fullgraph=True, dynamic=False)


class Trainable:
    """A layer on one batch. It holds the up weights in the form that it prefers."""

    def __init__(self, batch: Batch, ups: list[Tensor]) -> None:
        self.batch, self.ups = batch, [up.detach().requires_grad_() for up in ups]

    def forward(self) -> Tensor:
        raise NotImplementedError

    def joined(self, ups: list[Tensor]) -> Tensor:
        """From this contender's form of the up weights to the batch's."""
        return torch.cat(ups, 1)

    def backward(self, result: Tensor) -> tuple[Tensor, ...]:
        batch = self.batch
        return torch.autograd.grad(result, [batch.x, batch.down, batch.scores, *self.ups], batch.dy)

    def step(self) -> None:
        self.backward(self.forward())

    def outcome(self) -> Outcome:
        result = self.forward()
        x, down, scores, *ups = self.backward(result)
        return Outcome(result.detach(), x, self.joined(ups), down, scores)


class Ours(Trainable):
    def __init__(self, batch: Batch, name: str) -> None:
        super().__init__(batch, [batch.up])
        self.moe = _compile(g8.moe) if name == "compiled" else g8.moe
        self.options: dict[str, Any] = {"recipe": OURS[name]}
        if name == "cached":
            self.options["cache"] = g8.WeightCache()

    def forward(self) -> Tensor:
        batch = self.batch
        return self.moe(batch.x, self.ups[0], batch.down, batch.ids, batch.scores, **self.options)


def bf16_layer(x: Tensor, gate: Tensor, up: Tensor, down: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
    """torchtitan's steps, less its padding: sort, three grouped GEMMs, unsort, and a weighted sum in float32."""
    sorted_ids, pick_of_row = ids.flatten().sort(stable=True)
    offs = torch.searchsorted(sorted_ids, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    rows = x[pick_of_row // ids.shape[1]]
    inner = silu(torch._grouped_mm(rows, gate.mT, offs)) * torch._grouped_mm(rows, up.mT, offs)
    outputs = torch._grouped_mm(inner, down.mT, offs)
    by_pick = torch.zeros_like(outputs).index_put_((pick_of_row,), outputs).unflatten(0, ids.shape)
    return (scores.unsqueeze(2) * by_pick.float()).sum(1).to(x.dtype)


class Bf16(Trainable):
    def __init__(self, batch: Batch, compiled: bool = True) -> None:
        super().__init__(batch, [half.contiguous() for half in batch.up.chunk(2, 1)])
        self.layer = _compile(bf16_layer) if compiled else bf16_layer

    def forward(self) -> Tensor:
        batch, (gate, up) = self.batch, self.ups
        return self.layer(batch.x, gate, up, batch.down, batch.ids, batch.scores)


def _sonic(batch: Batch) -> Trainable:
    from .sonic import Sonic

    return Sonic(batch)


CONTENDERS: dict[str, Contender[Trainable]] = {
    "sonic": Contender("sonic", _sonic, _BF16_ERROR, module="sonicmoe"),
    "bf16": Contender("bf16", Bf16, _BF16_ERROR),
    **{name: Contender(name, partial(Ours, name=name), _FP8_ERROR, is_ours=True) for name in OURS},
}
