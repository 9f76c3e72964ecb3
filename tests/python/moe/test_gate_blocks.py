"""The blockwise backward pass of a gate in one kernel, and the transposing quantizer that shares its code."""

import math

import pytest
import torch
from cases import offsets, relative_error, varied
from draws import spread
from layers import GATES, RECIPES, expected, problem, tolerance
from reference import raw
from torch.utils._python_dispatch import TorchDispatchMode

import grouped_fp8 as g8

pytestmark = pytest.mark.sanitized
ops, BLOCKWISE = torch.ops.grouped_fp8, RECIPES["blockwise"]
SIZES = [130, 0, 1, 128, 77]


class FusedCalls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += operator is ops._gate_backward_blockwise.default
        return operator(*args, **kwargs or {})


def gradients(y, leaves, dy, is_fused):
    with FusedCalls() as calls:
        result = torch.autograd.grad(y, leaves, dy)
    assert calls.count == is_fused
    return result


@pytest.mark.parametrize("picks", [1, 4])
@pytest.mark.parametrize("activation", ["swiglu", "geglu", "gpt_oss", *GATES], ids=str)
def test_against_float64(device, activation, picks):
    inputs = problem(device, 300, picks=picks, inner=256, dtype=torch.bfloat16)
    inputs[0].mul_(3)
    leaves, dy = [each.requires_grad_() for each in inputs if each.is_floating_point()], torch.randn_like(inputs[0])
    ours = gradients(g8.moe(*inputs, recipe=BLOCKWISE, activation=activation), leaves, dy, True)
    reference = expected(*inputs, BLOCKWISE, activation, hidden_dtype=torch.bfloat16)
    for found, wanted in zip(ours, torch.autograd.grad(reference, leaves, dy.double()), strict=True):
        assert relative_error(found, wanted) < max(2 * tolerance(device), 6e-3)
        assert abs((found.double() * wanted).sum() / wanted.double().square().sum() - 1) < 4e-3


@pytest.mark.parametrize("layout", ["offs", "masked"])
@pytest.mark.parametrize("trains_x", [False, True])
@pytest.mark.parametrize("activation", ["swiglu", "gpt_oss"])
def test_it_gives_the_bits_of_separate_steps(device, activation, trains_x, layout):
    """A bias that is trained makes the layer take those steps."""
    rows, w_up, w_down, _, weights = problem(device, sum(SIZES), picks=1, inner=384, dtype=torch.bfloat16)
    sizes = torch.tensor(SIZES, device=device)
    used, groups = torch.arange(400, device=device) < sum(SIZES), {"offs": offsets(SIZES, device)}
    if layout == "masked":
        used, groups = torch.arange(140, device=device) < sizes[:, None], {"sizes": sizes}
    dy = torch.randn_like(rows)
    dy[130, 0] = math.inf  # in the group of one row
    rows, weights, dy = (spread(each, used, math.nan) for each in (rows, weights, dy))
    leaves = [each.requires_grad_() for each in (weights, w_up, w_down, rows)[: 3 + trains_x]]
    results = []
    for is_fused in (True, False):
        bias = torch.zeros_like(w_up[..., 0], requires_grad=not is_fused)
        options = {"recipe": BLOCKWISE, "activation": activation, "bias_up": bias, "row_weights": weights[..., 0]}
        y = g8.experts(rows, w_up, w_down, **groups, **options)
        results.append(gradients(y, leaves + [bias] * (not is_fused), dy, is_fused)[: len(leaves)])
    (dots, *fused), (wanted_dots, *steps) = results
    torch.testing.assert_close(dots, wanted_dots, rtol=1e-4, atol=1e-4, equal_nan=True)
    torch.testing.assert_close(fused, steps, rtol=0, atol=0, equal_nan=True)
    assert fused[0].isnan().flatten(1).any(1).tolist() == [False, False, True, False, False]


def test_it_compiles_and_takes_gate_and_up_apart(device):
    x, w_up, w_down, ids, weights = inputs = problem(device, inner=128, dtype=torch.bfloat16)
    leaves, dy = [each.requires_grad_() for each in (x, w_up, w_down)], torch.randn_like(x)
    wanted = gradients(g8.moe(*inputs, recipe=BLOCKWISE), leaves, dy, True)
    apart = g8.moe(x, w_up.chunk(2, 1), w_down, ids, weights, recipe=BLOCKWISE)
    assert all(relative_error(*pair) < 1e-3 for pair in zip(gradients(apart, leaves, dy, True), wanted, strict=True))
    torch.compiler.reset()
    compiled = torch.compile(lambda *inputs: g8.moe(*inputs, recipe=BLOCKWISE), fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, torch.autograd.grad(compiled(*inputs), leaves, dy), wanted))


@pytest.mark.gpu
@pytest.mark.parametrize("is_weight", [False, True])
@pytest.mark.parametrize("gathers", [False, True])
@pytest.mark.parametrize("columns", [3, 128, 301])
def test_transposed_blocks_have_the_bits_of_the_cpus(columns, gathers, is_weight):
    """The storage ends with the last row, so the sanitizer sees a read past that."""
    source, offs = varied(sum(SIZES), 304, device="cpu", dtype=torch.bfloat16), offsets(SIZES, "cpu")
    index = torch.randint(len(source), (len(source),), dtype=torch.int32)
    results = []
    for device in ("cpu", "cuda"):
        x = torch.empty_strided((len(source), columns), (304, 1), dtype=source.dtype, device=device)
        x.copy_(source[:, :columns])
        extents = ops._group_extents(x, offs.to(device), None, 128)
        options = ("blockwise", None, False, 128, 640, is_weight, False, None, None, None)
        results.append(ops._quantize_transposed(x, extents, *options, index.to(device) if gathers else None)[2:])
    assert all(torch.equal(raw(cpu), raw(gpu).cpu()) for cpu, gpu in zip(*results, strict=True))
