"""The quantizers. Without an activation they give the same bits as the CUDA kernels."""

import math
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from ... import _core
from ..._formats.gates import ACTIVATIONS, ActivationOptions, Gate, GateFunction
from ..._formats.recipe import FP8
from ..._formats.scales import E8M0_NAN, e8m0_to_float, spread, widen_e2m1
from ..._formats.storage import empty_quantized, round_up
from ..._formats.table import MXFP4, MXFP8, PER_BLOCK, PER_ROW, Format, format_of
from .common import describe
from .groups import row_groups

_E4M3_MAX = 448.0
_E4M3_NAN = 0x7F
# The float32 exponent and mantissa of the largest element: 448 for mxfp8, and 6 for mxfp4.
_LARGEST = {MXFP8: (8, 0x600000), MXFP4: (2, 0x400000)}
_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def _block_maxima(magnitudes: Tensor, block: int) -> Tensor:
    width = round_up(magnitudes.shape[-1], block)
    padded = functional.pad(magnitudes, (0, width - magnitudes.shape[-1]))
    return padded.unflatten(-1, (width // block, block)).amax(-1)


def _amax(x: Tensor, format: Format) -> Tensor:
    """The largest magnitude under each scale."""
    if format.granularity == "tensor":
        return functional.pad(x.abs().flatten(), (0, 1)).amax()  # x may be empty
    if format.granularity == "matrix":
        return x.abs().amax((-2, -1))
    if format.granularity == "row":
        return x.abs().amax(-1)
    if format.granularity == "block":
        amax = _block_maxima(x.abs(), format.block_columns)
        return amax if format.block_rows == 1 else _block_maxima(amax.mT, format.block_rows).mT
    raise format.unsupported("quantize to")


def float_scale(amax: Tensor, limit: float | None = None, limit_tensor: Tensor | None = None) -> Tensor:
    capped = amax if limit is None else amax.fmin(amax.new_full((), limit, dtype=torch.float64).float())
    capped = capped if limit_tensor is None else capped.fmin(limit_tensor)
    # A tensor divisor, because on a GPU torch turns division by a number into a multiplication.
    scale = (capped / amax.new_full((), _E4M3_MAX)).clamp_min(2.0**-126)
    return scale.masked_fill(~amax.isfinite(), torch.nan)


def _mx_scale(amax: Tensor, format: Format, rounding: str | None) -> Tensor:
    bits, (top_exponent, top_mantissa) = amax.view(torch.int32), _LARGEST[format]
    exponent = (bits >> 23) - top_exponent
    if rounding != "floor":
        exponent += (bits & 0x7FFFFF) > top_mantissa
    return exponent.clamp_min(0).masked_fill(~amax.isfinite(), E8M0_NAN).to(torch.uint8).view(torch.float8_e8m0fnu)


def store(results: tuple[Tensor, Tensor], scaled: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    data = scaled.clamp(-_E4M3_MAX, _E4M3_MAX).to(FP8).view(torch.uint8)
    results[0].view(torch.uint8).copy_(data.masked_fill(scaled.isnan(), _E4M3_NAN))
    results[1].copy_(scale)
    return results


def _packed_e2m1(scaled: Tensor) -> Tensor:
    """Rounds to nearest even and saturates. NaN becomes zero, under its block's NaN scale."""
    size, codes = scaled.abs(), (scaled.signbit() & ~scaled.isnan()).to(torch.uint8) << 3
    for below, midpoint in enumerate(_E2M1_MIDPOINTS):
        codes += size >= midpoint if below % 2 else size > midpoint
    return codes[..., 0::2] | codes[..., 1::2] << 4


def _quantized(
    x: Tensor,
    format: Format,
    rounding: str | None,
    folded: bool,
    amax_limit: float | None = None,
    amax_limit_tensor: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if format.element != FP8 and format != MXFP4:
        raise format.unsupported("quantize to")
    amax = _amax(x, format)
    scale = _mx_scale(amax, format, rounding) if format.is_mx else float_scale(amax, amax_limit, amax_limit_tensor)
    scaled = x * spread(scale, x.shape, format).reciprocal()
    results = empty_quantized(x.shape, format, x.device)
    if format == MXFP4:
        return results[0].copy_(_packed_e2m1(scaled)), results[1].copy_(scale)
    store(results, scaled, scale)
    return fold(*results) if folded else results


def quantize(
    x: Tensor,
    recipe: str,
    activation: str | None = None,
    rounding: str | None = None,
    fold: bool = False,
    amax_limit: float | None = None,
    amax_limit_tensor: Tensor | None = None,
    offs: Tensor | None = None,
    sizes: Tensor | None = None,
    gate: str | None = None,
    alpha: float = 1.0,
    limit: float | None = None,
    up_bias: float = 0.0,
) -> tuple[Tensor, Tensor]:
    options = (activation, rounding, fold, amax_limit, *map(describe, (amax_limit_tensor, offs, sizes)))
    _core.check_quantize(describe(x), False, recipe, *options, gate, alpha, limit, up_bias)
    x = _activated(x, offs, sizes, (activation, gate, alpha, limit, up_bias))
    return _quantized(x, format_of(recipe, False), rounding, fold, amax_limit, amax_limit_tensor)


def quantize_gated(
    hidden: Tensor, offs: Tensor | None, sizes: Tensor | None, *activation: Any
) -> tuple[Tensor, Tensor]:
    return _quantized(_activated(hidden, offs, sizes, activation).bfloat16().float(), PER_BLOCK, None, False)


def _activated(x: Tensor, offs: Tensor | None, sizes: Tensor | None, options: ActivationOptions) -> Tensor:
    """In float32, and zero outside the groups."""
    activation, gate, alpha, limit, up_bias = options
    x = x.float()
    if gate is not None:
        function = cast(GateFunction, activation)
        x = Gate(function, alpha=alpha, limit=limit, up_bias=up_bias, interleaved=gate == "interleaved")(x)
    elif activation is not None:
        x = ACTIVATIONS[activation](x)
    if offs is not None or sizes is not None:
        is_used = row_groups("quantize", x, offs, sizes).locate(math.prod(x.shape[:-1]))[2]
        x = x.where(is_used.view(*x.shape[:-1], 1), 0)
    return x


def quantize_weight(w: Tensor, recipe: str, rounding: str | None = None, fold: bool = False) -> tuple[Tensor, Tensor]:
    _core.check_quantize(describe(w), True, recipe, None, rounding, fold, None, None, None, None, None, 1, None, 0)
    return _quantized(w.float(), format_of(recipe, True), rounding, fold)


def widen(data: Tensor) -> Tensor:
    _core.check_e2m1(describe(data))
    return widen_e2m1(data).contiguous()


def fold(data: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    _core.check_fold(describe(data), describe(scale))
    row_scale = e8m0_to_float(scale.view(torch.uint8).amax(-1))
    shift = spread(scale, data.shape, MXFP8) / row_scale[..., None]
    return store(empty_quantized(data.shape, PER_ROW, data.device), data.float() * shift, row_scale)
