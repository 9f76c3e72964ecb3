"""What lies between the layer's steps: float16's range, and autocast."""

import pytest
import torch
from cases import relative_error
from layers import RECIPES, biases, expected, expected_rows, problem
from reference import ACTIVATIONS

import grouped_fp8 as g8

WITH_MXFP4 = RECIPES | {"mxfp4": g8.Recipe("mxfp4")}
FORMS = ["joined", "pair", "callable"]


def in_form(form, w_up):
    return (w_up.chunk(2, 1) if form == "pair" else w_up), ACTIVATIONS["swiglu"] if form == "callable" else "swiglu"


def large_picks(device, tokens):
    """Each pick is 98304, which float16 cannot hold, and weighs an eighth."""
    values = [((tokens, 128), 8), ((2, 256, 128), 1 / 32), ((2, 128, 128), 0.75), ((tokens, 1), 0.125)]
    return [torch.full(shape, value, device=device, dtype=torch.float16) for shape, value in values]


@pytest.mark.parametrize("records", [False, True])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("tokens", [1, 1100])
@pytest.mark.parametrize("name", ["tensorwise", "rowwise", "blockwise", "mxfp8", "mxfp4"])
def test_a_pick_is_weighted_before_it_is_rounded_to_float16(device, name, tokens, form, records):
    x, w_up, w_down, weights = large_picks(device, tokens)
    w_up, activation = in_form(form, w_up)
    ids, bias = torch.arange(tokens, device=device)[:, None] % 2, w_down.new_full((2, 128), 512)
    options = {"recipe": WITH_MXFP4[name], "activation": activation, "bias_down": bias}
    x.requires_grad_(records)
    for out in [None] if records else [None, torch.empty_like(x)]:
        assert (g8.moe(x, w_up, w_down, ids, weights, out=out, **options) == 12288 + 64).all()
        rows = g8.experts(x, w_up, w_down, [0, tokens], row_weights=weights[:, 0], out=out, **options)
        assert (rows == 12288 + 64).all()


@pytest.mark.parametrize("form", FORMS)
def test_a_weighted_inputs_gradient_is_weighted_before_it_is_rounded(device, form):
    x, w_up, w_down, weights = large_picks(device, 3)
    ids, (up, activation) = torch.zeros_like(weights, dtype=torch.int32), in_form(form, w_up)
    y = g8.moe(x.requires_grad_(), up, w_down, ids, weights, weight_input=True, activation=activation)
    wanted = expected(x, w_up, w_down, ids, weights, weight_input=True)
    (dx,), (exact,) = (torch.autograd.grad(each, x, torch.full_like(each, 32)) for each in (y, wanted))
    assert exact.min() > 65504 / 8 and relative_error(dx, exact) < 0.05


@pytest.mark.sanitized
@pytest.mark.parametrize("tokens", [3, 700])
@pytest.mark.parametrize("name", WITH_MXFP4)
def test_each_row_gets_its_own_weight(target, name, tokens):
    x, w_up, w_down, ids, weights = problem(target, tokens, hidden=192, inner=160, dtype=torch.float16)
    options = {"recipe": WITH_MXFP4[name], **biases(w_up, w_down)}
    slots = x.repeat_interleave(3, 0), w_up, w_down, ids.view(-1, 1), torch.ones_like(weights).view(-1, 1)
    picks = g8.moe(*slots, **options).view(tokens, 3, -1).double()
    assert relative_error(g8.moe(x, w_up, w_down, ids, weights, **options), (picks * weights[..., None]).sum(1)) < 2e-3
    for dtype in (torch.bfloat16, torch.float32):
        rows, sizes = x.to(dtype), [tokens // 2, 0, 1, tokens // 3, 0]
        plain = g8.experts(rows, w_up, w_down, sizes=sizes, **options).double()
        weighted = g8.experts(rows, w_up, w_down, sizes=sizes, row_weights=weights[:, 0], **options)
        assert relative_error(weighted, plain * weights[:, :1]) < torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("weight_input", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_autocast_narrows_the_steps_and_not_the_result(device, form, weight_input, dtype):
    x, w_up, w_down, ids, weights = problem(device)
    x = x.to(dtype).float()
    (up, activation), leaves = in_form(form, w_up), [each.requires_grad_() for each in (x, w_down, weights)]
    options, offs, saved = {"activation": activation, "weight_input": weight_input}, [9, 9, 30, 31, 70], []

    def layers(x):
        rows = g8.experts(x, up, w_down, offs, activation=activation)
        return g8.moe(x, up, w_down, ids, weights, **options), rows

    with torch.autocast(device, dtype):
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda each: each):
            results = layers(x)
        with torch.no_grad():
            assert all(map(torch.equal, layers(x), results))
    assert {each.dtype for each in saved if each.shape == (210, 272) or each.shape == (210, 136)} == {dtype}
    for y, narrow in zip(results, layers(x.to(dtype)), strict=True):
        assert y.dtype == torch.float32 and torch.equal(y.to(dtype), narrow)

    wanted = expected(x, w_up, w_down, ids, weights, weight_input=weight_input)
    wanted = wanted + expected_rows(x, w_up, w_down, [9, 0, 21, 1, 39])
    pairs = zip(
        torch.autograd.grad(sum(results), leaves, x), torch.autograd.grad(wanted, leaves, x.double()), strict=True
    )
    assert all(ours.dtype == torch.float32 and relative_error(ours, exact) < 0.09 for ours, exact in pairs)
