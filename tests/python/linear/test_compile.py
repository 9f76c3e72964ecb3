"""torch.compile and the operators' registrations."""

import pytest
import torch
from cases import K, N, assert_exact, offsets, ones, random_operands
from reference import raw
from torch._dynamo.testing import CompileCounterWithBackend

import grouped_fp8 as g8

ops = torch.ops.grouped_fp8


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_one_graph_for_any_rows_and_routing(device, recipe):
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(g8.grouped_linear, fullgraph=True, backend=counter)
    w = g8.quantize_weight(ones([1] * 3, device)[1], recipe)
    for rows in (64, 65, 257, 4096):
        first = int(torch.randint(rows - 2, ()))
        sizes = [first, 0, rows - 2 - first]
        x, _, expected = ones(sizes, device, rows=rows)
        torch._dynamo.mark_dynamic(x, 0)
        assert_exact(compiled(x, w, offsets(sizes, device)), expected)
    assert counter.frame_count == 1


def test_no_tokens(device, recipe):
    x, w, _ = ones([0] * 4, device)
    compiled = torch.compile(g8.grouped_linear, fullgraph=True, backend="aot_eager")
    assert compiled(x, w, offsets([0] * 4, device), recipe=recipe).shape == (0, N)


@pytest.mark.parametrize("dynamic", [False, True])
def test_quantized_tensors_pass_in_and_out(device, recipe, dynamic):
    def layer(x, data, scale, offs, out):
        hidden = g8.quantize(x, g8.Recipe(recipe), activation="swiglu")
        weight = g8.QuantizedTensor(data, scale, recipe)
        g8.grouped_linear(hidden, weight, offs, out=out)
        return hidden, g8.grouped_linear(hidden, weight, sizes=[4, 9]), weight.dequantize()

    x, w = torch.randn(20, 2 * 200, device=device), g8.quantize_weight(torch.randn(2, N, 200, device=device), recipe)
    arguments = (x, w.data, w.scale, offsets([4, 9], device))
    outs = torch.ones(20, N, device=device), torch.ones(20, N, device=device)
    hidden, *rest = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")(*arguments, outs[0])
    wanted, *wanted_rest = layer(*arguments, outs[1])
    assert hidden.recipe == wanted.recipe
    pairs = zip(
        (hidden.data, hidden.scale, outs[0], *rest), (wanted.data, wanted.scale, outs[1], *wanted_rest), strict=True
    )
    for result, expected in pairs:
        assert torch.equal(raw(result), raw(expected))


def test_layout_functions_compile(device):
    def round_trips(x, offs):
        scale = g8.quantize(x, "mxfp8").scale
        restored = g8.from_blocked(g8.to_blocked(scale, offs), scale.shape, offs)
        return g8.unpad_groups(2 * g8.pad_groups(x, offs)[0], offs, 32, x.shape[0]), restored

    x = torch.randn(50, K, device=device, requires_grad=True)
    y, scale = torch.compile(round_trips, fullgraph=True, dynamic=True, backend="aot_eager")(
        x, offsets([20, 30], device)
    )
    assert torch.equal(y, 2 * x) and torch.equal(raw(scale), raw(g8.quantize(x, "mxfp8").scale))
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], torch.full_like(x, 2))


def test_opcheck(device, recipe):
    x, w = random_operands([3, 9], recipe, device, n=130, k=200)
    offs, plain = offsets([3, 9], device), torch.randn(2, 6, 400, device=device)
    gemm = (x.data, w.data, x.scale, w.scale, offs, recipe)
    calls = [
        (ops.grouped_gemm, gemm),
        (ops.grouped_gemm_out, (torch.zeros(12, 130, device=device), *gemm)),
        (ops.quantize, (plain, recipe, "swiglu")),
        (ops.quantize_weight, (plain[..., :200], recipe)),
    ]
    if recipe == "mxfp8":
        calls += [
            (ops.fold, (w.data, w.scale)),
            (ops.quantize, (plain, recipe, None, "floor", True)),
            (ops._repad, (plain.view(12, 400).requires_grad_(), offs, 8, 32, True)),
            (ops._reblock, (x.scale.view(torch.uint8), offs, 1, True, True, 384, 8)),
        ]
    # The schema test compares inputs before and after, which torch cannot do for FP8.
    checks = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    for operator, arguments in calls:
        assert set(torch.library.opcheck(operator, arguments, test_utils=checks).values()) == {"SUCCESS"}
