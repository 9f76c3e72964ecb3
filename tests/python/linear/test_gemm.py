"""The forward pass, on the CPU and with every GPU configuration forced."""

import math

import pytest
import torch
from cases import (
    RAGGED,
    K,
    N,
    assert_exact,
    dirty,
    linear32,
    offsets,
    ones,
    random_operands,
    relative_error,
    stepped,
    steps,
)
from reference import product, raw, values

import grouped_fp8 as g8

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.parametrize("sizes", [RAGGED, [32, 0, 64, 0], [0] * 255 + [1]], ids=["ragged", "gaps", "sparse"])
def test_group_sizes(target, recipe, sizes):
    x, w, expected = ones(sizes, target)
    dirty(target, *expected.shape)
    assert_exact(g8.grouped_linear(x, w, offsets(sizes, target), recipe=recipe), expected)
    x, w, expected = steps(sizes, recipe, target)
    assert_exact(linear32(x, w, offsets(sizes, target)), expected)


@pytest.mark.parametrize("fast", [False, True])
def test_every_tile_width(target, fast):
    sizes = [*range(1, 20), *range(24, 273, 8), 511, 513, 800]
    recipes = [g8.Recipe("rowwise", fast_accum=True)] if fast else ["rowwise", "blockwise", "mxfp8"]
    for recipe in recipes:
        x, w = random_operands(sizes, recipe, target, n=136)
        y = linear32(x, w, offsets(sizes, target))
        expected = product(x, w, sizes)
        assert ((y - expected).norm(dim=1) / expected.norm(dim=1)).max() < 1e-3
        assert torch.equal(g8.grouped_linear(x, w, offsets(sizes, target)), y.bfloat16())


@pytest.mark.parametrize("k", [128, 384, 1152])
@pytest.mark.parametrize("n", [128, 768])
def test_depths(target, recipe, n, k):
    x, w, expected = steps([1, 130], recipe, target, n, k)
    assert_exact(linear32(x, w, [1, 131]), expected)


def test_many_tiles_for_each_block(target, recipe):
    sizes = [700, 0, 3, 1500] if target == "cuda" else [70, 0, 3]
    x, w, expected = steps(sizes, recipe, target, n=4360, k=160)
    assert_exact(linear32(x, w, offsets(sizes, target)), expected)
    assert torch.equal(g8.grouped_linear(x, w, offsets(sizes, target)), expected.bfloat16())


def test_no_tokens(device, recipe):
    x, w, _ = ones([0] * 4, device)
    assert g8.grouped_linear(x, w, offsets([0] * 4, device), recipe=recipe).shape == (0, N)
    assert g8.grouped_linear(x.view(4, 0, K), w, recipe=recipe).shape == (4, 0, N)
    assert g8.grouped_linear(x.view(2, 0, K), w[0], recipe=recipe).shape == (2, 0, N)


@pytest.mark.parametrize("sizes", [[16, 32], [0, 0]])
@pytest.mark.parametrize("by", ["offs", "sizes"])
def test_tail_is_zero_whatever_it_held(target, recipe, sizes, by):
    x, w, expected = ones(sizes, target, rows=53)
    groups = offsets(sizes, target) if by == "offs" else torch.tensor(sizes, device=target)
    dirty(target, 53, N)
    assert_exact(g8.grouped_linear(x, w, recipe=recipe, **{by: groups}), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("n", "k"), [(144, 272), (192, 320), (2880, 360), (2, 1025), (1, 1), (704, 2880)])
def test_odd_widths_between_guards(target, recipe, n, k, dtype):
    x, w, expected = steps([3, 200], recipe, target, n, k, rows=210)
    guarded = torch.full((212, n + 16), 7.0, dtype=dtype, device=target)
    wanted = guarded.clone()
    wanted[1:204, 8:-8] = expected[:203]
    out = guarded[1:-1, 8:-8]
    assert g8.grouped_linear(x, w, [3, 203], out=out) is out
    assert_exact(guarded, wanted)
    x, w, expected = ones([3, 200], target, n, k, rows=210)
    assert_exact(g8.grouped_linear(x, w, [3, 203], recipe=recipe, out_dtype=dtype), expected.to(dtype))


def test_one_group_does_not_leak_into_the_next(target, recipe):
    x, w, _ = steps([100, 100], recipe, target)
    clean = g8.grouped_linear(x, w, [100, 200])
    (w.scale.view(torch.uint8) if recipe == "mxfp8" else w.scale)[0] = 255 if recipe == "mxfp8" else math.nan
    y = g8.grouped_linear(x, w, [100, 200])
    assert y[:100].isnan().all()
    assert torch.equal(y[100:], clean[100:])


@pytest.mark.parametrize("groups", [33, 1025, 4096])
def test_many_groups(target, recipe, groups):
    n = N if target == "cuda" else 8
    x, w, expected = ones([2] * groups, target, n)
    assert_exact(g8.grouped_linear(x, w, offsets([2] * groups, target), recipe=recipe), expected)
    assert_exact(g8.grouped_linear(x.view(groups, 2, K), w, recipe=recipe).view(-1, n), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bias_dtype", DTYPES)
def test_bias_is_added_in_float32(target, recipe, dtype, bias_dtype):
    sizes = [5, 0, 150]
    x, w, _ = steps(sizes, recipe, target, n=200, rows=160)
    bias = (torch.randint(-64, 64, (200, 3), device=target) / 8).to(bias_dtype).T
    y = g8.grouped_linear(x, w, offsets(sizes, target), bias=bias, out_dtype=dtype)
    assert y.dtype == dtype
    assert_exact(y, product(x, w, sizes, bias).to(dtype))


def test_masked_and_batched(target, recipe):
    sizes, capacity = [0, 70, 1, 33], 70
    x, w = stepped((4, capacity, K), recipe, False, target), stepped((4, N, K), recipe, True, target)
    full = values(x) @ values(w).mT
    assert_exact(linear32(x, w), full)
    used = (torch.arange(capacity)[None] < torch.tensor(sizes)[:, None]).to(target)[..., None]
    dirty(target, 4, capacity, N)
    assert_exact(linear32(x, w, sizes=torch.tensor(sizes, device=target)), full * used)
    out = torch.full((4, capacity, N), 3.0, dtype=torch.bfloat16, device=target)
    assert_exact(g8.grouped_linear(x, w, sizes=sizes, out=out), torch.where(used, full, 3.0).bfloat16())
    garbage = torch.where(used, 1.0, math.nan).expand(-1, -1, K)
    assert_exact(linear32(garbage, w, sizes=sizes), torch.where(used, values(w).sum(-1)[:, None], 0.0))


@pytest.mark.parametrize("leading", [(), (300,), (2, 3, 5)])
def test_dense(target, recipe, leading):
    x = g8.quantize(torch.randn(*leading, K, device=target), recipe)
    w, bias = g8.quantize_weight(torch.randn(N, K, device=target), recipe), torch.randn(N, device=target)
    y = linear32(x, w, bias=bias)
    assert y.shape == (*leading, N)
    assert relative_error(y, values(x) @ values(w).T + bias) < 1e-3
    for out in (torch.empty_like(y), torch.empty(*leading, 2 * N, device=target)[..., ::2]):
        assert torch.equal(g8.grouped_linear(x, w, bias=bias, out=out), y)


@pytest.mark.parametrize(("x_recipe", "w_recipe"), [("tensorwise", "rowwise"), ("rowwise", "tensorwise")])
def test_tensorwise_and_rowwise_mix(target, x_recipe, w_recipe):
    x, w = stepped((40, K), x_recipe, False, target), stepped((2, N, K), w_recipe, True, target)
    assert_exact(linear32(x, w, [7, 40]), product(x, w, [7, 33]))


def strided_copies(tensor):
    """The same values at an odd offset, at every other element, and with the last two dimensions swapped."""
    shifted = tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape)
    spaced = tensor.new_empty(*tensor.shape, 2)[..., 1]
    swapped = tensor.new_empty(tensor.mT.shape).mT if tensor.ndim > 1 else spaced
    return [copy.copy_(tensor) for copy in (shifted, spaced, swapped)]


def test_strides(target, recipe):
    sizes = [3, 0, 140]
    x, w = random_operands(sizes, recipe, target, n=200, k=352)
    offs = offsets(sizes, target, torch.int64)
    expected = g8.grouped_linear(x, w, offs)
    assert relative_error(expected, product(x, w, sizes)) < 4e-3
    for parts in zip(*map(strided_copies, (x.data, x.scale, w.data, w.scale, offs, expected)), strict=True):
        operands = g8.QuantizedTensor(*parts[:2], recipe), g8.QuantizedTensor(*parts[2:4], recipe)
        assert torch.equal(g8.grouped_linear(*operands, parts[4], out=parts[5].zero_()), expected)

    plain = torch.randn(143, 352, device=target), torch.randn(3, 200, 352, device=target)
    expected = g8.grouped_linear(*plain, offs, recipe=recipe)
    for operands in zip(*map(strided_copies, plain), strict=True):
        assert torch.equal(g8.grouped_linear(*operands, offs, recipe=recipe), expected)


def test_broadcast_operands(target, recipe):
    x, w = random_operands([1], recipe, target)
    x = g8.QuantizedTensor(
        x.data.expand(20, K), x.scale.expand(20, *x.scale.shape[1:]) if x.scale.ndim else x.scale, recipe
    )
    w = g8.QuantizedTensor(w.data.expand(3, N, K), w.scale.expand(3, *w.scale.shape[1:]), recipe)
    assert relative_error(linear32(x, w, [4, 9, 20]), product(x, w, [4, 5, 11])) < 1e-3


BAD_GROUPS = [
    ("offs", [32, 16, 64]),
    ("offs", [-1, 16, 64]),
    ("offs", [16, 32, 2**30]),
    ("offs", [16, 32, 2**32 + 40]),
    ("offs", [2**63 - 1, -(2**63), 5]),
    ("sizes", [30, 30, 5]),
    ("sizes", [40, -8, 8]),
    ("sizes", [2**31 - 1, 2**31 - 1, 4]),
]


@pytest.mark.parametrize(("name", "groups"), BAD_GROUPS)
def test_bad_groups(target, recipe, name, groups):
    x, w, expected = ones([16, 16, 32], target)
    with pytest.raises(ValueError, match=name):
        g8.grouped_linear(x, w, recipe=recipe, **{name: groups})
    tensor = torch.tensor(groups, device=target, dtype=torch.int32 if max(groups) < 2**31 else torch.int64)
    for out in (None, torch.zeros(64, N, dtype=torch.float16, device=target)):
        if target == "cpu":
            with pytest.raises(ValueError, match=name):
                g8.grouped_linear(x, w, recipe=recipe, out=out, **{name: tensor})
        else:
            assert g8.grouped_linear(x, w, recipe=recipe, out=out, **{name: tensor}).isnan().all()
    assert_exact(g8.grouped_linear(x, w, [16, 32, 64], recipe=recipe), expected)


def test_masked_size_past_its_slab(target):
    x, w, _ = ones([8, 8], target)
    sizes = torch.tensor([9, 1], device=target)
    if target == "cpu":
        with pytest.raises(ValueError, match="sizes must stay within the 8 rows"):
            g8.grouped_linear(x.view(2, 8, K), w, sizes=sizes)
    else:
        assert g8.grouped_linear(x.view(2, 8, K), w, sizes=sizes).isnan().all()


def test_stale_weights_are_never_used(device, recipe):
    x, w, expected = ones([4, 4], device)
    assert_exact(g8.grouped_linear(x, w, [4, 8], recipe=recipe), expected)
    w.data.mul_(2)
    assert_exact(g8.grouped_linear(x, w, [4, 8], recipe=recipe), 2 * expected)


def test_default_output_dtype(device):
    x, w, expected = ones([4], device)
    assert g8.grouped_linear(x.half(), w, [4]).dtype == torch.float16
    assert g8.grouped_linear(g8.quantize(x, "rowwise"), w, [4]).dtype == torch.bfloat16
    with torch.autocast(device, torch.float16):
        assert g8.grouped_linear(x, w, [4]).dtype == torch.float16
        assert_exact(linear32(x * 1.001, w, [4], recipe="blockwise"), expected * 1.001)


def test_main_operator(device, recipe):
    x, w, expected = steps([3, 20], recipe, device)
    y = torch.ops.grouped_fp8.grouped_gemm(x.data, w.data, x.scale, w.scale, offsets([3, 20], device), recipe)
    assert y.dtype == torch.bfloat16
    assert torch.equal(y, expected.bfloat16())


def test_folding_on_the_fly_equals_folding_first(device):
    x = torch.randn(50, 352, device=device) * 4.0 ** torch.randint(-8, 8, (50, 352), device=device)
    w = torch.randn(2, N, 352, device=device)
    xq, wq = g8.quantize(x, "mxfp8"), g8.quantize_weight(w, "mxfp8")
    expected = linear32(xq.fold(), wq.fold(), [20, 50])
    for left in (x, xq, xq.fold()):
        for right in (w, wq, wq.fold()):
            assert torch.equal(
                raw(linear32(left, right, [20, 50], recipe=g8.Recipe("mxfp8", fold=True))), raw(expected)
            )
