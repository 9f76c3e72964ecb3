"""Products with MXFP4 weights, against float64 on the exactly dequantized operands."""

import pytest
import torch
from cases import RAGGED, assert_exact, linear32, offsets, random_mxfp4, relative_error, varied
from layers import biases, expected, problem, tolerance
from reference import FP8, product, rounded, values

import grouped_fp8 as g8

TARGET_RECIPE = "mxfp4"
MXFP4 = g8.Recipe("mxfp4")


def picking(k, device):
    """Row i picks column i, so the result is the weight itself."""
    return g8.QuantizedTensor(torch.eye(k, device=device).to(FP8), torch.ones(k, device=device), "rowwise")


def assert_matches(x, w, sizes, bias=None):
    y = linear32(x, w, offsets(sizes, w.device), bias=bias)
    exact = product(x, w, sizes, bias)
    assert relative_error(y, exact) < 1e-3
    assert ((y - exact).abs() <= 2e-3 * product(values(x).abs(), values(w).abs(), sizes) + 1e-6).all()


@pytest.mark.parametrize("spread", [0, 5, 6, 50])
@pytest.mark.parametrize("k", [32, 352, 1440])
def test_every_weight_arrives_exactly(target, k, spread):
    """Scales up to 2^11 apart fit one e4m3 operand. A spread of 6 gives some that do not."""
    w = random_mxfp4((136, k), target, spread)
    assert_exact(linear32(picking(k, target), w), values(w).T)


@pytest.mark.parametrize("distance", range(9, 18))
def test_one_block_far_below_its_neighbours(target, distance):
    w = random_mxfp4((128, 256), target, 0)
    w.scale.view(torch.uint8)[distance * 7, distance % 8] -= distance
    assert_exact(linear32(picking(256, target), w), values(w).T)


@pytest.mark.parametrize("distance", [-13, -7, -6, 5, 6, 40])
@pytest.mark.parametrize("block", [3, 16, 38])
def test_a_block_far_from_its_rows_first_changes_no_other_row(target, block, distance):
    """Hopper's kernel keeps one scale a row while blocks are from 2^-6 to 2^5 of the first, and then changes ways."""
    w, sizes = random_mxfp4((3, 128, 1248), target, 0), [7, 90, 250]
    x, offs = g8.quantize(varied(sum(sizes), 1248, device=target), "rowwise"), offsets(sizes, target)
    before, scales = linear32(x, w, offs), w.scale.view(torch.uint8)
    scales[:, 77, block] = scales[:, 77, block].int() + distance
    others = torch.arange(128, device=target) != 77
    assert torch.equal(linear32(x, w, offs)[:, others], before[:, others])
    assert_exact(linear32(picking(1248, target), w, [1248] * 3), values(w)[0].T)


@pytest.mark.parametrize("byte", [12, 41, 42, 192, 193, 235])
def test_rows_of_very_small_and_very_large_scales(target, byte):
    w = random_mxfp4((70, 640), target, 0)
    w.scale.view(torch.uint8).fill_(byte)
    assert_exact(linear32(picking(640, target), w), values(w).T)


@pytest.mark.parametrize("n, k", [(128, 256), (203, 96), (264, 2880), (72, 736)])
@pytest.mark.parametrize("spread", [4, 12])
def test_ragged_groups(target, n, k, spread):
    sizes = [*RAGGED, 0, 200, 230]
    x, w = g8.quantize(varied(sum(sizes), k, device=target), "rowwise"), random_mxfp4((10, n, k), target, spread)
    assert_matches(x, w, sizes, torch.randn(10, n, device=target))


@pytest.mark.parametrize("spread", [2, 6])
def test_every_number_of_tokens(target, spread):
    sizes = list(range(5, 257, 8))
    x = g8.quantize(varied(sum(sizes), 672, device=target), "rowwise")
    assert_matches(x, random_mxfp4((len(sizes), 128, 672), target, spread), sizes)


def test_a_long_positive_sum(target):
    x = g8.quantize(torch.rand(40, 7168, device=target), "rowwise")
    assert_matches(x, g8.quantize_weight(torch.rand(1, 64, 7168, device=target), "mxfp4"), [40])


@pytest.mark.parametrize("byte", [0, 127, 200])
def test_blocks_of_zeros_may_have_any_scale(target, byte):
    w, is_zero = random_mxfp4((70, 416), target), torch.rand(70, 13, device=target) < 0.3
    w.scale.view(torch.uint8)[is_zero] = byte
    w.data.view(70, 13, 16)[is_zero] &= 0x88
    assert_exact(linear32(picking(416, target), w), values(w).T)


def test_a_nan_scale_spoils_its_own_row_only(target):
    """K ends inside a word of scales, whose other bytes are the next row's."""
    x, w = g8.quantize(torch.randn(20, 160, device=target), "rowwise"), random_mxfp4((2, 70, 160), target)
    w.scale.view(torch.uint8)[0, 9, 0] = w.scale.view(torch.uint8)[1, 0, 0] = w.scale.view(torch.uint8)[1, 40, 4] = 255
    y, exact = linear32(x, w, [9, 20]), product(x, w, [9, 11])
    assert torch.equal(y.isnan(), exact.isnan()) and y.isnan().sum() == 9 + 2 * 11
    assert relative_error(y.nan_to_num(), exact.nan_to_num()) < 1e-3


@pytest.mark.parametrize("first, k", [(0, 1440), (1440, 1440), (736, 704), (96, 32)])
def test_a_shard_of_k_is_read_in_place(target, first, k):
    whole = random_mxfp4((3, 67, 2880), target)
    data, scale = whole.data[..., first // 2 :][..., : k // 2], whole.scale[..., first // 32 :][..., : k // 32]
    x = g8.quantize(varied(50, k, device=target), "rowwise")
    assert_matches(x, g8.QuantizedTensor(data, scale, "mxfp4"), [3, 30, 17])


def test_any_strides(target):
    w, x = random_mxfp4((3, 67, 416), target), g8.quantize(varied(50, 416, device=target), "tensorwise")
    data, scale = (part.view(torch.uint8).mT.contiguous().mT for part in (w.data, w.scale))
    assert_matches(x, g8.QuantizedTensor(data, scale, "mxfp4"), [3, 30, 17])


def test_the_gradient_to_x_sees_the_exact_weights(device):
    sizes, w = [40, 0, 133], random_mxfp4((3, 200, 96), device)
    x, dy = varied(173, 96, device=device).requires_grad_(), varied(173, 200, device=device)
    bias = torch.zeros(3, 200, device=device, requires_grad=True)
    g8.grouped_linear(x, w, sizes=sizes, bias=bias).backward(dy)
    assert relative_error(x.grad, product(rounded(dy, MXFP4), values(w).mT, sizes)) < 1e-3
    assert relative_error(bias.grad[2], dy[40:].double().sum(0)) < 1e-5


def test_a_plain_weight_is_quantized_on_each_call(device):
    x, w = varied(9, 64, device=device).requires_grad_(), varied(2, 64, 40, device=device).mT
    plain, frozen = (g8.grouped_linear(x, each, [4, 9], recipe="mxfp4") for each in (w, g8.quantize_weight(w, MXFP4)))
    assert torch.equal(plain, frozen) and torch.equal(*(torch.autograd.grad(y, x, y)[0] for y in (plain, frozen)))


def test_the_expert_layer(device):
    x, w_up, w_down, ids, weights = problem(device, hidden=224, inner=160)
    frozen, bias = [g8.quantize_weight(w, "mxfp4") for w in (w_up, w_down)], biases(w_up, w_down)
    y = g8.moe(x, *frozen, ids, weights, **bias)
    assert relative_error(y, expected(x, w_up, w_down, ids, weights, MXFP4, **bias)) < tolerance(device)

    inputs, dy = (x.requires_grad_(), weights.requires_grad_()), torch.randn_like(y)
    recorded = g8.moe(x, *frozen, ids, weights, **bias)
    exact = torch.autograd.grad(expected(x, *map(values, frozen), ids, weights, **bias), inputs, dy.double())
    assert torch.equal(recorded, y)
    # FP8 activations and gradients cost a few percent.
    assert all(
        relative_error(*pair) < 0.07 for pair in zip(torch.autograd.grad(recorded, inputs, dy), exact, strict=True)
    )


def test_a_frozen_module(device):
    layer, x = g8.GroupedLinear(3, 96, 40, recipe="mxfp4"), varied(10, 96, device=device)
    w = rounded(layer.weight, MXFP4, True).to(device)
    other = g8.GroupedLinear(3, 96, 40, recipe="mxfp4").freeze()
    other.load_state_dict(layer.freeze().state_dict())
    assert other.half().to(device).weight.shape == (3, 40, 48)
    assert relative_error(other(x, sizes=[4, 0, 6]), product(rounded(x, MXFP4), w, [4, 0, 6])) < 1e-3


@pytest.mark.slow
def test_compiled(device):
    x, w_up, w_down, ids, weights = problem(device, tokens=9, hidden=64, inner=32)
    w_up, w_down, offs = (
        g8.quantize_weight(w_up, "mxfp4"),
        g8.quantize_weight(w_down, "mxfp4"),
        offsets([1] * 5, device),
    )

    def calls(x):
        with torch.no_grad():
            written = g8.grouped_linear(x, w_up, offs, out=x.new_zeros(9, 64))
            layer = g8.moe(x, w_up, w_down, ids, weights, out=torch.empty_like(x))
        return g8.grouped_linear(x, w_up, offs), written, layer, w_down.dequantize()

    eager, compiled = calls(x.requires_grad_()), torch.compile(calls, fullgraph=True)(x)
    assert all(map(torch.equal, eager, compiled))
    assert torch.equal(*(torch.autograd.grad(results[0].sum(), x)[0] for results in (eager, compiled)))


X, W = torch.ones(3, 64), random_mxfp4((8, 64), "cpu")
REFUSALS = {
    "mxfp4 is for frozen weights": lambda: g8.GroupedLinear(1, 64, 8, recipe="mxfp4")(X, [3]),
    r"multiple of 32, got weight of shape \[8, 40\]": lambda: g8.grouped_linear(
        X[:, :40], X.new_ones(8, 40), recipe=MXFP4
    ),
    r"the same K, got shapes \[3, 32\] and \[8, 64\]": lambda: g8.grouped_linear(X[:, :32], W),
    "x is mxfp8, but the recipe is mxfp4": lambda: g8.grouped_linear(g8.quantize(X, "mxfp8"), W),
    "weight is mxfp4, but the recipe is rowwise": lambda: g8.grouped_linear(X, W, recipe="rowwise"),
    "weight is rowwise, but the recipe is mxfp4": lambda: g8.grouped_linear(X, g8.quantize(X, "rowwise"), recipe=MXFP4),
    "x must be plain or FP8, got mxfp4": lambda: g8.grouped_linear(W, W),
    "must end in K and K / 2": lambda: torch.ops.grouped_fp8.grouped_gemm(
        X[:, :32].to(FP8), W.data, X[:, 0], W.scale, None, "mxfp4"
    ),
    "'wgrad' needs trainable weights": lambda: g8.plan(64, 64, 64, 2, "mxfp4", gpu="H100", layout="wgrad"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message]()
