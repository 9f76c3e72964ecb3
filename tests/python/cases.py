"""Inputs that expose faults, and the assertions that go with them."""

import math
from itertools import accumulate

import torch
from reference import BLOCK, FP8, product

import grouped_fp8 as g8

N, K = 128, 256
RAGGED = [1, 15, 17, 33, 127, 129, 257]


def offsets(sizes, device, dtype=torch.int32):
    return torch.tensor(list(accumulate(sizes)), dtype=dtype, device=device)


def ones(sizes, device, n=N, k=K, rows=None):
    """x = 1 and weight g = 2^(g mod 4), in float32, with the exact result. Rows past the groups hold NaN."""
    x = torch.ones(rows or sum(sizes), k, device=device)
    x[sum(sizes) :] = math.nan
    levels = 2.0 ** (torch.arange(len(sizes), device=device) % 4)
    expected = torch.zeros(len(x), n, device=device, dtype=torch.float64)
    expected[: sum(sizes)] = k * levels.repeat_interleave(torch.tensor(sizes, device=device))[:, None]
    return x, levels[:, None, None].expand(-1, n, k).contiguous(), expected


def stepped(shape, recipe, is_weight, device):
    """FP8 ones under scales from 2^-3 to 2^3 that differ by row, block and group, so a misplaced one shows."""
    if recipe == "tensorwise":
        scale_shape = shape[:-2] if is_weight else ()
    elif recipe == "rowwise":
        scale_shape = shape[:-1]
    else:
        rows = math.ceil(shape[-2] / 128) if is_weight and recipe == "blockwise" else shape[-2]
        scale_shape = (*shape[:-2], rows, math.ceil(shape[-1] / BLOCK[recipe]))
    exponents = torch.randint(-3, 4, scale_shape).to(device)
    scale = (exponents + 127).to(torch.uint8) if recipe == "mxfp8" else 2.0**exponents
    return g8.QuantizedTensor(torch.ones(shape, device=device).to(FP8), scale, recipe)


def steps(sizes, recipe, device, n=N, k=K, rows=None):
    x, w = stepped((rows or sum(sizes), k), recipe, False, device), stepped((len(sizes), n, k), recipe, True, device)
    return x, w, product(x, w, sizes)


def random_operands(sizes, recipe, device, n=N, k=K, rows=None, sample=torch.randn):
    x = g8.quantize(sample(rows or sum(sizes), k, device=device), recipe)
    return x, g8.quantize_weight(sample(len(sizes), n, k, device=device), recipe)


def random_mxfp4(shape, device, spread=5):
    """Any of the 16 codes, under scales from 2^-spread to 2^spread that differ in every block."""
    data = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    scale = torch.randint(127 - spread, 128 + spread, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)
    return g8.QuantizedTensor(data.to(device), scale.to(device), "mxfp4")


def varied(*shape, device, dtype=torch.float32):
    """Magnitudes that differ by row and by column, so that a misplaced scale shows."""
    levels = 2.0 ** torch.randint(-3, 4, (*shape[:-1], 1)) * 2.0 ** torch.randint(-3, 4, shape[-1:])
    return (torch.randn(shape) * levels).to(device, dtype)


def linear32(*args, **kwargs):
    return g8.grouped_linear(*args, out_dtype=torch.float32, **kwargs)


def dirty(device, *shape):
    """Leaves freed buffers full of 0xFF for the allocator to hand back."""
    buffers = [torch.full((*shape, 4), 0xFF, dtype=torch.uint8, device=device) for _ in range(4)]
    del buffers


def assert_exact(result, expected):
    torch.testing.assert_close(result.double(), expected.double(), rtol=1e-6, atol=0, equal_nan=True)


def relative_error(result, expected):
    return ((result.double() - expected).norm() / expected.norm()).item()
