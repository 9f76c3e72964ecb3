"""The quantizers, bit for bit against their definition."""

import math

import pytest
import reference
import torch
from reference import ACTIVATIONS, raw, values

import grouped_fp8 as g8

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
ROUNDINGS = [g8.Recipe("mxfp8", rounding="floor"), g8.Recipe("mxfp8", rounding="rceil")]


def assert_bits(q, expected):
    assert torch.equal(raw(q.scale), raw(expected[1]))
    assert torch.equal(raw(q.data), expected[0])


def wide_ranging(shape, dtype, device):
    return (torch.randn(shape) * 2.0 ** torch.randint(-10, 10, shape)).to(device, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape", [(1,), (5, 31), (67, 192), (2, 3, 704), (9, 1025), (3, 2880), (3, 16384), (3, 16400), (2, 40001)], ids=str
)
def test_activations_match_the_definition(device, recipe, dtype, shape):
    x = wide_ranging(shape, dtype, device)
    assert_bits(g8.quantize(x, recipe), reference.quantized(x, recipe))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (130, 257), (3, 192, 704), (5, 7, 33)], ids=str)
def test_weights_match_the_definition(device, recipe, dtype, shape):
    w = wide_ranging(shape, dtype, device)
    q = g8.quantize_weight(w, recipe)
    assert_bits(q, reference.quantized(w, recipe, is_weight=True))
    assert q.data.stride(-2) % 16 == 0


@pytest.mark.parametrize("recipe", [g8.Recipe("rowwise"), g8.Recipe("blockwise"), *ROUNDINGS], ids=repr)
def test_every_bfloat16_as_a_block_maximum(device, recipe):
    maxima = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    x = (maxima.float()[:, None] * (torch.rand(2**16, 32) * 2 - 1)).bfloat16()
    x[torch.arange(2**16), torch.arange(2**16) % 32] = maxima
    assert_bits(g8.quantize(x.to(device), recipe), reference.quantized(x, recipe.name, rounding=recipe.rounding))


@pytest.mark.parametrize(("recipe", "byte"), list(zip(ROUNDINGS, [127, 128], strict=True)))
def test_rounding_is_honoured(device, recipe, byte):
    x = torch.full((1, 32), 450.0, device=device)
    assert raw(g8.quantize(x, recipe).scale).item() == raw(g8.quantize_weight(x, recipe).scale).item() == byte
    y = g8.grouped_linear(x + 50, torch.ones(1, 32, device=device), recipe=recipe)
    assert y.item() == 32 * (448 if byte == 127 else 512)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_non_finite_blocks(device, recipe, poison):
    x = torch.randn(2, 200, 300, device=device)
    x[1, 150, 290] = poison
    limit = {} if recipe == "mxfp8" else {"amax_limit": 1.0}
    assert_bits(g8.quantize(x, recipe, **limit), reference.quantized(x, recipe, **limit))
    assert_bits(g8.quantize_weight(x, recipe), reference.quantized(x, recipe, is_weight=True))


@pytest.mark.parametrize("name", ["tensorwise", "rowwise", "blockwise"])
def test_amax_limit_saturates(device, name):
    x = torch.randn(8, 300, device=device)
    expected = reference.quantized(x, name, amax_limit=1.25)
    for limit in (1.25, torch.tensor([1.25], device=device), torch.tensor(1.25, dtype=torch.bfloat16)):
        assert_bits(g8.quantize(x, name, amax_limit=limit), expected)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    ("columns", "dtype"), [(2 * 333, torch.float16), (4096, torch.bfloat16), (34000, torch.float32)]
)
def test_fused_activations(device, recipe, activation, columns, dtype):
    x = (3 * torch.randn(16, columns)).to(device, dtype)
    q = g8.quantize(x, recipe, activation=activation)
    data, scale = reference.quantized(ACTIVATIONS[activation](x.double()), recipe)
    expected = g8.QuantizedTensor(data.view(reference.FP8), scale, recipe)
    assert q.shape == expected.shape
    # Float32 rounding may tip the odd value over to its neighbour.
    assert (reference.E4M3[raw(q.data).long()] != reference.E4M3[data.long()]).float().mean() < 2e-3
    assert (values(q).cpu() - values(expected)).norm() < 2e-3 * values(expected).norm()
    if recipe != "mxfp8":
        torch.testing.assert_close(q.scale.cpu(), scale, rtol=1e-5, atol=0)


@pytest.mark.parametrize("activation", ["gelu", "silu"])
def test_activations_over_their_whole_range(device, activation):
    x = torch.cat([torch.linspace(-12, 12, 20001), torch.tensor([-1e30, -200, 200, 1e30])]).to(device)[:, None]
    magnitude = g8.quantize(x, "rowwise", activation=activation).scale.double() * 448
    torch.testing.assert_close(magnitude, ACTIVATIONS[activation](x.double()).abs()[:, 0], rtol=3e-6, atol=2e-6)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_keep_nan(device, activation):
    x = torch.ones(3, 64, device=device)
    x[1, 3] = math.nan
    assert g8.quantize(x, "rowwise", activation=activation).scale.isnan().tolist() == [False, True, False]


def test_strided_input(device, recipe):
    base = torch.randn(6, 50, 301, device=device).bfloat16()
    for x in (base[..., 1:], base[..., ::2], base.mT, base[::2, 3:], base[:1].expand(4, -1, -1), base[..., :1]):
        assert_bits(g8.quantize(x, recipe), reference.quantized(x, recipe))
        assert_bits(g8.quantize_weight(x, recipe), reference.quantized(x, recipe, is_weight=True))


def test_no_rows(device, recipe):
    q = g8.quantize(torch.empty(0, 64, device=device), recipe)
    assert q.shape == q.dequantize().shape == (0, 64)
    assert recipe != "tensorwise" or q.scale.item() == 2.0**-126


def test_results_are_detached(device, recipe):
    x = torch.randn(4, 64, device=device, requires_grad=True)
    for q in (g8.quantize(x, recipe), g8.quantize_weight(x, recipe)):
        assert not q.data.requires_grad and not q.scale.requires_grad


@pytest.mark.parametrize("recipe", ROUNDINGS, ids=repr)
@pytest.mark.parametrize("shape", [(40, 20), (3, 50, 360), (5, 2880), (2, 17000)], ids=str)
def test_fold(device, recipe, shape):
    spread = 2.0 ** torch.randint(-16, 16, (*shape[:-1], math.ceil(shape[-1] / 32))).repeat_interleave(32, -1)
    x = (torch.randn(shape) * spread[..., : shape[-1]]).to(device)
    x[0, 0], x[1] = math.nan, 0
    q = g8.quantize(x, recipe)
    assert q.fold().recipe == g8.Recipe("rowwise")
    assert_bits(q.fold(), reference.folded(q))
    fused = torch.ops.grouped_fp8.quantize(x, "mxfp8", rounding=recipe.rounding, fold=True)
    assert_bits(g8.QuantizedTensor(*fused, "rowwise"), reference.folded(q))


def test_fold_of_every_byte_at_every_distance(device):
    data = torch.arange(256, dtype=torch.uint8).repeat(255, 2).view(reference.FP8)
    scale = torch.arange(255, dtype=torch.uint8)[:, None].repeat(1, 16)
    scale[:, 8:] = 254
    q = g8.QuantizedTensor(data, scale, "mxfp8").to(device)
    assert_bits(q.fold(), reference.folded(q))
