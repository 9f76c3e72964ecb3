"""One grouped GEMM kernel, for every recipe, the forward pass and both gradients."""

import triton
import triton.language as tl

from .elements import (
    VECTOR_BYTES,
    from_e2m1,
    from_e4m3,
    load_bytes,
    load_mx_scales,
    load_transposed,
    times_mx_scales,
)
from .schedule import ENTRY_WORDS

_BAND = tl.constexpr(8)  # tiles of rows that take the features together, and so share the weights in L2
_EXTENT_WORDS = tl.constexpr(4)  # GroupExtent in csrc/core/schedule.h
_SCALE_BLOCK = tl.constexpr(128)
DEPTH = _SCALE_BLOCK  # of K in a stage


@triton.jit
def _dot(x: tl.tensor, w: tl.tensor, acc: tl.tensor, WEIGHTS_FIRST: tl.constexpr) -> tl.tensor:
    if WEIGHTS_FIRST:
        return tl.dot(w, x.T, acc)
    else:
        return tl.dot(x, w.T, acc)


@triton.jit
def _along(factors: tl.tensor, IS_FIRST: tl.constexpr) -> tl.tensor:
    if IS_FIRST:
        return factors[:, None]
    else:
        return factors[None, :]


@triton.jit
def _load_bias(bias: tl.tensor, index: tl.tensor, is_feature: tl.tensor, bias_type: tl.tensor) -> tl.tensor:
    """The type is not compiled in, which would make four times as many kernels."""
    if bias_type == 1:
        values = tl.load(bias.to(tl.pointer_type(tl.bfloat16)) + index, is_feature).to(tl.float32)
    elif bias_type == 2:
        values = tl.load(bias.to(tl.pointer_type(tl.float16)) + index, is_feature).to(tl.float32)
    else:
        values = tl.load(bias.to(tl.pointer_type(tl.float32)) + index, is_feature)
    return values


# No integer is compiled in, so a new shape compiles nothing. The strides of x and w count vectors.
@triton.jit(do_not_specialize=range(3, 26))
def grouped_gemm(
    x: tl.tensor,
    w: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    x_scale: tl.tensor,
    w_scale: tl.tensor,
    bias: tl.tensor,
    row_weights: tl.tensor,
    x_stride: tl.int64,
    w_group_stride: tl.int64,
    w_stride: tl.int64,
    out_stride: tl.int64,
    x_scale_group_stride: tl.int64,
    x_scale_stride: tl.int64,
    x_scale_block_stride: tl.int64,
    w_scale_group_stride: tl.int64,
    w_scale_stride: tl.int64,
    w_scale_block_stride: tl.int64,
    bias_group_stride: tl.int64,
    bias_stride: tl.int64,
    bias_type: tl.int32,
    has_row_weights: tl.int32,
    row_tiles: tl.int32,
    m: tl.int32,
    n: tl.int32,
    k: tl.int32,
    SCALING: tl.constexpr,
    IS_WGRAD: tl.constexpr,
    IS_RAGGED: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    STAGES: tl.constexpr,
    WEIGHTS_FIRST: tl.constexpr,
) -> None:
    """out = x @ w^T, a tile at a time. `table` is the schedule's or, for a weight gradient, the groups' extents."""
    feature_tiles = tl.cdiv(n, FEATURES)
    for tile in tl.range(tl.program_id(0), row_tiles * feature_tiles, tl.num_programs(0), disable_licm=True):
        row_tile, feature_tile = tl.swizzle2d(0, tile, row_tiles, feature_tiles, _BAND)
        if IS_WGRAD:
            group, first_row = row_tile // tl.cdiv(m, TOKENS), row_tile % tl.cdiv(m, TOKENS) * TOKENS
            count = tl.load(table + group * _EXTENT_WORDS + 1)
            if SCALING == "bf16":
                first_k = tl.load(table + group * _EXTENT_WORDS)
            else:
                first_k = tl.multiple_of(tl.load(table + group * _EXTENT_WORDS + 2), VECTOR_BYTES)
            end_k, stored, out_row = first_k + count, m - first_row, group.to(tl.int64) * m + first_row
            multiplied = tl.where(count > 0, stored, count)
        else:
            entry = table + row_tile.to(tl.int64) * ENTRY_WORDS
            group, first_row = tl.load(entry), tl.load(entry + 1)
            multiplied, stored = tl.load(entry + 2), tl.load(entry + 3)
            first_k, end_k, out_row = tl.full((), 0, tl.int32), tl.where(multiplied > 0, k, 0), first_row

        if stored > 0:
            first_feature = feature_tile * FEATURES
            token, feature = tl.arange(0, TOKENS), first_feature + tl.arange(0, FEATURES)
            is_token, is_feature = token < multiplied, feature < n
            x_rows = x + (first_row + token) * x_stride * VECTOR_BYTES
            w_rows = w + (group * w_group_stride + feature * w_stride) * VECTOR_BYTES
            x_scales = x_scale + group * x_scale_group_stride + (first_row + token) * x_scale_stride
            w_scales = w_scale + group * w_scale_group_stride + feature * w_scale_stride
            square_scale = w_scale + group * w_scale_group_stride + first_feature // _SCALE_BLOCK * w_scale_stride

            zeros = tl.zeros((FEATURES, TOKENS) if WEIGHTS_FIRST else (TOKENS, FEATURES), tl.float32)
            acc = zeros
            # Triton does not pipeline loads of single bytes, so these run a stage ahead by hand.
            if SCALING == "mxfp8":
                x_bytes = load_mx_scales(x_scales, x_scale_block_stride, is_token, first_k, end_k, DEPTH)
            if SCALING == "mxfp8" or SCALING == "mxfp4":
                w_bytes = load_mx_scales(w_scales, w_scale_block_stride, is_feature, first_k, end_k, DEPTH)
            for at in tl.range(first_k, end_k, DEPTH, num_stages=STAGES):
                if SCALING == "bf16":
                    xs = load_transposed(x + first_row, x_stride * 8, stored, at, end_k, TOKENS, DEPTH)
                    ws = load_transposed(w + first_feature, w_stride * 8, n - first_feature, at, end_k, FEATURES, DEPTH)
                else:
                    xs = from_e4m3(load_bytes(x_rows, is_token, at, end_k, DEPTH, IS_RAGGED))
                    if SCALING == "mxfp4":
                        ws = from_e2m1(load_bytes(w_rows, is_feature, at // 2, end_k // 2, DEPTH // 2, False))
                    else:
                        ws = from_e4m3(load_bytes(w_rows, is_feature, at, end_k, DEPTH, IS_RAGGED))

                if SCALING == "mxfp8":
                    xs = times_mx_scales(xs, x_bytes)
                    x_bytes = load_mx_scales(x_scales, x_scale_block_stride, is_token, at + DEPTH, end_k, DEPTH)
                if SCALING == "mxfp8" or SCALING == "mxfp4":
                    xs, ws = xs.to(tl.bfloat16), times_mx_scales(ws, w_bytes)
                    w_bytes = load_mx_scales(w_scales, w_scale_block_stride, is_feature, at + DEPTH, end_k, DEPTH)

                if SCALING == "block":
                    block = at // _SCALE_BLOCK
                    factors = tl.load(x_scales + block * x_scale_block_stride, is_token)
                    if IS_WGRAD:
                        w_factors = tl.load(w_scales + block * w_scale_block_stride, is_feature)
                        factors = _along(factors, not WEIGHTS_FIRST) * _along(w_factors, WEIGHTS_FIRST)
                    else:
                        factors = _along(
                            factors * tl.load(square_scale + block * w_scale_block_stride), not WEIGHTS_FIRST
                        )
                    acc += _dot(xs, ws, zeros, WEIGHTS_FIRST) * factors
                elif SCALING == "row":
                    # Ada's and Hopper's FP8 accumulators truncate. Triton would merge a plain addition into the dot.
                    acc = tl.fma(_dot(xs, ws, zeros, WEIGHTS_FIRST), zeros + 1, acc)
                else:
                    acc = _dot(xs, ws, acc, WEIGHTS_FIRST)

            if WEIGHTS_FIRST:
                acc = acc.T
            if SCALING == "row" or SCALING == "row_fast":
                acc *= tl.load(w_scales, is_feature)[None, :]
            if SCALING == "row" or SCALING == "row_fast" or SCALING == "mxfp4":
                acc *= tl.load(x_scales, is_token)[:, None]
            if not IS_WGRAD and bias_type != 0:
                acc += _load_bias(bias, group * bias_group_stride + feature * bias_stride, is_feature, bias_type)[
                    None, :
                ]
            if not IS_WGRAD and has_row_weights != 0:
                acc *= tl.load(row_weights.to(tl.pointer_type(tl.float32)) + first_row + token, is_token)[:, None]
            acc = tl.where(is_token[:, None], acc, tl.where(multiplied < 0, float("nan"), 0.0))

            targets = out + (out_row + token[:, None]) * out_stride + feature[None, :]
            if not IS_RAGGED:
                targets, is_feature = tl.multiple_of(targets, (1, VECTOR_BYTES)), feature < n // 8 * 8
            tl.store(targets, acc.to(out.dtype.element_ty), (token < stored)[:, None] & is_feature[None, :])
