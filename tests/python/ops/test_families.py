"""One small call for each family of kernels. `make sanitize` runs these under compute-sanitizer."""

import re
from pathlib import Path

import pytest
import torch
from cases import offsets, random_mxfp4, relative_error
from layers import expected
from reference import product, raw, values
from torch.profiler import ProfilerActivity, profile

import grouped_fp8 as g8
from grouped_fp8._moe import chunks

pytestmark = pytest.mark.gpu
SIZES = [0, 3, 301, 70]
RECIPES = {
    "rowwise": g8.Recipe("rowwise"),
    "fast": g8.Recipe("tensorwise", fast_accum=True, wgrad_bf16=True),
    "blockwise": g8.Recipe("blockwise"),
    "mxfp8": g8.Recipe("mxfp8"),
    "kept": g8.Recipe("rowwise", keep_weight=True),
}
KERNELS = Path(__file__).parents[3] / "csrc" / "kernels"


def randn(*shape):
    return torch.randn(*shape, device="cuda").bfloat16()


@pytest.mark.sanitized
@pytest.mark.parametrize(
    "name, config", [(name, each) for name in RECIPES for each in g8.configs(recipe=RECIPES[name])]
)
def test_training_step(name, config):
    """Without an SM limit a block guesses its first tile. With one, it takes several."""
    x, w, dy = randn(380, 264).requires_grad_(), randn(4, 136, 264).requires_grad_(), randn(380, 136)
    for sm_limit in (None, 2):
        with g8.override(config, sm_limit):
            y = g8.grouped_linear(x, w, offsets(SIZES, "cuda"), recipe=RECIPES[name])
            dx, dw = torch.autograd.grad(y, (x, w), dy)
        assert relative_error(y, product(x, w, SIZES)) < 0.05
        assert relative_error(dx, product(dy, w.mT, SIZES)) < 0.05
        assert relative_error(dw[2], dy[3:304].double().T @ x[3:304].double()) < 0.05


@pytest.mark.sanitized
@pytest.mark.parametrize("recipe", [*RECIPES.values(), g8.Recipe("mxfp8", fold=True)])
def test_expert_layer(recipe):
    shapes = [(9, 40), (3, 48, 40), (3, 40, 24), (3, 48), (3, 40)]
    x, w_up, w_down, *biases = (randn(*shape).requires_grad_() for shape in shapes)
    options = {"bias_up": biases[0], "bias_down": biases[1]}
    ids, weights = torch.randint(-1, 3, (9, 2), device="cuda"), randn(9, 2).requires_grad_()
    y = g8.moe(x, w_up, w_down, ids, weights, recipe=recipe, **options)
    y.backward(y.detach())
    assert all(each.grad.isfinite().all() for each in (x, w_up, w_down, *biases, weights))
    with torch.no_grad():
        many = g8.moe(
            x.repeat(500, 1), w_up, w_down, ids.repeat(500, 1), weights.repeat(500, 1), recipe=recipe, **options
        )
        moved = g8.moe(g8.quantize(x, recipe.name), w_up, w_down, ids, weights, recipe=recipe.name, **options)
    assert relative_error(many[-9:], y.double()) < 0.1 and relative_error(moved, y.double()) < 0.1


@pytest.mark.sanitized
def test_a_blockwise_gate_of_whole_blocks():
    x, w_up, w_down = randn(380, 40), randn(4, 256, 40) / 8, randn(4, 40, 128).requires_grad_()
    g8.experts(x, w_up.requires_grad_(), w_down, offsets(SIZES, "cuda"), recipe="blockwise").backward(x)
    gate, up = product(x, w_up, SIZES)[3:304].chunk(2, 1)
    assert relative_error(w_down.grad[2], x[3:304].double().T @ (torch.nn.functional.silu(gate) * up)) < 0.1


@pytest.mark.sanitized
@pytest.mark.parametrize("name", ["rowwise", "blockwise", g8.Recipe("rowwise", fast_accum=True)], ids=str)
def test_a_gate_in_the_up_gemm(name):
    """The last block of each row is short. With an SM limit, a block takes several tiles, and borrows stages."""
    x, w_up, w_down, offs = (
        randn(380, 264),
        randn(4, 384, 264) / 16,
        randn(4, 264, 192),
        offsets([0, 3, 251, 120], "cuda"),
    )
    options = {"recipe": name, "bias_up": randn(4, 384)}
    wanted = g8.experts(x.clone().requires_grad_(), w_up, w_down, offs, **options)
    for sm_limit in (None, 2):
        with g8.override("sm90_256x128_c2", sm_limit):
            assert torch.equal(g8.experts(x, w_up, w_down, offs, **options), wanted)


@pytest.mark.sanitized
@pytest.mark.parametrize("config", ["sm90_64x64", "sm90_128x256", "sm90_256x128_c2"])
@pytest.mark.parametrize("name", ["rowwise", "blockwise", g8.Recipe("rowwise", fast_accum=True)], ids=str)
def test_a_layer_that_gathers(name, config):
    """Enough copies of each token that the up GEMM reads the tokens themselves. Autograd's steps never do."""
    x, w_up, w_down = randn(333, 4112).requires_grad_(), randn(5, 128, 4112) / 64, randn(5, 4112, 64)
    ids, weights = torch.randint(-1, 5, (333, 8), device="cuda"), randn(333, 8)
    with g8.override(config):
        steps = g8.moe(x, w_up, w_down, ids, weights, recipe=name)
        for tokens in (x.detach(), g8.quantize(x.detach(), name)):
            assert torch.equal(g8.moe(tokens, w_up, w_down, ids, weights, recipe=name), steps)
        assert torch.equal(g8.moe(x, w_up.requires_grad_(), w_down, ids, weights, recipe=name), steps)


@pytest.mark.sanitized
@pytest.mark.parametrize("tokens", [2, 333])
@pytest.mark.parametrize("config", g8.configs(recipe="mxfp8"))
def test_an_exact_mxfp8_layer(config, tokens):
    """A few tokens preload their weights. Many are gathered in bfloat16, unless they come quantized."""
    x, w_up, w_down = randn(tokens, 4112), randn(5, 144, 4112) / 64, randn(5, 4112, 72)
    w_up, w_down = (g8.quantize_weight(w, "mxfp8") for w in (w_up, w_down))
    ids, weights = torch.randint(-1, 5, (tokens, 8), device="cuda"), randn(tokens, 8)
    with g8.override(config):
        y = g8.moe(x, w_up, w_down, ids, weights)
        for other in (g8.quantize(x, "mxfp8"), x.clone().requires_grad_()):
            assert torch.equal(g8.moe(other, w_up, w_down, ids, weights), y)


@pytest.mark.sanitized
def test_a_dgrad_that_gathers():
    """Its tokens are dy's, and it reads the forward pass's weights. `experts` has the same rows sorted."""
    x, ids = randn(333, 4112), torch.rand(333, 9, device="cuda").argsort()[:, :8]
    w_up, w_down = (g8.quantize_weight(randn(9, *shape) / 64, "blockwise") for shape in ((272, 4112), (4112, 136)))
    weights, order = randn(333, 8).requires_grad_(), ids.flatten().argsort(stable=True)
    with g8.override("sm90_128x256"):
        routed = g8.moe(x, w_up, w_down, ids, weights)
        rows = g8.experts(
            x[order // 8], w_up, w_down, sizes=ids.flatten().bincount(), row_weights=weights.flatten()[order]
        )
        assert torch.equal(*(torch.autograd.grad(y, weights, dy)[0] for y, dy in ((routed, x), (rows, x[order // 8]))))


@pytest.mark.sanitized
@pytest.mark.parametrize("config", ["sm90_128x256", "sm90_128x256_c2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["rowwise", "blockwise", "mxfp8"])
def test_a_wgrad_that_adds(name, dtype, config):
    """The GEMM adds to a weight of 272 rows as it stores. One of 136 in 16 bits takes a pass of its own."""
    for rows in (272, 136):
        x, w, dy = (randn(*shape).to(dtype) for shape in ((380, 264), (4, rows, 264), (380, rows)))
        w.requires_grad_().grad = torch.randn_like(w)
        with g8.override(config):
            y = g8.grouped_linear(x, w, offsets(SIZES, "cuda"), recipe=name)
            wanted = w.grad + torch.autograd.grad(y, w, dy)[0]
            g8.grouped_linear(x, w, offsets(SIZES, "cuda"), recipe=name, accumulate=True).backward(dy)
        assert torch.equal(w.grad, wanted)


@pytest.mark.sanitized
@pytest.mark.parametrize("name", ["rowwise", "blockwise"])
def test_a_frozen_weights_dgrad(name):
    x, w, dy = randn(380, 288).requires_grad_(), g8.quantize_weight(randn(3, 144, 288), name), randn(380, 144)
    (dx,) = torch.autograd.grad(g8.grouped_linear(x, w, offsets(SIZES[1:], "cuda")), x, dy)
    assert relative_error(dx, product(dy, values(w).mT, SIZES[1:])) < 0.05


@pytest.mark.sanitized
@pytest.mark.parametrize("config", g8.configs(recipe="mxfp4"))
@pytest.mark.parametrize("spread", [2, 20])
def test_mxfp4(spread, config):
    """The scales' rows start at every byte of a word, and the last ends inside one. The wider spread is not in e4m3."""
    x, w = randn(380, 672).requires_grad_(), random_mxfp4((3, 135, 672), "cuda", spread)
    for sm_limit in (None, 2):
        with g8.override(config, sm_limit):
            y = g8.grouped_linear(x, w, offsets(SIZES[1:], "cuda"))
            (dx,) = torch.autograd.grad(y, x, y.detach())
        assert relative_error(y, product(x, w, SIZES[1:])) < 0.05
        assert relative_error(dx, product(y, values(w).mT, SIZES[1:])) < 0.05


@pytest.mark.sanitized
@pytest.mark.parametrize("tokens, config", [(2, None), *((333, name) for name in g8.configs(recipe="mxfp4"))])
def test_an_mxfp4_layer(tokens, config):
    """A few tokens preload their weights, and many are gathered. Autograd's steps do neither."""
    x, ids, weights = randn(tokens, 4128).requires_grad_(), torch.randint(-1, 5, (tokens, 8)).cuda(), randn(tokens, 8)
    w_up, w_down = (g8.quantize_weight(w, "mxfp4") for w in (randn(5, 64, 4128) / 64, randn(5, 4128, 32)))
    with g8.override(config):
        assert torch.equal(*(g8.moe(each, w_up, w_down, ids, weights) for each in (x, x.detach())))


@pytest.mark.sanitized
@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("name", ["rowwise", "blockwise", "mxfp4"])
def test_decoding(name, tokens):
    """Hidden and inner sizes both end inside a slice, and a pick is dropped."""
    x, ids, weights = (
        randn(tokens, 1216).requires_grad_(),
        torch.tensor([[2, -1, 0, 2]] * tokens).cuda(),
        randn(tokens, 4),
    )
    w_up, w_down = (g8.quantize_weight(w, name) for w in (randn(3, 640, 1216) / 32, randn(3, 1216, 320)))
    options = {"bias_up": randn(3, 640), "bias_down": randn(3, 1216)}
    assert torch.equal(*(g8.moe(each, w_up, w_down, ids, weights, **options) for each in (x, x.detach())))


@pytest.mark.sanitized
def test_a_long_call_on_one_rank_of_many(monkeypatch):
    inputs = randn(3000, 40), randn(3, 48, 40), randn(3, 40, 24), torch.randint(24, (3000, 2)).cuda(), randn(3000, 2)
    expert_map = torch.arange(24, device="cuda")
    whole = g8.moe(*inputs, expert_map=expert_map)
    with monkeypatch.context() as patch:
        patch.setattr(chunks, "MAX_SCRATCH_BYTES", 600_000)
        assert torch.equal(g8.moe(*inputs, expert_map=expert_map), whole)


@pytest.mark.sanitized
@pytest.mark.parametrize("groups", [513, 4096])
@pytest.mark.parametrize("name", RECIPES)
def test_a_few_tokens_among_many_experts(name, groups):
    """Without autograd, both GEMMs count the picks themselves."""
    x, w_up, w_down = randn(10, 64), randn(groups, 64, 64), randn(groups, 64, 32)
    inputs = w_up, w_down, torch.tensor([[0, groups - 1, 500], [-1, 500, 33]] * 5).cuda(), randn(10, 3)
    y = g8.moe(x, *inputs, recipe=RECIPES[name])
    assert relative_error(y, expected(x, *inputs)) < 0.1
    assert torch.equal(y, g8.moe(x.requires_grad_(), *inputs, recipe=RECIPES[name]))


@pytest.mark.sanitized
def test_unaligned_wgrad_bf16():
    x, w, dy = randn(380, 67), randn(4, 35, 67).requires_grad_(), randn(380, 35)
    g8.grouped_linear(x, w, offsets(SIZES, "cuda"), recipe=RECIPES["fast"]).backward(dy)
    assert relative_error(w.grad[2], dy[3:304].double().T @ x[3:304].double()) < 0.004


@pytest.mark.sanitized
@pytest.mark.parametrize("n", [131, 134])
@pytest.mark.parametrize("name", ["rowwise", "blockwise"])
def test_unaligned_output_of_a_large_tile(name, n):
    x, w = g8.quantize(randn(380, 264), name), g8.quantize_weight(randn(4, n, 264), name)
    with g8.override("sm90_128x256", sm_limit=2):
        assert relative_error(g8.grouped_linear(x, w, offsets(SIZES, "cuda")), product(x, w, SIZES)) < 0.004


@pytest.mark.slow
def test_a_hot_mxfp8_expert_in_a_second_launch():
    sizes = [129, 5, 128, *[0] * 124, 250]
    x, w = g8.quantize(randn(520, 2560), "mxfp8"), g8.quantize_weight(randn(128, 2048, 2560), "mxfp8")
    assert g8.plan(520, 2048, 2560, 128, "mxfp8", gpu="H100").name == "sm90_64x16"
    y = g8.grouped_linear(x, w, offsets(sizes, "cuda"))
    used = [0, 1, 2, 127]
    weights = g8.QuantizedTensor(
        w.data.view(torch.uint8)[used].view(w.data.dtype), w.scale.view(torch.uint8)[used], "mxfp8"
    )
    assert relative_error(y, product(x, weights, [sizes[group] for group in used])) < 0.004


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [128, 129, 256])
def test_a_hot_mxfp8_expert_has_the_same_bits_under_autograd(tokens):
    """Weights this large give an expert of over 128 rows to a kernel that rounds differently."""
    w_up, w_down = (g8.quantize_weight(randn(128, n, k) / 64, "mxfp8") for n, k in ((2048, 2560), (2560, 1024)))
    x, ids, weights = randn(tokens, 2560), torch.randint(1, 128, (tokens, 4), device="cuda"), randn(tokens, 4)
    ids[:, 0] = 0
    y = g8.moe(x, w_up, w_down, ids, weights)
    assert torch.equal(g8.moe(x.requires_grad_(), w_up, w_down, ids, weights), y)


@pytest.mark.slow
def test_masked_mxfp8_in_two_launches():
    """A large masked call gives its small groups to one kernel, and the rest to another."""
    sizes = [0, 1, 32, 33, 700, 1024]
    x, w = g8.quantize(randn(6, 1024, 4160), "mxfp8"), g8.quantize_weight(randn(6, 4096, 4160), "mxfp8")
    y = g8.grouped_linear(x, w, sizes=torch.tensor(sizes, device="cuda"))
    for rows, x_slab, w_slab, y_slab in zip(sizes, x.dequantize(), w.dequantize(), y, strict=True):
        assert not y_slab[rows:].any()
        assert not rows or relative_error(y_slab[:rows], x_slab[:rows].double() @ w_slab.double().T) < 0.004


@pytest.mark.sanitized
@pytest.mark.parametrize("columns", [70, 20002])
def test_quantizers(recipe, columns):
    x = randn(5, columns)
    for quantize in (g8.quantize, g8.quantize_weight):
        assert torch.equal(raw(quantize(x, recipe).data), raw(quantize(x.cpu(), recipe).data))


@pytest.mark.sanitized
def test_layouts():
    x, offs = randn(380, 200), offsets(SIZES, "cuda")
    assert torch.equal(g8.unpad_groups(g8.pad_groups(x, offs)[0], offs, 32, 380)[:374], x[:374])
    mx = g8.quantize(x[:374], "mxfp8")
    assert torch.equal(raw(g8.from_blocked(g8.to_blocked(mx.scale, offs), mx.scale.shape, offs)), raw(mx.scale))
    assert relative_error(mx.fold().dequantize(), x[:374].double()) < 0.05
    a, b = g8.quantize(x.T, "rowwise"), g8.quantize(x.T[:16], "rowwise")
    scales = a.scale.repeat(4), b.scale.repeat(4)
    sums = g8.compat.scaled_grouped_mm(a.data, b.data.T, *scales, offs, out_dtype=torch.bfloat16)
    assert relative_error(sums[2], x[3:304].double().T @ x[3:304, :16].double()) < 0.05


@pytest.mark.hopper
def test_these_launch_every_kernel(monkeypatch):
    """Blackwell's are left to ctest's test_cutlass."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for recipe in RECIPES.values():
            test_expert_layer(recipe)
            test_quantizers(recipe.name, 70)
        test_training_step("mxfp8", g8.configs()[-1])
        test_a_layer_that_gathers("rowwise", "sm90_64x64")
        test_a_blockwise_gate_of_whole_blocks()
        test_a_frozen_weights_dgrad("rowwise")
        test_mxfp4(3, None)
        test_an_mxfp4_layer(2, None)
        test_decoding("rowwise", 1)
        test_decoding("rowwise", 3)
        test_a_long_call_on_one_rank_of_many(monkeypatch)
        test_layouts()
        test_unaligned_wgrad_bf16()
    launched = {name for event in trace.events() for name in re.findall(r"g8::\w+::(\w+)[<(]", event.name)}
    source = "".join(path.read_text() for path in KERNELS.rglob("*.cu*") if path.parent.name != "sm100")
    assert set(re.findall(r"__global__[^{;]*?(\w+_kernel|grouped_gemm)\(", source)) - launched == set()
