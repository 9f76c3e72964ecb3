"""One grouped GEMM kernel, for every recipe, the forward pass and both gradients."""

import triton
import triton.language as tl

from .elements import VECTOR_BYTES, load_transposed
from .loops import DEPTH, Operand, fp8_loop, mx_loop
from .products import dot
from .schedule import ENTRY_WORDS

_BAND = tl.constexpr(8)  # tiles of rows that take the features together, and so share the weights in L2
_EXTENT_WORDS = tl.constexpr(4)  # GroupExtent in csrc/core/schedule.h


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
    FORM: tl.constexpr,
    IS_K_RAGGED: tl.constexpr,
    IS_OUT_RAGGED: tl.constexpr,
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
            # Blockwise weights have one scale for the whole tile.
            scale_row = first_feature // DEPTH if SCALING == "block" and not IS_WGRAD else feature
            w_scales = w_scale + group * w_scale_group_stride + scale_row * w_scale_stride

            acc = tl.zeros((FEATURES, TOKENS) if WEIGHTS_FIRST else (TOKENS, FEATURES), tl.float32)
            x_side = Operand(x_rows, is_token, x_scales, x_scale_block_stride)
            w_side = Operand(w_rows, is_feature, w_scales, w_scale_block_stride)
            if SCALING == "bf16":
                for at in tl.range(first_k, end_k, DEPTH, num_stages=STAGES):
                    xs = load_transposed(x + first_row, x_stride * 8, stored, at, end_k, TOKENS, DEPTH)
                    ws = load_transposed(w + first_feature, w_stride * 8, n - first_feature, at, end_k, FEATURES, DEPTH)
                    acc = dot(xs, ws, acc, WEIGHTS_FIRST)
            elif SCALING == "mxfp8" or SCALING == "mxfp4":
                acc = mx_loop(acc, x_side, w_side, first_k, end_k, SCALING, FORM, IS_K_RAGGED, STAGES, WEIGHTS_FIRST)
            else:
                acc = fp8_loop(acc, x_side, w_side, first_k, end_k, SCALING, FORM, IS_K_RAGGED, STAGES, WEIGHTS_FIRST)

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
            if not IS_OUT_RAGGED:
                targets, is_feature = tl.multiple_of(targets, (1, VECTOR_BYTES)), feature < n // 8 * 8
            tl.store(targets, acc.to(out.dtype.element_ty), (token < stored)[:, None] & is_feature[None, :])
