"""Gradients, against float64 products of operands that the reference has quantized."""

import dataclasses
import math

import pytest
import reference
import torch
from cases import RAGGED, K, N, assert_exact, dirty, offsets, ones, relative_error, varied
from layers import dgrad_on_forward_weights, reads_forward_weights
from reference import rounded, values
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import grouped_fp8 as g8

RECIPES = {
    **{name: g8.Recipe(name) for name in ("tensorwise", "rowwise", "blockwise", "mxfp8")},
    "folded": g8.Recipe("mxfp8", fold=True, rounding="floor"),
    "wgrad_bf16": g8.Recipe("rowwise", wgrad_bf16=True),
}
WIDE = [name for name in g8.configs() if name.startswith("sm90_128")]


@pytest.fixture(params=RECIPES)
def recipe(request):
    return RECIPES[request.param]


def gradients(x, w, dy, *groups, bias=None, **options):
    """y, dx, dw and, with a bias, its gradient."""
    inputs = [t.detach().requires_grad_() for t in (x, w, bias) if t is not None]
    y = g8.grouped_linear(*inputs[:2], *groups, bias=None if bias is None else inputs[2], **options)
    return y.detach(), *torch.autograd.grad(y, inputs, dy)


def expected_dx(w, dy, sizes, recipe):
    dx = reference.product(rounded(dy[: sum(sizes)], recipe), rounded(w.mT, recipe, True), sizes)
    return torch.nn.functional.pad(dx, (0, 0, 0, len(dy) - len(dx)))


def expected_dw(x, dy, sizes, recipe):
    by_columns = g8.Recipe("rowwise") if recipe.name == "tensorwise" else recipe

    def along_tokens(part):
        return part.T.bfloat16().double() if recipe.wgrad_bf16 or not len(part) else rounded(part.T, by_columns)

    parts = zip(dy[: sum(sizes)].split(sizes), x[: sum(sizes)].split(sizes), strict=True)
    return torch.stack([along_tokens(left) @ along_tokens(right).T for left, right in parts])


def check_ones(sizes, recipe, device, n=N, k=K, rows=None):
    x, w, y_expected = ones(sizes, device, n, k, rows)
    dy = x[:, :1].expand(-1, n).contiguous()
    dirty(device, *w.shape)
    y, dx, dw, dbias = gradients(x, w, dy, offsets(sizes, device), bias=torch.zeros_like(w[..., 0]), recipe=recipe)
    counts = torch.tensor(sizes, device=device)
    assert_exact(y, y_expected)
    assert_exact(dx, (y_expected[:, :1] / k * n).expand(-1, k))
    assert_exact(dw, counts[:, None, None].expand_as(w))
    assert_exact(dbias, counts[:, None].expand(-1, n))


@pytest.mark.parametrize(
    ("sizes", "rows"),
    [([32, 0, 64, 0], None), ([0] * 4, None), ([0] * 255 + [1], None), ([16, 32], 53), (RAGGED, None), ([0, 0], 9)],
)
def test_group_sizes(device, recipe, sizes, rows):
    check_ones(sizes, recipe, device, rows=rows)


@pytest.mark.parametrize("groups", [33, 1025, 4096])
def test_many_groups(device, recipe, groups):
    check_ones([2] * groups, recipe, device, *((N, K) if device == "cuda" else (2, 2)))


@pytest.mark.parametrize(("n", "k"), [(144, 272), (192, 320), (2880, 360), (2, 1025), (1, 1)])
def test_odd_widths(device, recipe, n, k):
    check_ones([3, 200], recipe, device, n, k)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_random_data(target, recipe, dtype):
    sizes, n, k = [1, 0, 47, 300, 96, 130], 328, 203 if dtype == torch.float16 else 200
    x, dy = varied(580, k, device=target, dtype=dtype), varied(580, n, device=target, dtype=dtype) / 64
    x[574:], dy[574:] = math.nan, math.nan
    w, bias = varied(6, n, k, device=target, dtype=dtype) / 64, torch.randn(6, n, device=target)
    offs = offsets(sizes, target)
    y, dx, dw, dbias = gradients(x, w, dy, offs, bias=bias, recipe=recipe)
    assert (dx.dtype, dw.dtype, dbias.dtype) == (dtype, dtype, torch.float32)
    assert torch.equal(y, g8.grouped_linear(x, w, offs, bias=bias, recipe=recipe))
    tolerance = 4e-3 if dtype == torch.bfloat16 else 1e-3
    assert relative_error(dx, expected_dx(w, dy, sizes, recipe)) < tolerance
    for result, expected in zip(dw, expected_dw(x, dy, sizes, recipe), strict=True):
        assert (result - expected).norm() <= tolerance * expected.norm()
    assert relative_error(dbias, torch.stack([part.double().sum(0) for part in dy[:574].split(sizes)])) < 1e-6


@pytest.mark.parametrize("k", [1100, 16384, 16385])
def test_wide_weights_scale_each_column(device, recipe, k):
    x, w, dy = varied(9, k, device=device), varied(2, 43, k, device=device).bfloat16(), varied(9, 43, device=device)
    w[1, 20, k - 1] = math.nan
    y, dx, _ = gradients(x, w, dy, [5, 9], recipe=recipe)
    torch.testing.assert_close(y, g8.grouped_linear(x, w, [5, 9], recipe=recipe), rtol=0, atol=0, equal_nan=True)
    expected = expected_dx(w, dy, [5, 4], recipe)
    assert torch.equal(dx.isnan(), expected.isnan())
    assert relative_error(dx.nan_to_num(), expected.nan_to_num()) < 1e-3


def test_alignment_changes_no_bit(device, recipe):
    x, w, dy = varied(579, K, device=device), varied(7, N, K, device=device), varied(579, N, device=device)
    x[20, 3] = math.nan
    results = [
        gradients(x, w, dy, offsets(RAGGED, device), recipe=dataclasses.replace(recipe, alignment=alignment))[2]
        for alignment in (None, 32, 96, 128, 256)
    ]
    assert results[0].isnan().any(2).any(1).tolist() == [False, False, True, False, False, False, False]
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0, equal_nan=True)


def test_no_scale_spans_two_groups(device, recipe):
    x, w, _ = ones([44, 20], device)
    x[:44], x[44:] = 2.0**15, 2.0**-10
    dw = gradients(x, w, torch.ones(64, N, device=device), [44, 64], recipe=recipe)[2]
    assert_exact(dw, torch.tensor([44 * 2.0**15, 20 * 2.0**-10], device=device)[:, None, None].expand_as(w))


def test_long_positive_sums_even_under_fast_accum(device, recipe):
    if recipe.fold or recipe.name == "rowwise":
        recipe = dataclasses.replace(recipe, fast_accum=True)
    x, dy = torch.rand(16384, 64, device=device), torch.rand(16384, 64, device=device)
    dw = gradients(x, torch.rand(1, 64, 64, device=device), dy, [16384], recipe=recipe)[2]
    assert relative_error(dw, expected_dw(x, dy, [16384], recipe)) < 1e-3


def test_layouts_agree(device, recipe):
    def same(result, expected):
        if device == "cuda" and g8.backend(device) == "portable":  # which cuts its sums by the number of rows
            return relative_error(result, expected) < 1e-6
        return torch.equal(result, expected)

    sizes, capacity = [70, 0, 33], 70
    x, w, dy = (
        varied(3, capacity, K, device=device),
        varied(3, N, K, device=device),
        varied(3, capacity, N, device=device),
    )
    batched = gradients(x, w, dy, recipe=recipe)
    stacked = gradients(x.flatten(0, 1), w, dy.flatten(0, 1), sizes=[capacity] * 3, recipe=recipe)
    dense = gradients(x.view(3, 7, 10, K), w[0], dy.view(3, 7, 10, N), bias=w[0, :, 0] * 0, recipe=recipe)
    one_group = gradients(x.flatten(0, 1), w[:1], dy.flatten(0, 1), [3 * capacity], recipe=recipe)
    for result, expected in (*zip(batched, stacked, strict=True), *zip(dense[:3], one_group, strict=True)):
        assert same(result.flatten(), expected.flatten())

    used = (torch.arange(capacity)[None] < torch.tensor(sizes)[:, None]).to(device)
    x[~used], dy[~used] = math.nan, math.nan
    _, dx, dw = gradients(x, w, dy, sizes=torch.tensor(sizes, device=device), recipe=recipe)
    _, dx_stacked, dw_stacked = gradients(x[used], w, dy[used], sizes=sizes, recipe=recipe)
    assert same(dx[used], dx_stacked) and not dx[~used].any() and same(dw, dw_stacked)


def test_strides(device, recipe):
    x, w, dy = varied(150, 200, device=device), varied(2, 136, 200, device=device), varied(150, 136, device=device)
    expected = gradients(x, w, dy, [20, 150], recipe=recipe)
    for weight in (w.mT.contiguous().mT, w.transpose(0, 1).contiguous().transpose(0, 1)):
        for grad in (dy.T.contiguous().T, dy.repeat_interleave(2, 1)[:, ::2]):
            results = gradients(x.T.contiguous().T, weight, grad, [20, 150], recipe=recipe)
            assert results[1].stride() == (1, 150) and results[2].stride() == weight.stride()
            assert all(relative_error(*pair) < 1e-6 for pair in zip(results, expected, strict=True))
    x, w, _ = ones([3, 5], device)
    g8.grouped_linear(x, w.requires_grad_(), [3, 8], recipe=recipe).sum().backward()
    assert_exact(w.grad, torch.tensor([3, 5], device=device)[:, None, None].expand_as(w))


@pytest.mark.parametrize("k", [200, 203])
def test_frozen_weights_pass_the_gradient_on(device, recipe, k):
    x, dy = varied(150, k, device=device).requires_grad_(), varied(150, 260, device=device)
    w = g8.quantize_weight(varied(2, 260, k, device=device), recipe)
    for frozen in (w, w.fold()) if recipe.fold else (w,):
        (dx,) = torch.autograd.grad(g8.grouped_linear(x, frozen, [20, 150], recipe=recipe), x, dy)
        if frozen.recipe.name != "mxfp8" and reads_forward_weights(recipe, device):
            wanted = dgrad_on_forward_weights(dy, values(frozen), recipe, [20, 130])
        else:
            wanted = expected_dx(values(frozen), dy, [20, 130], recipe)
        assert relative_error(dx, wanted) < 1e-3


def test_quantized_activations_train_the_weight(device, recipe):
    x, dy = g8.quantize(varied(50, K, device=device), recipe), varied(50, N, device=device)
    w = varied(N, K, device=device).requires_grad_()
    (dw,) = torch.autograd.grad(g8.grouped_linear(x, w, out_dtype=torch.float32), w, dy)
    assert relative_error(dw, expected_dw(values(x), dy, [50], recipe)[0]) < 1e-3


def test_only_what_backward_needs_is_saved(device, recipe):
    x, w = torch.randn(4096, K, device=device).bfloat16(), torch.randn(2, N, K, device=device).bfloat16()

    def saved_bytes(x, w):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            g8.grouped_linear(x, w, [1000, 4096], recipe=recipe)
        return sum(t.nbytes for t in saved if t.data_ptr() != w.data_ptr())

    assert saved_bytes(x.requires_grad_(), w) < 100 + 4 * w[:, 0].numel()
    assert saved_bytes(x, w.requires_grad_()) < (1.01 if recipe.wgrad_bf16 else 0.6) * x.nbytes


def test_autocast_and_checkpointing(device, recipe):
    x, w = varied(40, K, device=device).requires_grad_(), varied(2, N, K, device=device).requires_grad_()

    def layer(x, w):
        return g8.grouped_linear(x, w, [10, 40], recipe=recipe)

    with torch.autocast(device, torch.bfloat16):
        outputs = layer(x, w), checkpoint(layer, x, w, use_reentrant=False)
    plain, recomputed = (torch.autograd.grad(y.square().sum(), (x, w)) for y in outputs)
    assert outputs[0].dtype == torch.bfloat16 and plain[0].dtype == plain[1].dtype == torch.float32
    assert all(map(torch.equal, plain, recomputed))


def test_second_derivatives_are_refused():
    x, w, _ = ones([4], "cpu")
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(g8.grouped_linear(x.requires_grad_(), w, [4]).sum(), x, create_graph=True)


def test_one_compiled_graph(device, recipe):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(
        lambda *args: g8.grouped_linear(*args[:3], bias=args[3], recipe=recipe), fullgraph=True, backend=counter
    )
    w, bias = varied(3, N, K, device=device).requires_grad_(), torch.randn(3, N, device=device, requires_grad=True)
    for rows in (64, 65, 257, 4096, 0):
        x, dy = varied(rows, K, device=device).requires_grad_(), varied(rows, N, device=device)
        offs = torch.randint(rows + 1, (3,)).sort().values.to(device)
        if rows:
            torch._dynamo.mark_dynamic(x, 0)
        y = compiled(x, w, offs, bias)
        results = (y, *torch.autograd.grad(y, (x, w, bias), dy))
        assert all(map(torch.equal, results, gradients(x, w, dy, offs, bias=bias, recipe=recipe)))
        assert counter.frame_count == (1 if rows else 2)


def test_compat_grouped_mm(device, recipe):
    x, w, dy = varied(40, K, device=device), varied(2, K, N, device=device), varied(40, N, device=device)
    y = g8.compat.grouped_mm(x.requires_grad_(), w.requires_grad_(), offsets([10, 30], device), recipe=recipe)
    dx, dw = torch.autograd.grad(y, (x, w), dy)
    assert dw.is_contiguous()
    assert relative_error(y, reference.product(rounded(x, recipe), rounded(w.mT, recipe, True), [10, 30])) < 1e-3
    assert relative_error(dx, expected_dx(w.mT, dy, [10, 30], recipe)) < 1e-3
    assert relative_error(dw.mT, expected_dw(x.detach(), dy, [10, 30], recipe)) < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("bad", [[32, 16, 64], [-1, 16, 64], [16, 32, 2**30]])
def test_bad_offsets_make_every_gradient_nan(recipe, bad):
    x, w, _ = ones([16, 16, 32], "cuda")
    results = gradients(x, w, x[:, :N], torch.tensor(bad, device="cuda"), bias=w[..., 0], recipe=recipe)
    assert all(result.isnan().all() for result in results)


@pytest.mark.gpu
def test_graph_replay_without_host_sync(recipe):
    x, w, _ = ones([64] * 4, "cuda")
    offs, graph = offsets([64] * 4, "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = gradients(x, w, x[:, :N], offs, bias=w[..., 0], recipe=recipe)
    for sizes in ([256, 0, 0, 0], [0, 1, 127, 3], [0, 0, 0, 0]):
        offs.copy_(offsets(sizes, "cuda"))
        graph.replay()
        assert all(map(torch.equal, results, gradients(x, w, x[:, :N], offs, bias=w[..., 0], recipe=recipe)))
        assert_exact(results[2][:, 0, 0], torch.tensor(sizes, device="cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("config", WIDE)
@pytest.mark.parametrize("sm_limit", [2, 113])
def test_sm_limit(recipe, config, sm_limit):
    with g8.override(config, sm_limit):
        check_ones([300, 0, 7], recipe, "cuda", n=640, k=2304)


@pytest.mark.gpu
@pytest.mark.slow
def test_same_bits_every_run(recipe):
    x, dy = (torch.randn(64 * 129, 512, device="cuda").bfloat16() for _ in range(2))
    w, offs = torch.randn(64, 512, 512, device="cuda").bfloat16(), offsets([129] * 64, "cuda")
    first, differs = gradients(x, w, dy, offs, recipe=recipe), torch.zeros((), dtype=torch.bool, device="cuda")
    for _ in range(2000):
        for result, expected in zip(gradients(x, w, dy, offs, recipe=recipe), first, strict=True):
            differs |= (result != expected).any()
    assert not differs


@pytest.mark.gpu
@pytest.mark.slow
def test_more_than_2_to_the_31_activations(recipe):
    x = torch.ones(524288 + 128, 4096, dtype=torch.bfloat16, device="cuda")
    x[-128:, -1] = 2
    w = torch.ones(2, N, 4096, device="cuda")
    _, dx, dw = gradients(x, w, x[:, :N], offsets([524288, 128], "cuda"), recipe=recipe)
    assert (dx[-1] == N).all()
    assert dw[:, -1, -2:].flatten().tolist() == pytest.approx([524288, 524288, 128, 256], rel=1e-6)
