"""Check one expert GEMM of Llama4 Scout's shape against float64, and time it against BF16."""

import argparse
import time
from collections.abc import Callable

import torch
from torch import Tensor

from .. import backend, grouped_linear, plan, quantize, quantize_weight

_REPEATS = 20


def _microseconds(call: Callable[[], object], device: str) -> float:
    def finished() -> float:
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    call()
    start = finished()
    for _ in range(_REPEATS):
        call()
    return (finished() - start) / _REPEATS * 1e6


def _by_group(x: Tensor, weights: Tensor, sizes: list[int]) -> Tensor:
    return torch.cat([rows @ weight.T.to(x.dtype) for rows, weight in zip(x.split(sizes), weights, strict=True)])


def _error(result: Tensor, exact: Tensor) -> float:
    return ((result - exact).norm() / exact.norm()).item()


def run(_: argparse.Namespace) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    has_kernels = backend(device) != "portable"
    groups, m, n, k = (16, 512, 2048, 5120) if has_kernels else (16, 128, 256, 640)
    if not has_kernels:
        print("No FP8 GPU is in use, so this runs a smaller problem on the portable backend, which is not fast.")

    torch.manual_seed(0)
    x = torch.randn(m, k, dtype=torch.bfloat16, device=device)
    experts = torch.randn(groups, n, k, dtype=torch.bfloat16, device=device) / k**0.5
    counts = torch.randint(groups, (m,), device=device).bincount(minlength=groups)
    offs, sizes = counts.cumsum(0).int(), counts.tolist()
    xq, wq = quantize(x, "rowwise"), quantize_weight(experts, "rowwise")
    y = grouped_linear(xq, wq, offs, out_dtype=torch.float32)

    def bf16() -> Tensor:
        return torch._grouped_mm(x, experts.mT, offs) if has_kernels else _by_group(x, experts, sizes)

    ours, theirs = _microseconds(lambda: grouped_linear(x, wq, offs), device), _microseconds(bf16, device)
    print(f"problem: {groups} experts, {m} tokens, N = {n}, K = {k}, rowwise")
    print(f"backend: {backend(device)} on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}")
    print(f"tile:    {plan(m, n, k, groups).name}")
    print(
        f"error:   {_error(y, _by_group(xq.dequantize(torch.float64), wq.dequantize(), sizes)):.1e} against float64 on "
        f"the FP8 operands, {_error(y, _by_group(x.double(), experts, sizes)):.1e} on the originals"
    )
    print(f"speed:   {ours:.0f} us with x quantized on the fly, BF16 {theirs:.0f} us: {theirs / ours:.2f}x")
