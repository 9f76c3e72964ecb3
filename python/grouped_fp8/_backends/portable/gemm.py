"""The grouped GEMM, one piece of a group at a time."""

import torch
from torch import Tensor

from ... import _core
from ..._formats.recipe import MX_WEIGHTS, ROW_SCALED
from ..._formats.scales import dequantize
from ..._formats.table import MIXED, PER_BLOCK, PER_SQUARE, TRANSPOSED, format_of
from .common import describe, dtype_name
from .groups import row_groups, take
from .layout import reblock


def _product(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, recipe: str) -> Tensor:
    if recipe in ROW_SCALED:
        return a.float() @ b.float().T * b_scale * a_scale[..., None]
    if recipe == MIXED:
        return dequantize(a, a_scale, PER_BLOCK) @ b.float().T * b_scale
    if recipe == TRANSPOSED:
        return a.float() @ dequantize(b, b_scale, PER_SQUARE).T * a_scale[..., None]
    return dequantize(a, a_scale, format_of(recipe, False)) @ dequantize(b, b_scale, format_of(recipe, True)).T


def _multiply(
    out: Tensor | None,
    out_dtype: torch.dtype,
    operands: tuple[Tensor, Tensor, Tensor, Tensor],
    offs: Tensor | None,
    sizes: Tensor | None,
    bias: Tensor | None,
    recipe: str,
    fast_accum: bool,
    row_weights: Tensor | None,
) -> Tensor:
    _core.check_gemm(
        *map(describe, (*operands, offs, sizes, bias, out, row_weights)), recipe, fast_accum, dtype_name(out_dtype)
    )
    a, b, a_scale, b_scale = operands
    groups = row_groups("grouped_gemm", a, offs, sizes)
    shape, rows = (*a.shape[:-1], b.shape[-2]), a.flatten(0, -2)
    a_scale = a_scale.flatten(0, a.ndim - 2) if a_scale.ndim else a_scale.expand(len(rows))
    if b.ndim == 2:
        b, b_scale, bias = b[None], b_scale[None], None if bias is None else bias[None]
    if recipe in MX_WEIGHTS and b_scale.ndim < b.ndim:  # in the blocked layout
        plain = reblock(b_scale.view(torch.uint8), None, len(b), True, False, len(b) * b.shape[1], a_scale.shape[1])
        b_scale = plain.unflatten(0, b.shape[:2])

    results = rows.new_zeros(len(rows) + 1, b.shape[1], dtype=out_dtype)  # the last row takes what does not count
    for group, index, inside in groups.pieces(len(rows)):
        result = _product(
            take(rows, index, inside), take(b, group)[0], take(a_scale, index, inside), take(b_scale, group)[0], recipe
        )
        result = result if bias is None else result + take(bias, group).float()
        result = result if row_weights is None else result * take(row_weights.reshape(-1, 1), index, inside)
        results.index_copy_(0, index.where(inside, len(rows)), result.to(out_dtype))
    results = groups.or_nan(results[:-1].view(shape))
    if out is None:
        return results
    is_written = groups.locate(len(rows))[2] | ~groups.valid
    return out.copy_(results.where(is_written.view(*shape[:-1], 1), out))


def grouped_gemm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    offs: Tensor | None,
    recipe: str,
    sizes: Tensor | None = None,
    bias: Tensor | None = None,
    fast_accum: bool = False,
    out_dtype: torch.dtype | None = None,
    row_weights: Tensor | None = None,
) -> Tensor:
    dtype = out_dtype or torch.bfloat16
    return _multiply(None, dtype, (a, b, a_scale, b_scale), offs, sizes, bias, recipe, fast_accum, row_weights)


def grouped_gemm_out(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    offs: Tensor | None,
    recipe: str,
    sizes: Tensor | None = None,
    bias: Tensor | None = None,
    fast_accum: bool = False,
    row_weights: Tensor | None = None,
) -> None:
    _multiply(out, out.dtype, (a, b, a_scale, b_scale), offs, sizes, bias, recipe, fast_accum, row_weights)
