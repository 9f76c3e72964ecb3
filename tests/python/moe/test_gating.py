"""The gate in the up GEMM's epilogue: it has the bits of a pass of its own."""

import random

import pytest
import torch
from cases import offsets, relative_error
from draws import GATING_TILE
from layers import GATES, biases, expected, problem, tolerance
from reference import activated, quantized, raw
from torch.profiler import ProfilerActivity, profile

import grouped_fp8 as g8

APART = "sm90_128x256"
RECIPES = [g8.Recipe("rowwise"), g8.Recipe("blockwise"), g8.Recipe("rowwise", fast_accum=True)]
FLOATS = [torch.bfloat16, torch.bfloat16, torch.float16, torch.float32]
ops = torch.ops.grouped_fp8


def count_gate_passes(run):
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        run()
        torch.cuda.synchronize()
    return sum("RoundedGate" in event.name for event in trace.events())


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_the_pass_of_its_own(device, dtype):
    """ReLU is exact, so every byte and scale must be the reference's."""
    hidden, gate = torch.randn(37, 2 * 200, device=device).to(dtype), g8.Gate("relu", limit=2, up_bias=0.5)
    data, scale = ops._quantize_gated(hidden, None, None, "relu", "halves", 1, 2, 0.5)
    wanted = quantized(activated(hidden.float(), gate).bfloat16(), "blockwise")
    assert torch.equal(raw(data) & 0x7F, wanted[0] & 0x7F) and torch.equal(scale.cpu(), wanted[1])


@pytest.mark.gpu
@pytest.mark.hopper
def test_every_maximum_that_bfloat16_holds():
    """Up is 1, and a token's gates are its scale times the weights, which go from 1 down."""
    maxima = torch.arange(2**15, dtype=torch.int16, device="cuda").view(torch.bfloat16).float()
    x = torch.zeros(len(maxima), 16, device="cuda").index_fill(1, torch.tensor(0).cuda(), 1).to(torch.float8_e4m3fn)
    w = torch.zeros(1, 256, 16, device="cuda")
    w[0, :128, 0] = 1
    w_scale = torch.linspace(1, 0.01, 256, device="cuda")[None]
    operands = (x, maxima, w.to(x.dtype), w_scale, None, "rowwise", False, torch.bfloat16, offsets([len(x)], "cuda"))
    with g8.override(GATING_TILE):
        data, scale = ops._gated_gemm(*operands, None, "relu", "halves", 1, None, 1)
    wanted = quantized((maxima[:, None] * w_scale[0, :128]).bfloat16(), "blockwise")
    assert torch.equal(raw(data), wanted[0])
    torch.testing.assert_close(scale.cpu(), wanted[1], rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("activation", ["swiglu", "gpt_oss", *GATES], ids=str)
@pytest.mark.parametrize("recipe", RECIPES[:2], ids=lambda recipe: recipe.name)
def test_against_float64(recipe, activation):
    inputs = problem("cuda", 400, hidden=272, inner=192)
    options = {"activation": activation, **biases(*inputs[1:3])}
    with g8.override(GATING_TILE):
        y = g8.moe(*inputs, recipe=recipe, **options)
    wanted = expected(*inputs, recipe, **options)
    assert relative_error(y, wanted) < tolerance("cuda")
    assert abs((y * wanted).sum() / wanted.square().sum() - 1) < 0.003


def draw_call(rng):
    recipe, dtype = rng.choice(RECIPES), rng.choice(FLOATS)
    activation = rng.choice(["swiglu", "swiglu", "geglu", "gpt_oss", *GATES])
    step = rng.choice([8, 64, 64]) if recipe.name == "rowwise" or activation == "gpt_oss" else 64
    tokens, groups, picks = round(3000 ** rng.random()), rng.choice([1, 3, 8, 40]), rng.choice([1, 2, 8])
    hidden = rng.choice([rng.randint(1, 600), 128 * rng.randint(1, 24)])
    x, w_up, w_down, ids, weights = problem(
        "cuda", tokens, groups, picks, hidden, step * rng.randint(1, 9), True, dtype
    )
    options = {"recipe": recipe, "activation": activation, **(biases(w_up, w_down) if rng.random() < 0.4 else {})}
    if rng.random() < 0.1:
        x[0, 0] = rng.choice([torch.nan, torch.inf, 3e4])
    layout = rng.choice(["moe", "moe", "stacked", "masked"])
    x = x[: tokens // 4 + 1].expand(groups, -1, -1) if layout == "masked" else x
    sizes = torch.randint(1 + (x.shape[1] if layout == "masked" else tokens // groups), (groups,), device="cuda")
    x = g8.quantize(x, recipe) if rng.random() < 0.3 else x
    if layout == "moe":
        return lambda: g8.moe(x, w_up, w_down, ids, weights, **options)
    return lambda: g8.experts(x, w_up, w_down, sizes=sizes, **options)


@pytest.mark.gpu
@pytest.mark.hopper
def test_the_bits_of_a_pass_of_its_own(seeds):
    def compare():
        for seed in seeds:
            torch.manual_seed(seed)
            rng = random.Random(seed)
            run = draw_call(rng)
            with g8.override(GATING_TILE, rng.choice([None, None, 2, 6]), tokens=rng.choice([None, 128, 256])):
                y = run()
            with g8.override(APART):
                torch.testing.assert_close(y, run(), rtol=0, atol=0, equal_nan=True, msg=f"seed {seed}")

    assert count_gate_passes(compare) == len(seeds)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_prefill_gates_in_its_gemm_unasked(recipe):
    x, w_up, w_down, ids, weights = problem("cuda", 4096, 32, 8, 2048, 768, dtype=torch.bfloat16)
    assert count_gate_passes(lambda: g8.moe(x, w_up, w_down, ids, weights, recipe=recipe)) == 0
    assert count_gate_passes(lambda: g8.experts(x, w_up, w_down, sizes=[128] * 32, recipe=recipe)) == 0
    y = g8.moe(x, w_up, w_down, ids, weights, recipe=recipe)
    assert torch.equal(y, g8.moe(x, w_up.requires_grad_(), w_down, ids, weights, recipe=recipe))


@pytest.mark.gpu
@pytest.mark.hopper
def test_bad_offsets_give_nan():
    x, w_up, w_down, *_ = problem("cuda", inner=128)
    with g8.override(GATING_TILE):
        assert g8.experts(x, w_up, w_down, torch.tensor([9, 3, 30, 31, 66]).cuda()).isnan().all()
