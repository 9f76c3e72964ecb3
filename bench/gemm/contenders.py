"""Everything that races. Each contender turns a Call into a function to time, or None if it does not apply."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import grouped_fp8 as g8
from grouped_fp8._tools.workload import Call

from ..harness import GEMM_ERROR, Contender, recipes

_DEEPGEMM_ROWS = 128


@dataclass
class Runner:
    run: Callable[[], Tensor]
    stacked: Callable[[Tensor], Tensor] = lambda result: result  # the result as [M, N], for checking


def _ours(recipe: g8.Recipe, call: Call) -> Runner:
    # Folding is done ahead of time, as every contender's quantization is.
    x, w = call.operands.quantized(recipe)
    return Runner(lambda: g8.grouped_linear(x, w, call.offs, recipe=recipe))


def _torch_bf16(call: Call) -> Runner:
    x, w = call.operands.x, call.operands.w
    if call.shape.G == 1:
        return Runner(lambda: x @ w[0].T)
    return Runner(lambda: torch._grouped_mm(x, w.mT, call.offs))


def _torch_fp8(fast: bool, call: Call) -> Runner:
    x, w = call.operands.quantized(g8.Recipe("rowwise"))
    if call.shape.G == 1:
        dense = (x.data, w.data[0].T, x.scale[:, None], w.scale)
        return Runner(lambda: torch._scaled_mm(*dense, out_dtype=torch.bfloat16, use_fast_accum=fast))
    grouped = (x.data, w.data.mT, x.scale, w.scale, call.offs)
    return Runner(lambda: torch._scaled_grouped_mm(*grouped, out_dtype=torch.bfloat16, use_fast_accum=fast))


def _mslk(call: Call) -> Runner:
    import mslk  # noqa: F401  (registers the operator)

    x, w = call.operands.quantized(g8.Recipe("rowwise"))
    operator = torch.ops.mslk.f8f8bf16_rowwise_grouped_stacked
    return Runner(lambda: operator(x.data, w.data, x.scale, w.scale, call.sizes))


def _deepgemm_runner(call: Call, starts: list[int], shape: tuple[int, ...], gemm: Callable[..., None]) -> Runner:
    """Places each group at its row of `starts` in a padded tensor, outside the timing."""
    x, w = call.operands.quantized(g8.Recipe("blockwise"))
    rows = torch.cat([torch.arange(start, start + size) for start, size in zip(starts, call.host_sizes, strict=True)])
    rows = rows.cuda()

    def padded(values: Tensor) -> Tensor:
        result = values.new_zeros(*shape, values.shape[-1])
        result.flatten(0, -2)[rows] = values
        return result

    data = padded(x.data.view(torch.uint8)).view(x.data.dtype)
    scale = padded(x.scale).mT.contiguous().mT  # the order that it reads with no transposing kernel
    weight = (w.data, w.scale) if call.shape.G > 1 else (w.data[0], w.scale[0])
    out = torch.empty(*shape, call.shape.N, dtype=torch.bfloat16, device="cuda")

    def run() -> Tensor:
        gemm((data, scale), weight, out)
        return out

    return Runner(run, lambda result: result.flatten(0, -2)[rows])


def _deepgemm_contiguous(call: Call) -> Runner | None:
    import deep_gemm

    shape = call.shape
    if shape.G == 1:
        return _deepgemm_runner(call, [0], (-(-shape.M // 4) * 4,), deep_gemm.fp8_gemm_nt)
    if shape.M < _DEEPGEMM_ROWS * shape.G:
        return None
    starts: list[int] = []
    groups: list[int] = []
    for group, size in enumerate(call.host_sizes):
        starts.append(len(groups))
        groups += [group] * size + [-1] * (-size % _DEEPGEMM_ROWS)
    layout = torch.tensor(groups, dtype=torch.int32, device="cuda")
    gemm = partial(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, grouped_layout=layout)
    return _deepgemm_runner(call, starts, (len(groups),), gemm)


def _deepgemm_masked(call: Call) -> Runner | None:
    import deep_gemm

    shape = call.shape
    if shape.G == 1 or shape.M > _DEEPGEMM_ROWS * shape.G:
        return None
    capacity = -(-max(call.host_sizes) // _DEEPGEMM_ROWS) * _DEEPGEMM_ROWS
    gemm = partial(deep_gemm.fp8_m_grouped_gemm_nt_masked, masked_m=call.sizes.int(), expected_m=-(-shape.M // shape.G))
    return _deepgemm_runner(call, [group * capacity for group in range(shape.G)], (shape.G, capacity), gemm)


def _torchao_mx(call: Call) -> Runner:
    from torchao.prototype.moe_training.mxfp8_grouped_mm import _emulated_mxfp8_scaled_grouped_mm_2d_3d

    x, w = call.operands.quantized(g8.Recipe("mxfp8"))
    return Runner(lambda: _emulated_mxfp8_scaled_grouped_mm_2d_3d(x.data, x.scale, w.data, w.scale, call.offs))


def _dequantize_then_bf16(call: Call) -> Runner:
    from .triton_kernels import dequantize_mx

    x, w = call.operands.quantized(g8.Recipe("mxfp8"))
    return Runner(lambda: torch._grouped_mm(dequantize_mx(x), dequantize_mx(w).mT, call.offs))


_OURS = {"precise": g8.Recipe("rowwise"), **recipes("fast", "blockwise", "mxfp8", "folded", "folded_fast")}

_ALL: tuple[Contender[Runner | None], ...] = (
    *(Contender(f"ours_{name}", partial(_ours, each), GEMM_ERROR, is_ours=True) for name, each in _OURS.items()),
    Contender("torch_bf16", _torch_bf16, GEMM_ERROR),
    Contender("torch_precise", partial(_torch_fp8, False), GEMM_ERROR),
    Contender("torch_fast", partial(_torch_fp8, True), GEMM_ERROR),
    Contender("mslk", _mslk, GEMM_ERROR, module="mslk"),
    Contender("deepgemm", _deepgemm_contiguous, GEMM_ERROR, module="deep_gemm"),
    Contender("deepgemm_masked", _deepgemm_masked, GEMM_ERROR, module="deep_gemm"),
    Contender("torchao_mxfp8", _torchao_mx, GEMM_ERROR, module="torchao"),
    Contender("dequantize_bf16", _dequantize_then_bf16, GEMM_ERROR, module="triton"),
)
CONTENDERS = {contender.name: contender for contender in _ALL}
READ_ALL_WEIGHTS = ("torchao_mxfp8", "dequantize_bf16")  # so a few calls leave L2 cold, and more would only take time
