"""The backward pass's private operators, one group at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._recipe import BLOCK
from .._scales import dequantize
from .._storage import ceil_div, empty_transposed, round_up
from .common import row_spans
from .quantize import quantize, quantize_weight


def group_spans(x: Tensor, offs: Tensor | None, sizes: Tensor | None, alignment: int) -> Tensor:
    spans = row_spans("grouped_linear", x, offs, sizes)
    if spans is None:
        groups = sum(len(listed) for listed in (offs, sizes) if listed is not None)
        return torch.tensor([[0, -1, 0, 0]] * groups, dtype=torch.int32, device=x.device)
    table, column, square = [], 0, 0
    for start, end in spans:
        table.append([start, end - start, column, square])
        column, square = column + round_up(end - start, alignment), square + ceil_div(end - start, 128)
    return torch.tensor(table, dtype=torch.int32, device=x.device)


def quantize_transposed(
    x: Tensor,
    spans: Tensor,
    recipe: str,
    rounding: str | None,
    fold: bool,
    alignment: int,
    padded_rows: int,
    is_weight: bool,
    with_rows: bool,
    held_scale: Tensor | None = None,
    column_maxima: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    results = empty_transposed(x, len(spans), recipe, fold, padded_rows, with_rows)
    data, scale, transposed, transposed_scale = results
    for result in results:
        result.view(torch.uint8 if result.element_size() == 1 else result.dtype).zero_()
    if held_scale is not None:
        held = (
            "mxfp8" if held_scale.dtype == torch.float8_e8m0fnu else "blockwise" if held_scale.ndim == 3 else "rowwise"
        )
        x = dequantize(x, held_scale, held)

    rows = x.flatten(0, -2)
    used = torch.zeros(len(rows), 1, dtype=torch.bool, device=x.device)
    for group, (first, count, column, _) in enumerate(spans.tolist()):
        if count <= 0:
            continue
        used[first : first + count] = True
        part = rows[first : first + count].T
        part, part_scale = (
            quantize_weight(part, recipe, rounding, fold) if is_weight else quantize(part, recipe, None, rounding, fold)
        )
        transposed[:, column : column + count] = part
        if recipe not in BLOCK or fold:
            transposed_scale[group] = part_scale
            continue
        if len(part_scale) != len(part):
            part_scale = part_scale.repeat_interleave(BLOCK[recipe], 0)[: len(part)]
        transposed_scale.narrow(1, column // BLOCK[recipe], part_scale.shape[1]).copy_(part_scale)
    if with_rows:
        for result, value in zip(
            (data, scale), quantize(rows.where(used, 0).view(x.shape), recipe, None, rounding, fold), strict=True
        ):
            result.copy_(value)
    return results


def quantize_trainable(w: Tensor, recipe: str, rounding: str | None, fold: bool) -> tuple[Tensor, Tensor, Tensor]:
    return *quantize_weight(w, recipe, rounding, fold), w.abs().amax(1).float().contiguous()


def pad_columns(source: Tensor, spans: Tensor, alignment: int, columns: int) -> Tensor:
    padded = source.new_zeros(len(source), columns)
    for first, count, column, _ in spans.tolist():
        padded[:, column : column + max(count, 0)] = source[:, first : first + max(count, 0)]
    return padded


def _for_each_group(spans: Tensor, out: Tensor, compute: Callable[[int, slice, slice], Tensor]) -> Tensor:
    """Calls compute(group, its rows, its transposed columns) for each group that has rows."""
    for group, (first, count, column, _) in enumerate(spans.tolist()):
        if count:
            out[group] = (
                compute(group, slice(first, first + count), slice(column, column + count)) if count > 0 else torch.nan
            )
    return out


def group_products(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    spans: Tensor,
    rows: int,
    recipe: str,
    out_dtype: torch.dtype,
) -> Tensor:
    def product(group: int, _: slice, columns: slice) -> Tensor:
        if recipe not in BLOCK:
            return a[:, columns].float() @ b[:, columns].float().T * b_scale[group] * a_scale[group, :, None]
        blocks = slice(columns.start // BLOCK[recipe], ceil_div(columns.stop, BLOCK[recipe]))
        return (
            dequantize(a[:, columns], a_scale[:, blocks], recipe)
            @ dequantize(b[:, columns], b_scale[:, blocks], recipe).T
        )

    return _for_each_group(spans, a.new_zeros(len(spans), len(a), len(b), dtype=out_dtype), product)


def group_products_bf16(a: Tensor, b: Tensor, spans: Tensor, out_dtype: torch.dtype) -> Tensor:
    a, b = a.flatten(0, -2), b.flatten(0, -2)
    out = a.new_zeros(len(spans), a.shape[1], b.shape[1], dtype=out_dtype)
    return _for_each_group(spans, out, lambda _, rows, __: a[rows].float().T @ b[rows].float())


def group_sums(x: Tensor, spans: Tensor) -> Tensor:
    x = x.flatten(0, -2)
    out = x.new_zeros(len(spans), x.shape[1], dtype=torch.float32)
    return _for_each_group(spans, out, lambda _, rows, __: x[rows].float().sum(0))
