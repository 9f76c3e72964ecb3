"""One small call for each family of kernels. `make sanitize` runs these under compute-sanitizer."""

import re
from pathlib import Path

import pytest
import torch
from cases import offsets, relative_error
from reference import product, raw
from torch.profiler import ProfilerActivity, profile

import grouped_fp8 as g8

pytestmark = pytest.mark.gpu
SIZES = [0, 3, 301, 70]
RECIPES = {
    "rowwise": g8.Recipe("rowwise"),
    "fast": g8.Recipe("tensorwise", fast_accum=True, wgrad_bf16=True),
    "blockwise": g8.Recipe("blockwise"),
    "mxfp8": g8.Recipe("mxfp8"),
}
KERNELS = Path(__file__).parents[3] / "csrc" / "kernels"


def randn(*shape):
    return torch.randn(*shape, device="cuda").bfloat16()


@pytest.mark.sanitized
@pytest.mark.parametrize("config", g8.configs())
@pytest.mark.parametrize("name", RECIPES)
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
    x, w_up, w_down, bias = (randn(*shape).requires_grad_() for shape in [(9, 40), (3, 48, 40), (3, 40, 24), (3, 48)])
    ids, weights = torch.randint(-1, 3, (9, 2), device="cuda"), randn(9, 2).requires_grad_()
    y = g8.moe(x, w_up, w_down, ids, weights, recipe=recipe, bias_up=bias)
    y.backward(y.detach())
    assert all(each.grad.isfinite().all() for each in (x, w_up, w_down, bias, weights))
    with torch.no_grad():
        many = g8.moe(
            x.repeat(500, 1), w_up, w_down, ids.repeat(500, 1), weights.repeat(500, 1), recipe=recipe, bias_up=bias
        )
    assert relative_error(many[-9:], y.double()) < 0.1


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


def test_these_launch_every_kernel():
    """Blackwell's are left to ctest's test_stock."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for recipe in RECIPES.values():
            test_expert_layer(recipe)
            test_quantizers(recipe.name, 70)
        test_training_step("mxfp8", g8.configs()[-1])
        test_layouts()
    launched = {name for event in trace.events() for name in re.findall(r"g8::\w+::(\w+)[<(]", event.name)}
    source = "".join(path.read_text() for path in KERNELS.glob("*/*.cu*") if path.parent.name != "sm100")
    assert set(re.findall(r"__global__[^{;]*?(\w+_kernel|grouped_gemm)\(", source)) - launched == set()
