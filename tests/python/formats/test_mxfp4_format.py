"""MXFP4 weights: the quantizer, and the tensor that holds them."""

import io
import math

import pytest
import reference
import torch
from cases import random_mxfp4, varied
from reference import E2M1, raw, values

import grouped_fp8 as g8


def awkward_weights(dtype):
    """Every tie and its neighbours, in blocks whose maxima lie on both sides of each rounding's limit."""
    ties = torch.tensor([0.0, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0]).to(dtype)
    near = [ties.nextafter(torch.tensor(limit, dtype=dtype)) for limit in (0, 9)]
    block = torch.cat([ties, *near, -ties])
    tops = [4.0, 5.5, 6.0, 6.03125, 7.96875]
    w = torch.stack([block.index_fill(0, torch.tensor(8), top) for top in tops]).flatten()
    limits = torch.finfo(dtype)
    return torch.stack([w, -w / 64, w * 512, w * limits.tiny, w / 8 * limits.max, w * 0])


@pytest.mark.parametrize("rounding", [None, "rceil", "floor"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_quantizer_has_the_reference_bits(device, dtype, rounding):
    broken = varied(3, 96, device="cpu", dtype=dtype)
    broken[0, 5], broken[1, 40], broken[2, 95] = math.nan, math.inf, -math.inf
    for w in (awkward_weights(dtype), broken, varied(3, 37, 2880, device="cpu", dtype=dtype)):
        data, scale = reference.quantized(w, "mxfp4", True, rounding)
        for given in (w.to(device), w.to(device).mT.contiguous().mT):
            q = g8.quantize_weight(given, g8.Recipe("mxfp4", rounding=rounding))
            assert q.shape == w.shape and q.data.is_contiguous() and q.scale.is_contiguous()
            assert torch.equal(raw(q.data), data) and torch.equal(raw(q.scale), scale)


@pytest.mark.parametrize("rounding", ["rceil", "floor"])
def test_the_quantizer_agrees_with_torchao(device, rounding):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    w = torch.cat([varied(300, 160, device="cpu", dtype=torch.bfloat16), awkward_weights(torch.bfloat16)[:3]])
    scale, data = mx.to_mx(w, torch.float4_e2m1fn_x2, 32, mx.ScaleCalculationMode[rounding.upper()])
    q = g8.quantize_weight(w.to(device), g8.Recipe("mxfp4", rounding=rounding))
    assert torch.equal(raw(q.scale), raw(scale).view(q.scale.shape)) and torch.equal(raw(q.data), raw(data))


def test_the_even_element_is_in_the_low_half(device):
    data = (torch.arange(16) + 16 * torch.arange(15, -1, -1)).to(device, torch.uint8)[None]
    q = g8.QuantizedTensor(data, torch.tensor([[128]], dtype=torch.uint8, device=device), "mxfp4")
    assert torch.equal(q.dequantize(torch.float64).cpu(), 2 * torch.stack([E2M1, E2M1.flip(0)], 1).view(1, 32))


def test_a_checkpoints_tensors_are_not_copied(device):
    w = random_mxfp4((2, 5, 96), device)
    q = g8.QuantizedTensor(w.data.view(torch.float4_e2m1fn_x2), w.scale.view(torch.uint8), "mxfp4")
    assert (q.data.data_ptr(), q.scale.data_ptr()) == (w.data.data_ptr(), w.scale.data_ptr())
    assert (q.shape, q.data.dtype, q.scale.dtype) == ((2, 5, 96), torch.uint8, torch.float8_e8m0fnu)


def test_dequantize_move_and_save(device):
    q = random_mxfp4((2, 5, 96), "cpu", 120)
    q.scale.view(torch.uint8)[0, 0] = torch.tensor([0, 255, 254])
    file = io.BytesIO()
    torch.save(q.to(device), file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert loaded.recipe == q.recipe and loaded.device.type == device and q.to("meta").shape == q.shape
    torch.testing.assert_close(loaded.dequantize(torch.float64).cpu(), values(q), rtol=0, atol=0, equal_nan=True)


def test_activations_are_rowwise(device):
    x = varied(5, 70, device=device)
    q, rowwise = g8.quantize(x, g8.Recipe("mxfp4", rounding="floor")), g8.quantize(x, "rowwise")
    assert q.recipe == rowwise.recipe and torch.equal(values(q), values(rowwise))


def _bytes(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


REFUSALS = {
    r"multiple of 32, got w of shape \[4, 48\]": lambda: g8.quantize_weight(torch.ones(4, 48), "mxfp4"),
    "multiple of 32, got 48": lambda: torch.ops.grouped_fp8.quantize_weight(torch.ones(4, 48), "mxfp4"),
    r"multiple of 32, got elements of shape \[4, 48\]": lambda: g8.QuantizedTensor(
        _bytes(4, 24), _bytes(4, 2), "mxfp4"
    ),
    r"must have shape \[4, 2\], got \[4\]": lambda: g8.QuantizedTensor(_bytes(4, 32), _bytes(4), "mxfp4"),
    "uint8 or torch.float4_e2m1fn_x2": lambda: g8.QuantizedTensor(_bytes(4, 16).char(), _bytes(4, 1), "mxfp4"),
    "float8_e8m0fnu or uint8": lambda: g8.QuantizedTensor(_bytes(4, 16), torch.ones(4, 1), "mxfp4"),
    r"flatten\(-2\)": lambda: g8.QuantizedTensor(_bytes(2, 4, 3, 16), _bytes(2, 4, 3), "mxfp4"),
    "needs an mxfp8 tensor, got mxfp4": lambda: random_mxfp4((4, 32), "cpu").fold(),
    "fold applies to mxfp8 only": lambda: g8.Recipe("mxfp4", fold=True),
    "fast_accum needs one scale a row": lambda: g8.Recipe("mxfp4", fast_accum=True),
    "wgrad_bf16 needs trainable weights": lambda: g8.Recipe("mxfp4", wgrad_bf16=True),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSALS[message]()
