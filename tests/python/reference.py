"""Expected values, worked out from the format definitions in float64. Nothing here calls the package's arithmetic."""

import math
from itertools import accumulate

import numpy as np
import torch
from torch.nn import functional

import grouped_fp8 as g8

FP8 = torch.float8_e4m3fn
BLOCK = {"blockwise": 128, "mxfp8": 32, "mxfp4": 32}


def _gpt_oss(x):
    gate, up = x[..., 0::2].clamp(max=7), x[..., 1::2].clamp(-7, 7)
    return gate / (1 + torch.exp(-1.702 * gate)) * (up + 1)


ACTIVATIONS = {
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x) ** 2,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "swiglu": lambda x: functional.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
    "geglu": lambda x: functional.gelu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
    "gpt_oss": _gpt_oss,
}


GATE_FUNCTIONS = {
    "gelu": lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: x * (x > 0),
}


def activated(x, activation):
    """By a name, by the fields of a Gate, or by a function."""
    if isinstance(activation, str):
        return ACTIVATIONS[activation](x)
    if not isinstance(activation, g8.Gate):
        return activation(x)
    gate, up = (x[..., 0::2], x[..., 1::2]) if activation.interleaved else x.chunk(2, -1)
    limit = activation.limit or math.inf
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + activation.up_bias
    if activation.function == "silu":
        return gate * torch.sigmoid(activation.alpha * gate) * up
    return GATE_FUNCTIONS[activation.function](gate) * up


def _e4m3_value(byte):
    exponent, mantissa = byte >> 3 & 15, byte & 7
    magnitude = (8 + mantissa) * 2.0 ** (exponent - 10) if exponent else mantissa * 2.0**-9
    return math.nan if byte & 127 == 127 else -magnitude if byte & 128 else magnitude


E4M3 = torch.tensor([_e4m3_value(byte) for byte in range(256)], dtype=torch.float64)
E2M1 = torch.tensor([sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], dtype=torch.float64)
E8M0 = torch.tensor([2.0 ** (byte - 127) for byte in range(255)] + [math.nan], dtype=torch.float64)


def raw(tensor):
    """The bit patterns, on the CPU."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]).cpu()


def values(q):
    """What a QuantizedTensor stands for."""
    name, codes = q.recipe.name, q.data.view(torch.uint8).long()
    if name == "mxfp4":
        data = E2M1.to(q.device)[torch.stack([codes % 16, codes // 16], -1).flatten(-2)]
    else:
        data = E4M3.to(q.device)[codes]
    scale = E8M0.to(q.device)[q.scale.view(torch.uint8).long()] if name.startswith("mx") else q.scale.double()
    if name not in BLOCK:
        return data * scale[(..., *[None] * (data.ndim - scale.ndim))]
    scale = scale[..., torch.arange(data.shape[-1], device=q.device) // BLOCK[name]]
    if scale.shape != data.shape:
        scale = scale[..., torch.arange(data.shape[-2], device=q.device) // 128, :]
    return data * scale


def product(x, w, sizes, bias=None):
    """The stacked product of float64 or quantized operands, zero past the last group."""
    x, w = (values(t) if isinstance(t, g8.QuantizedTensor) else t.double() for t in (x, w))
    result = x.new_zeros(x.shape[0], w.shape[1])
    for group, (size, end) in enumerate(zip(sizes, accumulate(sizes), strict=True)):
        if size:
            result[end - size : end] = x[end - size : end] @ w[group].T + (0 if bias is None else bias[group].double())
    return result


def _nearest(scaled, grid):
    """The index of each magnitude's nearest in the grid. Ties go to even, and larger values saturate."""
    magnitude = np.minimum(np.abs(scaled.astype(np.float64)), grid[-1])
    above = np.clip(np.searchsorted(grid, magnitude), 1, len(grid) - 1)
    midpoint = (grid[above - 1] + grid[above]) / 2
    return np.where((magnitude > midpoint) | ((magnitude == midpoint) & (above % 2 == 0)), above, above - 1)


def _encode_e4m3(scaled):
    byte = _nearest(scaled, E4M3[:127].numpy()) | np.signbit(scaled) << 7
    return np.where(np.isnan(scaled), 0x7F, byte).astype(np.uint8)


def _quantized_mxfp4(w, rounding):
    """By the OCP MX specification, whose scale is "floor". "rceil" is the least under which nothing saturates."""
    blocks = w.astype(np.float64).reshape(*w.shape[:-1], -1, 32)
    amax = np.abs(blocks).max(-1)
    exponent = np.floor(np.log2(amax)) - 2 if rounding == "floor" else np.ceil(np.log2(amax / 6))
    exponent = np.where(np.isfinite(amax), np.maximum(exponent, -127), np.nan)
    scaled = (blocks / np.exp2(exponent)[..., None]).reshape(w.shape)
    codes = np.where(np.isnan(scaled), 0, _nearest(scaled, E2M1[:8].numpy()) + 8 * np.signbit(scaled))
    parts = codes[..., 0::2] + 16 * codes[..., 1::2], np.nan_to_num(exponent + 127, nan=255)
    return tuple(torch.from_numpy(part.astype(np.uint8)) for part in parts)


def _block_max(magnitudes, block, axis):
    maxima = np.maximum.reduceat(magnitudes, np.arange(0, magnitudes.shape[axis], block), axis)
    return maxima, lambda scale: np.take(scale, np.arange(magnitudes.shape[axis]) // block, axis)


def quantized(x, recipe, is_weight=False, rounding=None, amax_limit=np.inf):
    """The data bytes and the scale (float32, or e8m0 bytes) that docs/recipes.md defines."""
    x = x.detach().float().cpu().numpy()
    with np.errstate(all="ignore"):
        if recipe == "mxfp4":
            return _quantized_mxfp4(x, rounding) if is_weight else quantized(torch.from_numpy(x), "rowwise")
        if recipe in BLOCK:
            amax, along_k = _block_max(np.abs(x), BLOCK[recipe], -1)
            spreads = [along_k]
            if recipe == "blockwise" and is_weight:
                amax, along_n = _block_max(amax, 128, -2)
                spreads.append(along_n)
        else:
            amax = np.abs(x).max(-1 if recipe == "rowwise" else (-2, -1) if is_weight else None)
            spreads = [lambda scale: np.reshape(scale, np.shape(scale) + (1,) * (x.ndim - np.ndim(scale)))]
        if recipe == "mxfp8":
            bits = amax.view(np.int32)
            byte = np.maximum(0, (bits >> 23) - 8 + ((bits & 0x7FFFFF > 0x600000) & (rounding != "floor")))
            scale = np.where(np.isfinite(amax), byte, 255).astype(np.uint8)
            factor = np.where(np.isfinite(amax), np.exp2(127.0 - byte), np.nan).astype(np.float32)
        else:
            scale = np.maximum(np.minimum(amax, np.float32(amax_limit)) / np.float32(448), np.float32(2.0**-126))
            scale = np.where(np.isfinite(amax), scale, np.float32("nan"))
            factor = np.float32(1) / scale
        for spread in spreads:
            factor = spread(factor)
        return torch.from_numpy(_encode_e4m3(x * factor)), torch.from_numpy(scale)


def folded(q):
    """The data bytes and row scales of a folded mxfp8 tensor."""
    row_scale = E8M0[raw(q.scale).amax(-1).long()]
    return torch.from_numpy(_encode_e4m3((values(q).cpu() / row_scale[..., None]).numpy())), row_scale.float()


def wrapped(data, scale, name, is_weight):
    """What `quantized` gives, as a QuantizedTensor."""
    if name != "mxfp4":
        return g8.QuantizedTensor(data.view(FP8), scale, name)
    return g8.QuantizedTensor(data, scale, name) if is_weight else wrapped(data, scale, "rowwise", False)


def rounded(x, recipe, is_weight=False):
    """x after quantization along its last dimension."""
    q = wrapped(*quantized(x, recipe.name, is_weight, recipe.rounding), recipe.name, is_weight)
    if recipe.fold:
        data, scale = folded(q)
        q = g8.QuantizedTensor(data.view(FP8), scale, "rowwise")
    return values(q).to(x.device)
