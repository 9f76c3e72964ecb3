"""QuantizedTensor as a container: wrapping, moving and saving."""

import io
from pathlib import Path

import pytest
import torch
from cases import assert_exact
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
    assert q.scale.dtype == torch.float32 and torch.equal(q.scale, scale.float().reshape(logical))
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
