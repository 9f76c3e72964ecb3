"""QuantizedTensor as a container: wrapping, moving and saving."""

import io
from pathlib import Path

import pytest
import torch
from cases import assert_exact
from layers import problem
from reference import FP8, raw, values

import grouped_fp8 as g8

DATA = torch.randn(3, 5, 40, generator=torch.Generator().manual_seed(0)).to(FP8)


@pytest.mark.parametrize(
    ("recipe", "held", "logical"),
    [
        ("rowwise", (3, 5, 1), (3, 5)),
        ("rowwise", (3, 1, 5), (3, 5)),
        ("tensorwise", (3, 1, 1), (3,)),
        ("tensorwise", (1,), ()),
        ("blockwise", (3, 1, 1), (3, 1, 1)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_scales_as_people_hold_them(recipe, held, logical, dtype):
    scale = torch.rand(held).to(dtype)
    q = g8.QuantizedTensor(DATA, scale, recipe)
    assert q.data is DATA and q.shape == DATA.shape and q.recipe == g8.Recipe(recipe)
    assert q.scale.data_ptr() == scale.data_ptr() and torch.equal(q.scale, scale.reshape(logical))
    x = torch.eye(40).expand(3, 40, 40)
    assert_exact(g8.grouped_linear(x, q), values(q).mT)


def test_dequantize(device, recipe):
    x = torch.randn(2, 130, 200, device=device)
    for q in (g8.quantize(x, recipe), g8.quantize_weight(x, recipe)):
        assert torch.equal(q.dequantize(), values(q).float())
        assert torch.equal(q.dequantize(torch.float64), values(q))
        assert q.dequantize(torch.bfloat16).dtype == torch.bfloat16


def test_moving_keeps_the_fast_layout(device, recipe):
    for quantizer in (g8.quantize, g8.quantize_weight):
        x = torch.randn(2, 130, 200)
        moved, native = quantizer(x, recipe).to(device), quantizer(x.to(device), recipe)
        assert (moved.data.stride(), moved.scale.stride()) == (native.data.stride(), native.scale.stride())
        assert torch.equal(values(moved), values(native))


def test_default_torch_load(device, recipe):
    options = g8.Recipe(recipe, rounding="floor" if recipe == "mxfp8" else None, alignment=64)
    q, file = g8.quantize_weight(torch.randn(2, 130, 200, device=device), options), io.BytesIO()
    torch.save({"weight": q, "recipe": options}, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert loaded["weight"].recipe == loaded["recipe"] == options
    assert loaded["weight"].data.stride() == q.data.stride()
    assert torch.equal(raw(loaded["weight"].data), raw(q.data)) and torch.equal(
        raw(loaded["weight"].scale), raw(q.scale)
    )


def test_saved_format_1_still_opens(recipe):
    """The file holds each recipe's quantization of the weight below, which is exact in all of them."""
    q = torch.load(Path(__file__).with_name("saved_format_1.pt"))[recipe]
    assert q.recipe == g8.Recipe(recipe)
    assert torch.equal(q.dequantize(), torch.tensor([448.0, -3.0, 0.5]).repeat(2, 2, 12))


def test_a_newer_format_is_refused():
    q = g8.quantize(torch.ones(2, 4), "rowwise")
    with pytest.raises(ValueError, match="got 2; upgrade"):
        q.__setstate__(q.__getstate__() | {"format": 2})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["tensorwise", "rowwise", "blockwise"])
def test_scales_written_in_place_are_seen(device, name, dtype):
    x, w_up, w_down, ids, weights = problem(device)
    made = [g8.quantize(x, name), *(g8.quantize_weight(w, name) for w in (w_up, w_down))]
    scales = [q.scale.to(dtype) for q in made]
    held = [g8.QuantizedTensor(q.data, scale, name) for q, scale in zip(made, scales, strict=True)]
    offs = torch.tensor([9, 9, 30, 31, 70], device=device)

    def results(q, up, down):
        plain = x.detach().requires_grad_()
        return (
            g8.moe(q, up, down, ids, weights),
            g8.experts(q, up, down, offs),
            g8.grouped_linear(q, up, offs),
            *torch.autograd.grad(g8.moe(plain, up, down, ids, weights), plain, x),
            up.dequantize(),
        )

    before, captured = results(*held), None
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = results(*held)
    for scale in scales:
        scale.data.mul_(torch.rand_like(scale) + 1)
    wanted = results(*(g8.QuantizedTensor(q.data, q.scale.float().clone(), name) for q in held))
    assert all(map(torch.equal, results(*held), wanted)) and not any(map(torch.equal, before, wanted))
    if captured:
        graph.replay()
        assert all(map(torch.equal, captured, wanted))


@pytest.mark.parametrize("shape", [(100,), (3, 100), (2, 3, 100)])
def test_can_fold_bounds_what_folding_moves(device, shape):
    data = (100 * torch.randn(shape, device=device)).clamp(-448, 448).to(torch.float8_e4m3fn)
    data.view(torch.uint8)[..., ::32] = 0x7E  # each block has a 448, as a quantizer's nearly does
    exponents = torch.full((*shape[:-1], 4), 120, dtype=torch.uint8, device=device)
    q, last_row = g8.QuantizedTensor(data, exponents, "mxfp8"), exponents.view(-1, 4)[-1]
    last_row[3] = 112
    assert q.can_fold() is True
    assert (values(q.fold()) - values(q))[..., 96:].abs().max() <= 2**-10 * 448 * 2.0 ** (112 - 127)
    last_row[3] = 111
    assert q.can_fold() is False
    data.view(torch.uint8).view(-1, 100)[-1, 96:] = 0x80  # zeros lose nothing
    assert q.can_fold()
    last_row[3] = 129  # but their scale still becomes the row's
    assert not q.can_fold()
    with pytest.raises(ValueError, match="can_fold: needs an mxfp8 tensor, got rowwise"):
        q.fold().can_fold()
