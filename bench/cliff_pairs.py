"""Calls that are easy to make slow, each paired with a neighbour that does about the same work."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import grouped_fp8 as g8

from .harness import GEMM_ERROR, LAYER_ERROR
from .reference import grouped_product, layer_result, random_values, random_weights

NO_CLUSTER = "sm90_128x256"  # one block fills an SM, and needs no partner
HELD_SMS = 16
_TOP_K = 8


@dataclass
class Side:
    run: Callable[[int], Any]  # takes the call's number, which may choose weights that are not in L2
    expected: Sequence[Tensor]  # of call 0
    checked: Callable[[Any], Sequence[Tensor]] = lambda result: [result]  # the parts of a result to compare
    setting: Callable[[], AbstractContextManager[None]] = nullcontext


@dataclass
class Pair:
    ours: Side
    neighbour: Side
    allowance: Callable[[int], object] | None = None  # work that ours must do and the neighbour need not
    calls: int = 2
    max_error: float = GEMM_ERROR
    is_training: bool = False
    holds_sms: bool = False


def _operands(G: int, M: int, N: int, K: int) -> tuple[Tensor, Tensor, Tensor]:
    offs = torch.randint(G, (M,)).bincount(minlength=G).cumsum(0).int()
    return random_values(M, K), random_values(G, N, K, std=K**-0.5), offs


def _quantized(x: Tensor, w: Tensor, recipe: "g8.RecipeName") -> tuple[g8.QuantizedTensor, g8.QuantizedTensor]:
    return g8.quantize(x, recipe), g8.quantize_weight(w, recipe)


def _linear(expected: Tensor, *operands: Any, **options: Any) -> Side:
    return Side(lambda _: g8.grouped_linear(*operands, **options), [expected])


def masked(recipe: "g8.RecipeName", has_out: bool, G: int, capacity: int, used: int, N: int, K: int) -> Pair:
    """Slabs that are nearly empty. MXFP8's x is quantized beforehand."""
    slabs, w = random_values(G, capacity, K), random_values(G, N, K, std=K**-0.5)
    rows, sizes = slabs[:, :used].reshape(-1, K), torch.full((G,), used, dtype=torch.int32)
    offs, out = sizes.cumsum(0).int(), slabs.new_empty(G, capacity, N)
    expected, weight = grouped_product(rows, w, offs), g8.quantize_weight(w, recipe)
    x, stacked_x = (g8.quantize(each, recipe) if recipe == "mxfp8" else each for each in (slabs, rows))
    ours = _linear(expected, x, weight, sizes=sizes, out=out if has_out else None)
    ours.checked = lambda result: [result[:, :used].flatten(0, 1)]
    return Pair(ours, _linear(expected, stacked_x, weight, offs), None if has_out else lambda _: out.zero_())


def remote_picks(T: int, G: int, local: int, H: int, inner: int) -> Pair:
    """The neighbour has one token for each local pick, and no other picks."""
    up, down = random_weights(local, H, inner)
    weights = [g8.quantize_weight(w, "rowwise") for w in (up, down)]
    x, (scores, ids) = random_values(T, H), torch.randn(T, G).topk(_TOP_K)
    scores, is_local = scores.softmax(1), ids < local

    def side(x: Tensor, ids: Tensor, scores: Tensor) -> Side:
        return Side(lambda _: g8.moe(x, weights[0], weights[1], ids, scores), [layer_result(x, up, down, ids, scores)])

    alone = side(x[is_local.nonzero()[:, 0]], ids[is_local][:, None], scores[is_local][:, None])
    return Pair(side(x, ids, scores), alone, max_error=LAYER_ERROR)


def ragged_inner(T: int, G: int, H: int, inner: int) -> Pair:
    """The neighbour's intermediate size is whole blocks of 128."""
    x, (scores, ids) = random_values(T, H), torch.randn(T, G).softmax(1).topk(4)

    def side(inner: int) -> Side:
        up, down = random_weights(G, H, inner)
        weights = [g8.quantize_weight(w, "rowwise") for w in (up, down)]
        return Side(lambda _: g8.moe(x, weights[0], weights[1], ids, scores), [layer_result(x, up, down, ids, scores)])

    return Pair(side(inner), side(inner + -inner % 128), max_error=LAYER_ERROR)


def shared_gpu(G: int, M: int, N: int, K: int) -> Pair:
    x, w, offs = _operands(G, M, N, K)
    expected, operands = grouped_product(x, w, offs), _quantized(x, w, "rowwise")
    sms = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2 * HELD_SMS
    ours, neighbour = _linear(expected, *operands, offs), _linear(expected, *operands, offs)
    ours.setting = partial(g8.override, sm_limit=sms - HELD_SMS)
    neighbour.setting = partial(g8.override, NO_CLUSTER, sm_limit=sms - HELD_SMS)
    return Pair(ours, neighbour, holds_sms=True)


def hot_expert(recipe: "g8.RecipeName", G: int, M: int, N: int, K: int) -> Pair:
    """Each call has another expert."""
    x, w, _ = _operands(G, M, N, K)
    offs = [(torch.arange(G) >= hot).int() * M for hot in range(min(G, 16))]
    expected, operands = [grouped_product(x, w, offs[0])], _quantized(x, w, recipe)
    ours = Side(lambda call: g8.grouped_linear(*operands, offs[call]), expected)
    return Pair(ours, Side(lambda call: torch._grouped_mm(x, w.mT, offs[call]), expected), calls=len(offs))


def blockwise_store(out_dtype: torch.dtype, G: int, M: int, N: int, K: int) -> Pair:
    x, w, offs = _operands(G, M, N, K)
    side = partial(_linear, grouped_product(x, w, offs), offs=offs, out_dtype=out_dtype)
    return Pair(side(*_quantized(x, w, "blockwise")), side(*_quantized(x, w, "rowwise")))


def contiguous_scales(G: int, M: int, N: int, K: int) -> Pair:
    x, w, offs = _operands(G, M, N, K)
    expected, (rows, weight) = grouped_product(x, w, offs), _quantized(x, w, "mxfp8")
    loaded = g8.QuantizedTensor(weight.data, weight.scale.view(torch.uint8).contiguous(), "mxfp8")
    return Pair(_linear(expected, rows, loaded, offs), _linear(expected, rows, weight, offs))


def dense_mxfp8(M: int, N: int, K: int) -> Pair:
    x, weights = random_values(M, K), [random_values(N, K, std=K**-0.5) for _ in range(12)]
    rows, quantized = g8.quantize(x, "mxfp8"), [g8.quantize_weight(w, "mxfp8") for w in weights]
    expected = [x.float() @ weights[0].float().T]
    ours = Side(lambda call: g8.grouped_linear(rows, quantized[call]), expected)
    return Pair(ours, Side(lambda call: x @ weights[call].T, expected), calls=len(weights))


def _step(x: Tensor, w: Tensor, dy: Tensor, offs: Tensor | None, recipe: g8.Recipe, bias: Tensor | None = None) -> Side:
    leaves = [each.detach().requires_grad_() for each in (x, w, bias) if each is not None]

    def run(_: int) -> list[Tensor]:
        y = g8.grouped_linear(leaves[0], leaves[1], offs, bias=None if bias is None else leaves[2], recipe=recipe)
        return [y.detach(), *torch.autograd.grad(y, leaves, dy)]

    y = torch.nn.functional.linear(*leaves) if offs is None else grouped_product(leaves[0], leaves[1], offs)
    return Side(run, [y.detach(), *torch.autograd.grad(y, leaves, dy)], checked=list)


def dense_bias(M: int, N: int, K: int) -> Pair:
    x, w, dy = random_values(M, K), random_values(N, K, std=K**-0.5), random_values(M, N)
    step = partial(_step, x, w, dy, None, g8.Recipe("rowwise"))
    return Pair(step(random_values(N)), step(), lambda _: dy.sum(0, dtype=torch.float32), is_training=True)


def unaligned_wgrad(G: int, M: int, N: int, K: int) -> Pair:
    def padded(values: Tensor) -> Tensor:
        return torch.nn.functional.pad(values, (0, -values.shape[-1] % 16))

    (x, w, offs), dy = _operands(G, M, N, K), random_values(M, N)
    recipe, aligned_w = g8.Recipe("rowwise", wgrad_bf16=True), padded(padded(w.mT).mT).contiguous()
    ours, neighbour = _step(x, w, dy, offs, recipe), _step(padded(x), aligned_w, padded(dy), offs, recipe)
    return Pair(ours, neighbour, lambda _: (padded(x), padded(dy)), is_training=True)


@dataclass(frozen=True)
class Cliff:
    make: Callable[..., Pair]
    neighbour: str
    dimensions: str
    sizes: Sequence[tuple[int, ...]]


_GEMM, _SLABS = "G, M, N, K", "G, capacity, used, N, K"
_MASKED = [(32, 4096, 8, 4096, 7168), (16, 1024, 32, 2048, 2048)]
_HOT = [(64, 256, 4096, 1408), (32, 2048, 2048, 2048)]
CLIFFS = {
    "masked": Cliff(partial(masked, "rowwise", False), "stacked, plus zeroing", _SLABS, _MASKED),
    "masked-out": Cliff(partial(masked, "rowwise", True), "stacked", _SLABS, _MASKED),
    "masked-mxfp8": Cliff(partial(masked, "mxfp8", True), "stacked", _SLABS, _MASKED),
    "remote-picks": Cliff(
        remote_picks,
        "local picks alone",
        "T, G, local, H, I",
        [(4096, 256, 32, 7168, 2048), (2048, 128, 16, 4096, 1536)],
    ),
    "ragged-inner": Cliff(ragged_inner, "I = 384", "T, G, H, I", [(4096, 32, 2880, 360), (64, 32, 2880, 360)]),
    "sm-limit": Cliff(shared_gpu, "no cluster", _GEMM, [(8, 16384, 4096, 4096), (16, 32768, 2048, 2048)]),
    "hot": Cliff(partial(hot_expert, "rowwise"), "BF16", _GEMM, [(128, 512, 2048, 5120), *_HOT]),
    "hot-mxfp8": Cliff(partial(hot_expert, "mxfp8"), "BF16", _GEMM, [(128, 1024, 2048, 5120), *_HOT]),
    "blockwise-float32": Cliff(
        partial(blockwise_store, torch.float32), "rowwise", _GEMM, [(8, 16384, 7168, 256), (32, 8192, 2048, 768)]
    ),
    "blockwise-odd-n": Cliff(
        partial(blockwise_store, torch.bfloat16), "rowwise", _GEMM, [(8, 16384, 2047, 256), (32, 8192, 4100, 768)]
    ),
    "contiguous-scales": Cliff(
        contiguous_scales,
        "our own strides",
        _GEMM,
        [(32, 1024, 5760, 2880), (32, 64, 2880, 2880), (8, 8192, 4096, 1440)],
    ),
    "dense-bias": Cliff(dense_bias, "no bias, plus a sum", "M, N, K", [(65536, 1024, 1024), (16384, 4096, 2048)]),
    "dense-mxfp8": Cliff(dense_mxfp8, "BF16", "M, N, K", [(128, 4096, 4096), (64, 7168, 2048), (256, 2880, 2880)]),
    "unaligned-wgrad": Cliff(
        unaligned_wgrad, "aligned, plus padding", _GEMM, [(8, 32768, 2047, 4095), (32, 16384, 1028, 2052)]
    ),
}
