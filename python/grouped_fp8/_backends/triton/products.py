"""Multiplying one stage of the two operands, on the plain or the block-scaled instructions of the tensor cores."""

import triton
import triton.language as tl

from .elements import MX_BLOCK, e2m1_as_e4m3, from_e2m1, from_e4m3, times_mx_scales

_UNIT_EXPONENT = tl.constexpr(127)


@triton.jit
def along(factors: tl.tensor, IS_FIRST: tl.constexpr) -> tl.tensor:
    if IS_FIRST:
        return factors[:, None]
    else:
        return factors[None, :]


@triton.jit
def _unit_scales(data: tl.tensor) -> tl.tensor:
    return tl.full((data.shape[0], data.shape[1] // MX_BLOCK), _UNIT_EXPONENT, tl.uint8)


@triton.jit
def dot(x: tl.tensor, w: tl.tensor, acc: tl.tensor, WEIGHTS_FIRST: tl.constexpr) -> tl.tensor:
    if WEIGHTS_FIRST:
        return tl.dot(w, x.T, acc)
    else:
        return tl.dot(x, w.T, acc)


@triton.jit
def _scaled_dot(
    x: tl.tensor,
    x_bytes: tl.tensor,
    w: tl.tensor,
    w_bytes: tl.tensor,
    acc: tl.tensor,
    W_FORMAT: tl.constexpr,
    WEIGHTS_FIRST: tl.constexpr,
) -> tl.tensor:
    if WEIGHTS_FIRST:
        return tl.dot_scaled(w, w_bytes, W_FORMAT, x.T, x_bytes, "e4m3", acc)
    else:
        return tl.dot_scaled(x, x_bytes, "e4m3", w.T, w_bytes, W_FORMAT, acc)


@triton.jit
def fp8_dot(x: tl.tensor, w: tl.tensor, acc: tl.tensor, FORM: tl.constexpr, WEIGHTS_FIRST: tl.constexpr) -> tl.tensor:
    if FORM == "plain":
        return dot(from_e4m3(x), from_e4m3(w), acc, WEIGHTS_FIRST)
    else:
        return _scaled_dot(x, _unit_scales(x), w, _unit_scales(w), acc, "e4m3", WEIGHTS_FIRST)


@triton.jit
def mxfp8_dot(
    x: tl.tensor,
    x_bytes: tl.tensor,
    w: tl.tensor,
    w_bytes: tl.tensor,
    acc: tl.tensor,
    FORM: tl.constexpr,
    WEIGHTS_FIRST: tl.constexpr,
) -> tl.tensor:
    if FORM == "plain":
        return dot(times_mx_scales(from_e4m3(x), x_bytes), times_mx_scales(from_e4m3(w), w_bytes), acc, WEIGHTS_FIRST)
    else:
        return _scaled_dot(x, x_bytes, w, w_bytes, acc, "e4m3", WEIGHTS_FIRST)


@triton.jit
def mxfp4_dot(
    x: tl.tensor, pairs: tl.tensor, w_bytes: tl.tensor, acc: tl.tensor, FORM: tl.constexpr, WEIGHTS_FIRST: tl.constexpr
) -> tl.tensor:
    if FORM == "plain":
        return dot(from_e4m3(x).to(tl.bfloat16), times_mx_scales(from_e2m1(pairs), w_bytes), acc, WEIGHTS_FIRST)
    elif FORM == "scaled_fp8":
        return _scaled_dot(x, _unit_scales(x), e2m1_as_e4m3(pairs), w_bytes, acc, "e4m3", WEIGHTS_FIRST)
    else:
        return _scaled_dot(x, _unit_scales(x), pairs, w_bytes, acc, "e2m1", WEIGHTS_FIRST)
