"""A tile's sum over K, for FP8 under float32 scales and for the MX formats."""

from typing import NamedTuple

import triton
import triton.language as tl

from .elements import VECTOR_BYTES, load_bytes, load_mx_scales
from .products import along, fp8_dot, mxfp4_dot, mxfp8_dot

DEPTH = tl.constexpr(128)  # of K in a stage, and in a blockwise scale
_TAIL_DEPTH = tl.constexpr(32)  # the least that an FP8 dot takes


class Operand(NamedTuple):
    """A tile's rows of x or of the weights."""

    rows: tl.tensor
    is_row: tl.tensor
    scales: tl.tensor  # of each row's first block; blockwise weights have one for all the rows
    block_stride: tl.tensor


@triton.jit
def _add_fp8_stage(
    acc: tl.tensor,
    x: Operand,
    w: Operand,
    at: tl.tensor,
    end: tl.tensor,
    WIDTH: tl.constexpr,
    SCALING: tl.constexpr,
    FORM: tl.constexpr,
    WEIGHTS_FIRST: tl.constexpr,
) -> tl.tensor:
    xs = load_bytes(x.rows, x.is_row, at, end, WIDTH, WIDTH == _TAIL_DEPTH)
    ws = load_bytes(w.rows, w.is_row, at, end, WIDTH, WIDTH == _TAIL_DEPTH)
    zeros = tl.zeros_like(acc)
    if SCALING == "block":
        factors = tl.load(x.scales + at // DEPTH * x.block_stride, x.is_row)
        w_scales = w.scales + at // DEPTH * w.block_stride
        if len(w_scales.shape) == 0:
            factors = along(factors * tl.load(w_scales), not WEIGHTS_FIRST)
        else:
            factors = along(factors, not WEIGHTS_FIRST) * along(tl.load(w_scales, w.is_row), WEIGHTS_FIRST)
        return acc + fp8_dot(xs, ws, zeros, FORM, WEIGHTS_FIRST) * factors
    elif SCALING == "row":
        # Ada's and Hopper's FP8 accumulators truncate. Triton would merge a plain addition into the dot.
        return tl.fma(fp8_dot(xs, ws, zeros, FORM, WEIGHTS_FIRST), zeros + 1, acc)
    else:
        return fp8_dot(xs, ws, acc, FORM, WEIGHTS_FIRST)


@triton.jit
def fp8_loop(
    acc: tl.tensor,
    x: Operand,
    w: Operand,
    first: tl.tensor,
    end: tl.tensor,
    SCALING: tl.constexpr,
    FORM: tl.constexpr,
    IS_RAGGED: tl.constexpr,
    STAGES: tl.constexpr,
    WEIGHTS_FIRST: tl.constexpr,
) -> tl.tensor:
    if IS_RAGGED:  # masking part of a vector would take every stage through registers, so that part goes first, alone
        tail = end // VECTOR_BYTES * VECTOR_BYTES
        acc = _add_fp8_stage(acc, x, w, tail, end, _TAIL_DEPTH, SCALING, FORM, WEIGHTS_FIRST)
        end = tail
    for at in tl.range(first, end, DEPTH, num_stages=STAGES):
        acc = _add_fp8_stage(acc, x, w, at, end, DEPTH, SCALING, FORM, WEIGHTS_FIRST)
    return acc


@triton.jit
def _mx_scales(operand: Operand, at: tl.tensor, end: tl.tensor) -> tl.tensor:
    return load_mx_scales(operand.scales, operand.block_stride, operand.is_row, at, end, DEPTH)


@triton.jit
def _as_computed(scale_bytes: tl.tensor, operand: Operand, FORM: tl.constexpr) -> tl.tensor:
    """It changes no value. For sm_100, Triton 3.6 crashes on scales that come straight from the loop's last turn."""
    if FORM == "scaled":
        scale_bytes = tl.where(operand.is_row[:, None], scale_bytes, 0)
    return scale_bytes


@triton.jit
def mx_loop(
    acc: tl.tensor,
    x: Operand,
    w: Operand,
    first: tl.tensor,
    end: tl.tensor,
    SCALING: tl.constexpr,
    FORM: tl.constexpr,
    IS_RAGGED: tl.constexpr,
    STAGES: tl.constexpr,
    WEIGHTS_FIRST: tl.constexpr,
) -> tl.tensor:
    """Triton does not pipeline loads of single bytes, so the scales run a stage ahead by hand."""
    if SCALING == "mxfp8":
        x_next = _mx_scales(x, first, end)
    w_next = _mx_scales(w, first, end)
    for at in tl.range(first, end, DEPTH, num_stages=STAGES):
        xs = load_bytes(x.rows, x.is_row, at, end, DEPTH, IS_RAGGED)
        w_bytes, w_next = _as_computed(w_next, w, FORM), _mx_scales(w, at + DEPTH, end)
        if SCALING == "mxfp8":
            ws = load_bytes(w.rows, w.is_row, at, end, DEPTH, IS_RAGGED)
            x_bytes, x_next = _as_computed(x_next, x, FORM), _mx_scales(x, at + DEPTH, end)
            acc = mxfp8_dot(xs, x_bytes, ws, w_bytes, acc, FORM, WEIGHTS_FIRST)
        else:
            pairs = load_bytes(w.rows, w.is_row, at // 2, end // 2, DEPTH // 2, False)
            acc = mxfp4_dot(xs, pairs, w_bytes, acc, FORM, WEIGHTS_FIRST)
    return acc
