"""Numerical promises: error bounds, extreme scales, and what happens to NaN."""

import math

import pytest
import torch
from cases import K, N, assert_exact, linear32, ones, random_operands, relative_error
from reference import FP8, product, raw, values

import grouped_fp8 as g8

TARGET_RECIPE = "mxfp8"


def mx(data, scale_bytes, device):
    return g8.QuantizedTensor(
        data.to(device).to(FP8), torch.tensor(scale_bytes, dtype=torch.uint8, device=device), "mxfp8"
    )


@pytest.mark.parametrize("sample", [torch.randn, torch.rand], ids=["signed", "positive"])
def test_long_sums_stay_accurate(target, recipe, sample):
    x, w = random_operands([3, 140], recipe, target, k=16384, sample=sample)
    assert relative_error(linear32(x, w, [3, 143]), product(x, w, [3, 140])) < 1e-3


def test_elementwise_bound_on_wide_ranging_data(target, recipe):
    def sample(*shape, device):
        return torch.randn(shape, device=device) * 2.0 ** torch.randint(-12, 12, shape, device=device)

    x, w = random_operands([9, 90], recipe, target, k=1000, sample=sample)
    error = (linear32(x, w, [9, 99]) - product(x, w, [9, 90])).abs()
    assert (error <= 2e-2 * product(values(x).abs(), values(w).abs(), [9, 90])).all()


@pytest.mark.parametrize(("x_power", "w_power"), [(50, 40), (-50, -50), (50, -50)])
def test_scales_far_from_one(target, recipe, x_power, w_power):
    x = g8.quantize(torch.randn(20, K, device=target) * 2.0 ** (x_power + 7), recipe)
    w = g8.quantize_weight(torch.randn(1, N, K, device=target) * 2.0 ** (w_power + 7), recipe)
    assert relative_error(linear32(x, w, [20]), product(x, w, [20])) < 1e-3


@pytest.mark.gpu
def test_fast_accum_reaches_the_kernel():
    x, w = random_operands([64], "rowwise", "cuda", k=5120, sample=torch.rand)
    fast = linear32(x, w, [64], recipe=g8.Recipe("rowwise", fast_accum=True))
    assert 1e-2 < relative_error(fast, product(x, w, [64])) < 0.2


def test_operands_really_are_fp8(target, recipe):
    x, w = torch.zeros(1, K, device=target), torch.zeros(1, N, K, device=target)
    x[0, :2], w[..., 1] = torch.tensor([448.0, 17.0]), 1
    assert_exact(g8.grouped_linear(x, w, [1], recipe=recipe), torch.full((1, N), 16.0, device=target))


def test_zero_and_tiny_rows(target, recipe):
    x, w, _ = ones([4, 4], target)
    x[1], x[2], w[1] = 0, 2.0**-124, 0
    y = g8.grouped_linear(x, w, [4, 8], recipe=recipe)
    assert y.isfinite().all()
    assert not y[1].any() and not y[4:].any()
    assert_exact(y[0], torch.full((N,), K, device=target))
    tiny = 448 * 2.0**-76
    assert g8.grouped_linear(x * tiny, w * tiny, [4, 8], recipe=recipe).isfinite().all()


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_nan_and_inf_poison_their_own_row(target, recipe, poison):
    x, w = torch.randn(40, K, device=target), torch.randn(2, N, K, device=target)
    clean = g8.grouped_linear(x, w, [10, 40], recipe=recipe)
    x[5, 7] = poison
    y = g8.grouped_linear(x, w, [10, 40], recipe=recipe)
    assert y[5].isnan().all()
    others = torch.arange(40, device=target) != 5
    assert y.isnan().all() if recipe == "tensorwise" else torch.equal(y[others], clean[others])


def test_nan_data_under_a_finite_scale(target, recipe):
    x, w = random_operands([4], recipe, target)
    x.data.view(torch.uint8)[1, 200], w.data.view(torch.uint8)[0, 3, 9] = 0x7F, 0xFF
    assert torch.equal(linear32(x, w, [4]).isnan(), product(x, w, [4]).isnan())


@pytest.mark.parametrize("name", ["tensorwise", "rowwise", "blockwise"])
def test_checkpoint_scale_is_not_rounded(target, name):
    shape = {"tensorwise": (1,), "rowwise": (1, N), "blockwise": (1, 1, 1)}[name]
    w = g8.QuantizedTensor(torch.ones(1, N, 128, device=target).to(FP8), torch.full(shape, 0.75, device=target), name)
    assert_exact(g8.grouped_linear(torch.ones(2, 128, device=target), w, [2]), torch.full((2, N), 96, device=target))


def test_mx_scales_are_not_folded_unasked(target):
    x = mx(torch.ones(1, 64), [[147, 107]], target)
    w = mx(torch.ones(1, N, 64), [[[107, 147]] * N], target)
    assert_exact(linear32(x, w, [1]), torch.full((1, N), 64, device=target))
    assert not linear32(x, w, [1], recipe=g8.Recipe("mxfp8", fold=True)).any()


@pytest.mark.parametrize("scale_byte", [0, 9, 127, 135, 246])
def test_every_mx_weight_code(target, scale_byte):
    """Each code in each place of a block, against tokens that pick one place and undo the scale."""
    codes = (torch.arange(256)[:, None] * torch.ones(32)).byte().diag_embed().flatten(0, 1).view(FP8)
    w, x = mx(codes, [[scale_byte]] * len(codes), target), mx(torch.eye(32), [[254 - scale_byte]] * 32, target)
    if scale_byte == 0:  # bfloat16 holds 2^-127 times a code exactly only from 2^-3 up
        w = mx(codes.float().where(codes.float().abs() >= 0.125, 0), [[0]] * len(codes), target)
    expected = torch.eye(32, dtype=torch.float64) @ w.data.cpu().double().T
    torch.testing.assert_close(linear32(x, w).cpu().double(), expected, rtol=0, atol=0, equal_nan=True)


def test_mx_extreme_scale_bytes(target):
    x = mx(torch.ones(3, 32), [[0], [254], [255]], target)
    assert_exact(x.dequantize()[:, 0], torch.tensor([2.0**-127, 2.0**127, math.nan], device=target))
    y = linear32(x, mx(torch.ones(3, 32), [[254], [0], [255]], target))
    assert y[0, 0] == y[1, 1] == 32
    assert y[2].isnan().all() and y[:, 2].isnan().all()
    block = torch.full((1, 32), 2.0**-120, device=target)
    assert torch.equal(raw(g8.quantize(block, "mxfp8").dequantize()), raw(block))


def test_mx_scale_padding_is_never_read(target):
    x, w = random_operands([70], "mxfp8", target, k=160)
    expected = linear32(x, w, [70])

    def beside_nan(q):
        padded = torch.full((*q.shape[:-1], 8), 255, dtype=torch.uint8, device=target)
        return g8.QuantizedTensor(q.data, padded[..., :5].copy_(q.scale.view(torch.uint8)), "mxfp8")

    assert torch.equal(linear32(beside_nan(x), beside_nan(w), [70]), expected)
