"""The backward pass's private operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._formats.scales import dequantize, e8m0_to_float, spread
from ..._formats.storage import empty_transposed
from ..._formats.table import format_of
from .activation import GATE_BLOCK, NAN_EXPONENT, ceiling_power, empty_dots, power_of_two, weighted_gradients
from .groups import Groups, row_groups, starts_of, take
from .quantize import float_scale, quantize, quantize_weight, store

# As in csrc/kernels/backward/transpose.cu.
_UNSHARED_GAP, _MAX_OTHERS_SHARE, _MAX_GAP = 6, 4, 100


def group_extents(x: Tensor, offs: Tensor | None, sizes: Tensor | None, alignment: int) -> Tensor:
    groups = row_groups("grouped_linear", x, offs, sizes)
    padded, squares = (groups.counts + alignment - 1) // alignment * alignment, (groups.counts + 127) // 128
    return torch.stack(
        [groups.starts, groups.counts.where(groups.valid, -1), starts_of(padded), starts_of(squares)], 1
    ).int()


def _rows_and_columns(extents: Tensor) -> tuple[Groups, Groups]:
    """The groups in a tensor, and in its transposed copy."""
    first_rows, counts, first_columns, _ = extents.long().T
    return Groups(first_rows, counts.clamp_min(0), counts[0] >= 0), Groups(
        first_columns, counts.clamp_min(0), counts[0] >= 0
    )


def _padded(rows: Tensor, extents: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The rows where the transposed copy has its columns, and each one's group."""
    by_rows, by_columns = _rows_and_columns(extents)
    group, offset, inside = by_columns.locate(length)
    return take(rows, by_rows.starts[group] + offset, inside), group


def _gathered(x: Tensor, index: Tensor | None) -> Tensor:
    return x if index is None else take(x, index, index >= 0)


def _group_maxima(integers: Tensor, group: Tensor, groups: int) -> Tensor:
    maxima = integers.new_zeros(groups, integers.shape[1])
    return maxima.scatter_reduce(0, group[:, None].expand_as(integers), integers, "amax")


def quantize_transposed(
    x: Tensor,
    extents: Tensor,
    recipe: str,
    rounding: str | None,
    fold: bool,
    alignment: int,
    padded_rows: int,
    is_weight: bool,
    with_rows: bool,
    x_scale: Tensor | None = None,
    x_recipe: str | None = None,
    column_amax: Tensor | None = None,
    x_row_of_row: Tensor | None = None,
    second_half: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x = _gathered(x, x_row_of_row) if second_half is None else torch.cat([x, second_half], 1)
    results = empty_transposed(x.shape, x.device, len(extents), recipe, fold, padded_rows, with_rows)
    if x_scale is not None:
        if x_recipe is None:
            raise ValueError("_quantize_transposed: x_scale needs x_recipe, got None")
        x = dequantize(x, x_scale, format_of(x_recipe, True))
    rows = x.flatten(0, -2).float()
    if with_rows:
        used = _rows_and_columns(extents)[0].locate(len(rows))[2]
        data, scale = quantize(rows.where(used[:, None], 0).view(x.shape), recipe, None, rounding, fold)
        results[0].copy_(data), results[1].copy_(scale)

    padded, group = _padded(rows, extents, padded_rows)
    format = format_of(recipe, is_weight)
    if not format.has_blocks:
        # As integers, NaN sorts above every other magnitude.
        amax = _group_maxima(padded.abs().view(torch.int32), group, len(extents))
        amax = amax if column_amax is None else column_amax.view(torch.int32)
        is_shared = is_weight and format.granularity != "row"
        scale = float_scale((amax.amax(1, keepdim=True) if is_shared else amax).view(torch.float32))
        store(results[2:], (padded * scale.reciprocal()[group]).T, scale)
        return results
    data, scale = (quantize_weight if is_weight else quantize)(padded.T, recipe, rounding=rounding)
    if fold:
        block_group = group[:: format.block_columns]
        line_scale = e8m0_to_float(_group_maxima(scale.view(torch.uint8).T.int(), block_group, len(extents)).byte())
        store(results[2:], data.float() * (spread(scale, data.shape, format) / line_scale[group].T), line_scale)
    else:
        if format.block_rows > 1:
            scale = scale.repeat_interleave(format.block_rows, 0)[: len(data)]
        results[2].copy_(data), results[3].copy_(scale)
    return results


def gate_backward_blockwise(
    hidden: Tensor,
    grad: Tensor,
    extents: Tensor,
    weights: Tensor | None,
    slot_of_row: Tensor | None,
    padded_rows: int,
    with_rows: bool,
    *activation: Any,
) -> tuple[Tensor, ...]:
    used = _rows_and_columns(extents)[0].locate(hidden.shape[:-1].numel())[2].view(hidden.shape[:-1])
    dots = empty_dots(grad, weights).zero_()
    activated, hidden_grad = weighted_gradients(hidden, grad, used, weights, slot_of_row, dots[0], activation)
    options = (extents, "blockwise", None, False, GATE_BLOCK, padded_rows, False)
    return (
        *quantize_transposed(hidden_grad.bfloat16(), *options, with_rows),
        *quantize_transposed(activated.bfloat16(), *options, False)[2:],
        dots,
    )


def transpose_fp8(
    x: Tensor,
    extents: Tensor,
    alignment: int,
    padded_rows: int,
    exponents: Tensor,
    carries: bool,
    x_row_of_row: Tensor | None,
) -> tuple[Tensor, Tensor]:
    results = empty_transposed(x.shape, x.device, len(extents), "rowwise", False, padded_rows, False)[2:]
    padded, group = _padded(_gathered(x, x_row_of_row).flatten(0, -2), extents, padded_rows)
    # The offset makes every row's positive, and so larger than the padding's.
    offset, _ = _padded(exponents.reshape(-1, 1) + NAN_EXPONENT, extents, padded_rows)
    largest = _group_maxima(offset, group, len(extents))
    gap = largest[group] - offset
    others_share = (gap - _UNSHARED_GAP).clamp(0, _MAX_OTHERS_SHARE)
    if not carries:
        return store(results, (padded.float() * power_of_two(-others_share)).T, results[1].fill_(1))
    shifted = padded.float() * power_of_two(others_share - gap).where(gap <= _MAX_GAP, 0)
    powers = ceiling_power(_group_maxima(shifted.abs().view(torch.int32), group, len(extents)).view(torch.float32))
    scale = power_of_two(largest - NAN_EXPONENT + powers).where(largest < 2 * NAN_EXPONENT, torch.nan)
    return store(results, (shifted * power_of_two(-powers)[group]).T, scale)


def quantize_trainable(w: Tensor, recipe: str, rounding: str | None, fold: bool) -> tuple[Tensor, Tensor, Tensor]:
    return *quantize_weight(w, recipe, rounding, fold), w.abs().amax(1).float().contiguous()


def pad_columns(source: Tensor, extents: Tensor, alignment: int, columns: int) -> Tensor:
    return _padded(source.T, extents, columns)[0].T.contiguous()


def _summed(groups: Groups, total: int, compute: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """Adds up `compute` of the operands' rows, a piece at a time, for each group."""
    sums = operands[0].new_zeros(len(groups.starts), *(operand.shape[1] for operand in operands), dtype=torch.float32)
    for group, rows, inside in groups.pieces(total):
        sums.index_add_(0, group, compute(*(take(operand, rows, inside).float() for operand in operands))[None])
    return groups.or_nan(sums)


def _product(a: Tensor, b: Tensor) -> Tensor:
    return a.T @ b


def wgrad_gemm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    extents: Tensor,
    rows: int,
    recipe: str,
    out_dtype: torch.dtype,
) -> Tensor:
    groups = _rows_and_columns(extents)[1]
    format = format_of(recipe, False)
    if format.has_blocks:
        left, right = dequantize(a, a_scale, format), dequantize(b, b_scale, format)
        return _summed(groups, rows, _product, left.T, right.T).to(out_dtype)
    a_scale, b_scale = (scale.where(groups.counts[:, None] > 0, 1) for scale in (a_scale, b_scale))  # else unwritten
    return (_summed(groups, rows, _product, a.T, b.T) * b_scale[:, None] * a_scale[..., None]).to(out_dtype)


def wgrad_gemm_bf16(a: Tensor, b: Tensor, extents: Tensor, out_dtype: torch.dtype) -> Tensor:
    a, b = a.flatten(0, -2), b.flatten(0, -2)
    return _summed(_rows_and_columns(extents)[0], len(a), _product, a, b).to(out_dtype)


def group_sums(x: Tensor, extents: Tensor) -> Tensor:
    x = x.flatten(0, -2)
    return _summed(_rows_and_columns(extents)[0], len(x), lambda rows: rows.sum(0), x)
