"""Every kernel compiles for the GPUs that run it by default, uses their tensor cores and fits their shared memory."""

import re
from functools import partial

import pytest
import torch
from offline import compiling_for

import grouped_fp8 as g8
from grouped_fp8._backends.triton import tiles
from grouped_fp8._formats.recipe import NAMES

SHARED_KB = {86: 99, 89: 99, 100: 227, 120: 99}  # the most that a block may have
TARGETS = [89, 100, 120]
RECIPES = {name: g8.Recipe(name) for name in NAMES if name != "tensorwise"}  # which shares rowwise's kernels
RECIPES["fast_accum"] = g8.Recipe("rowwise", fast_accum=True)


def gemms(capability, call):
    with compiling_for(capability) as compiled:
        call()
    kernels = [each for each in compiled if each.name == "grouped_gemm"]
    assert kernels
    for each in kernels:
        assert each.metadata.shared <= SHARED_KB[capability] * 1024
        assert ("tcgen05.mma" if capability == 100 else "mma.sync") in each.asm["ptx"]
        assert "cp.async" in each.asm["ptx"], "the loads are not pipelined"
    return kernels


def forward(recipe, rows, k=256, n=128, dtype=torch.bfloat16):
    w = g8.quantize_weight(torch.randn(1, n, k), recipe)
    return partial(g8.grouped_linear, torch.randn(rows, k), w, [rows], recipe=recipe, out_dtype=dtype)


def assert_scales_in_tensor_cores(kernel, capability, name):
    """For the MX formats on Blackwell. sm_120 has only its block-scaled FP8 instruction at the full rate."""
    instructions = re.findall(r"(?:tcgen05\.mma|mma\.sync)\S*", kernel.asm["ptx"])
    is_scaled = capability == 120 or (capability == 100 and name in ("mxfp8", "mxfp4"))
    assert {"kind::mxf8f6f4.block_scale" in each for each in instructions} == {is_scaled}


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("capability", TARGETS)
def test_forward(capability, name):
    for rows in tiles.MEAN_ROWS:
        (kernel,) = gemms(capability, forward(RECIPES[name], rows))
        assert_scales_in_tensor_cores(kernel, capability, name)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("capability", TARGETS)
def test_odd_sizes_and_float32_output(capability, name):
    for rows in tiles.MEAN_ROWS[1:]:
        (kernel,) = gemms(capability, forward(RECIPES[name], rows, 96 if name == "mxfp4" else 100, 7, torch.float32))
        assert_scales_in_tensor_cores(kernel, capability, name)


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise", "mxfp8", g8.Recipe("rowwise", wgrad_bf16=True)])
@pytest.mark.parametrize("capability", TARGETS)
@pytest.mark.parametrize("k", [128, 100])
def test_weight_gradient(k, capability, recipe):
    x, w = torch.randn(4096, k).bfloat16(), torch.randn(1, 128, k).bfloat16().requires_grad_()
    _, wgrad = gemms(capability, lambda: g8.grouped_linear(x, w, [4096], recipe=recipe).sum().backward())
    if isinstance(recipe, str):
        assert_scales_in_tensor_cores(wgrad, capability, recipe)


@pytest.mark.parametrize("k", [256, 100])
@pytest.mark.parametrize("name", ["rowwise", "fast_accum"])
def test_a_gpu_without_fp8(name, k):
    (kernel,) = gemms(86, forward(RECIPES[name], 4096, k))
    assert "e4m3" not in kernel.asm["ptx"]


@pytest.mark.parametrize(("name", "starts_from_zero"), [("rowwise", True), ("fast_accum", False)])
def test_triton_keeps_adas_partial_sums_apart(name, starts_from_zero):
    (kernel,) = gemms(89, forward(RECIPES[name], 1))
    (accumulator,) = re.findall(r"tt\.dot %\S+, %\S+, (%\w+)", kernel.asm["ttir"])
    assert (f"{accumulator} = arith.constant" in kernel.asm["ttir"]) == starts_from_zero


def test_blockwise_scales_and_adds_in_one_instruction(monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")  # the default from Triton 3.10 on
    (kernel,) = gemms(89, forward(RECIPES["blockwise"], 1, dtype=torch.float16))
    assert kernel.metadata.enable_fp_fusion and "fma.rn.f32" in kernel.asm["ptx"]


def test_a_ragged_k_leaves_the_stores_whole():
    (kernel,) = gemms(89, forward(RECIPES["rowwise"], 64, k=360))
    assert set(re.findall(r"st\.global\S*", kernel.asm["ptx"])) == {"st.global.v4.b32"}


def test_a_new_shape_or_bias_compiles_nothing():
    w = g8.quantize_weight(torch.randn(3, 8, 16), "rowwise")
    calls = (
        forward("rowwise", 1),
        partial(g8.grouped_linear, torch.randn(3, 16).bfloat16(), w, [1, 1, 2], bias=torch.randn(3, 8)),
    )
    assert gemms(89, calls[0])[0] is gemms(89, calls[1])[0]
