"""SonicMoE's layer, and compiling its kernels ahead of the race. Written for sonic-moe 0.1.2 and quack-kernels 0.3."""

import itertools
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from .contenders import Trainable
from .layers import Batch, Layer

os.environ.setdefault("QUACK_CACHE_AUTOTUNING", "1")  # a second race on this machine need not tune again
os.environ.setdefault("QUACK_COMPILE_WORKERS", "1")  # we bring our own processes

from quack.autotuner import Autotuner
from sonicmoe import functional
from sonicmoe.functional.reduction_over_k_gather import token_gather_sum_kernel
from triton.testing import do_bench

# Its GEMMs are tuned over all their tiles. The kernel that sums a token's picks is bound by memory, and tuning all of
# its tiles takes a minute a layer, so it gets these: columns, picks and warps.
_SUM_TILES = {(512, 8, 4), (1024, 1, 4), (1024, 2, 4), (1024, 8, 8), (2048, 1, 4), (2048, 4, 8)}
token_gather_sum_kernel.configs = [
    tile
    for tile in token_gather_sum_kernel.configs
    if (tile.kwargs["BLOCK_H"], tile.kwargs["BLOCK_K"], tile.num_warps) in _SUM_TILES
]
token_gather_sum_kernel.do_bench = partial(do_bench, warmup=5, rep=25)  # as for its GEMMs


class Sonic(Trainable):
    """The steps of `moe_TC_softmax_topk_layer` that follow its router, with gate and up rows interleaved."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch, [torch.stack(batch.up.chunk(2, 1), 2).flatten(1, 2)])

    def joined(self, ups: list[Tensor]) -> Tensor:
        return torch.cat([ups[0][:, 0::2], ups[0][:, 1::2]], 1)

    def forward(self) -> Tensor:
        batch, layer = self.batch, self.batch.layer
        ids, rows = batch.ids.int(), batch.ids.numel()
        sizes, starts = ids.new_empty(layer.experts), ids.new_empty(layer.experts + 1)
        indices = [ids.new_empty(rows) for _ in range(3)]
        functional.TC_topk_router_metadata_triton(ids, layer.experts, sizes, starts, *indices)
        routing = layer.top_k, *indices, None, False, functional.ActivationType.SWIGLU
        up, down = self.ups[0].permute(1, 2, 0), batch.down.permute(1, 2, 0)
        inner, preactivation = functional._UpProjection.apply(batch.x, up, None, starts, rows, *routing, False, False)
        return functional._DownProjection.apply(
            inner, preactivation, down, None, batch.scores, starts, layer.tokens, *routing
        )


def _step_with_tiles(layer: Layer, is_wanted: Callable[[], bool]) -> None:
    """One step, in which each GEMM runs once with each wanted tile and is not tuned. Its results mean nothing."""

    def run_tiles(tuner: Any, *arguments: Any, **options: Any) -> Tensor | None:
        tuner.nargs = dict(zip(tuner.arg_names, arguments, strict=False))
        for tile in tuner.prune_configs(options):
            if is_wanted():
                tuner.fn(*arguments, **options, **tile.all_kwargs())
        # The gate's gradient returns a sum for each row, and the others nothing.
        return torch.zeros(layer.tokens * layer.top_k, device="cuda") if "PreAct" in tuner.arg_names else None

    with mock.patch.object(Autotuner, "__call__", run_tiles):
        Sonic(Batch(layer)).step()
    torch.cuda.synchronize()


def compile_gemms(share: int, shares: int) -> None:
    """One process's share of the GEMM kernels that the tuner will try. They are the same for every layer."""
    turns = itertools.cycle(range(shares))
    _step_with_tiles(Layer("small", 8, 2, 512, 256, tokens=1024), lambda: next(turns) == share)


def compile_other_kernels(layer: Layer) -> None:
    """Those that sort and sum, which do not depend on the experts' width."""
    _step_with_tiles(replace(layer, tokens=1024, intermediate=64), lambda: False)
