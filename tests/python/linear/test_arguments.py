"""Wrong arguments get an error that names the cause."""

import math

import pytest
import torch
from cases import K, N, offsets, random_operands
from reference import FP8

import grouped_fp8 as g8

X, W, OFFS = torch.ones(64, K), torch.ones(3, N, K), torch.tensor([16, 32, 64])
SCALE = torch.ones(64, 8, dtype=torch.uint8)


def linear(x=X, weight=W, offs=OFFS, **options):
    return g8.grouped_linear(x, weight, offs, **options)


WRONG = {
    r"one end offset per group \(3\), got 4; if it starts with 0, pass offs\[1:\]": lambda: linear(
        offs=[0, 16, 32, 64]
    ),
    r"one size per group \(3\), got 2": lambda: linear(offs=None, sizes=[1, 2]),
    "offs or sizes, not both": lambda: linear(sizes=OFFS),
    "needs offs or sizes, got neither": lambda: linear(offs=None),
    "offs must be int32 or int64, got torch.float32": lambda: linear(offs=OFFS.float()),
    "offs must be 1-D": lambda: linear(offs=OFFS[None]),
    "offs must be an integer tensor or a list of integers": lambda: linear(offs=[1.5, 2, 3]),
    r"offs needs x as \[M, K\]": lambda: linear(x=torch.ones(3, 4, K)),
    r"offs needs weight as \[G, N, K\]": lambda: linear(weight=W[0]),
    r"\[G, C, K\] with G = 3": lambda: linear(x=torch.ones(2, 4, K), offs=None),
    "x and weight must end in the same K": lambda: linear(weight=W.mT),
    "weight must have from 1 to 4096 groups, got 4097": lambda: linear(weight=W[:1].expand(4097, N, K)),
    "w must have from 1 to 4096 groups": lambda: g8.quantize_weight(W[:1].expand(4097, N, K), "rowwise"),
    "offs must have from 1 to 4096 groups": lambda: g8.pad_groups(X, [0] * 4097),
    "scale must have from 1 to 4096 groups": lambda: g8.to_blocked(SCALE.expand(4097, 64, 8)),
    "G must be from 1 to 4096, got 4097": lambda: g8.plan(1, 1, 1, 4097, gpu="H100"),
    "x must be a Tensor or a QuantizedTensor, got list": lambda: linear(x=[1.0]),
    "x must be bfloat16, float16 or float32, got torch.float64": lambda: linear(x=X.double()),
    "wrap FP8 data and its scales in a QuantizedTensor": lambda: linear(weight=W.to(FP8)),
    r"bias must have shape \[3, 128\]": lambda: linear(bias=torch.ones(N)),
    r"out must have shape \[64, 128\]": lambda: linear(out=torch.ones(63, N)),
    "out_dtype must be bfloat16": lambda: linear(out_dtype=torch.int8),
    "out_dtype must be out's dtype": lambda: linear(out=torch.ones(64, N), out_dtype=torch.float16),
    "out= does not support autograd": lambda: linear(x=X.clone().requires_grad_(), out=torch.ones(64, N)),
    "recipe must be one of": lambda: linear(recipe="fp8"),
    "x is mxfp8, but the recipe is rowwise": lambda: linear(g8.quantize(X, "mxfp8"), g8.quantize_weight(W, "rowwise")),
    "weight is rowwise, but the recipe is mxfp8": lambda: linear(
        weight=g8.quantize_weight(W, "rowwise"), recipe="mxfp8"
    ),
    "weight has an activation's scale": lambda: linear(weight=g8.quantize(W, "blockwise")),
    "x has a weight's scale": lambda: linear(x=g8.quantize_weight(X, "blockwise")),
    "rounding applies to mxfp8 and mxfp4 only": lambda: g8.Recipe("rowwise", rounding="floor"),
    "rounding must be": lambda: g8.Recipe("mxfp8", rounding="nearest"),
    "fold applies to mxfp8 only": lambda: g8.Recipe("blockwise", fold=True),
    "fast_accum needs one scale a row, got recipe 'blockwise'": lambda: g8.Recipe("blockwise", fast_accum=True),
    "add fold=True": lambda: g8.Recipe("mxfp8", fast_accum=True),
    "fast_accum must be True or False": lambda: g8.Recipe("rowwise", fast_accum="no"),
    "alignment must be a positive multiple of 32, got 48": lambda: g8.Recipe("rowwise", alignment=48),
    "activation must be one of": lambda: g8.quantize(X, "rowwise", activation="tanh"),
    "must be even, got 3": lambda: g8.quantize(X[:, :3], "rowwise", activation="swiglu"),
    "amax_limit applies to recipes with float32 scales": lambda: g8.quantize(X, "mxfp8", amax_limit=1.0),
    "amax_limit must be positive, got nan": lambda: g8.quantize(X, "rowwise", amax_limit=math.nan),
    "amax_limit must have one element": lambda: g8.quantize(X, "rowwise", amax_limit=X),
    "x may have at most": lambda: g8.quantize(X[:1].expand(2**31, K), "rowwise"),
    r"w must be \[G, N, K\] or \[N, K\]": lambda: g8.quantize_weight(W[None], "rowwise"),
    "data must be torch.float8_e4m3fn, got torch.float8_e5m2": lambda: g8.QuantizedTensor(
        X.to(torch.float8_e5m2), X[:, 0], "rowwise"
    ),
    r"must have shape \[64\], got \[63\]": lambda: g8.QuantizedTensor(X.to(FP8), X[1:, 0], "rowwise"),
    "mxfp8 scale must be float8_e8m0fnu or uint8": lambda: g8.QuantizedTensor(X.to(FP8), X[:, :8], "mxfp8"),
    "needs an mxfp8 tensor": lambda: g8.quantize(X, "rowwise").fold(),
    "takes a device": lambda: g8.quantize(X, "rowwise").to(torch.float16),
    "alignment must be at least 1": lambda: g8.pad_groups(X, OFFS, 0),
    "scale must be float8_e8m0fnu or uint8": lambda: g8.to_blocked(X),
    "groups_along must be": lambda: g8.to_blocked(SCALE, groups_along="k"),
    "blocked must have 1024 bytes": lambda: g8.from_blocked(SCALE, (64, 8)),
    "gpu must be": lambda: g8.plan(1, 1, 1, 1, gpu="V100"),
    "config must be one of sm90_": lambda: g8.override("fastest").__enter__(),
    "sm_limit must be a positive integer": lambda: g8.override(sm_limit=0).__enter__(),
}


@pytest.mark.parametrize("message", WRONG)
def test_wrapper(message):
    with pytest.raises((ValueError, TypeError), match=message):
        WRONG[message]()


OPERATOR_CHANGES = {
    "a must be float8_e4m3fn, got float8_e5m2": lambda call: {"a": call["a"].view(torch.float8_e5m2)},
    "same K": lambda call: {"b": call["b"][..., :128]},
    r"a_scale must have shape \[12\], got \[11\]": lambda call: {"a_scale": call["a_scale"][1:]},
    r"b_scale must have shape \[2, 128\]": lambda call: {"b_scale": call["b_scale"].T},
    "b_scale must be float32, got float16": lambda call: {"b_scale": call["b_scale"].half()},
    r"a_scale must have shape \[\]": lambda call: {"recipe": "tensorwise"},
    "a_scale must be float8_e8m0fnu": lambda call: {"recipe": "mxfp8"},
    "recipe must be": lambda call: {"recipe": "int8"},
    r"one end offset per group \(2\), got 1": lambda call: {"offs": call["offs"][:1]},
    "offs must be int32 or int64, got int16": lambda call: {"offs": call["offs"].short()},
    "needs offs or sizes": lambda call: {"offs": None},
    r"bias must have shape \[2, 128\]": lambda call: {"bias": call["a_scale"]},
    "out_dtype must be bfloat16, float16 or float32, got float64": lambda call: {"out_dtype": torch.float64},
    "G must be from 1 to 4096": lambda call: {"b": call["b"][:1].expand(4097, N, K)},
}


@pytest.mark.parametrize("message", OPERATOR_CHANGES)
def test_operator(device, message):
    x, w = random_operands([3, 9], "rowwise", device)
    call = dict(a=x.data, b=w.data, a_scale=x.scale, b_scale=w.scale, offs=offsets([3, 9], device), recipe="rowwise")
    with pytest.raises(RuntimeError if device == "cuda" else ValueError, match=message):
        torch.ops.grouped_fp8.grouped_gemm(**call | OPERATOR_CHANGES[message](call))
