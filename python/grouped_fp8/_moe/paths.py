"""Which sequence serves a checked call: the fused one with or without autograd, or the one in steps."""

from dataclasses import replace

import torch
from torch import Tensor

from .._linear.operands import Operand, row_count
from .._ops.autograd import guard_export, is_recorded
from . import forward, steps
from .arguments import Layer
from .backward import recorded
from .chunks import even_parts, is_over, most_tokens, part_of, quantizing_once, row_chunks
from .rows import Picks, SortedRows


def _shares_scales(layer: Layer) -> bool:
    """Then a result depends on its chunk, so a call is cut in the same way with and without autograd."""
    return layer.recipe.name == "tensorwise"


def on_tokens(layer: Layer, x: Operand, picks: Picks, out: Tensor | None) -> Tensor:
    count, per_token = picks.ids.shape
    dequantizes = picks.weight_input and not isinstance(x, Tensor)
    inputs = (x, picks.weights, *layer.parameters())
    records, most = is_recorded(*inputs), most_tokens(layer, per_token, dequantizes)
    if layer.is_fused and is_over(count, most) and (not records or _shares_scales(layer)):
        layer, parts = quantizing_once(layer), even_parts(count, most)
        if records:
            return torch.cat([on_tokens(layer, part_of(x, part), picks.sliced(part), None) for part in parts])
        y = picks.weights.new_empty(count, layer.hidden, dtype=layer.dtype) if out is None else out
        for part in parts:
            on_tokens(layer, part_of(x, part), picks.sliced(part), y[part])
    else:
        x = x if isinstance(x, Tensor) or not dequantizes else x.dequantize()
        if not layer.is_fused:
            y = steps.on_tokens(layer, x, picks, out)
        elif records:
            return _recorded_on_tokens(layer, x, picks)
        else:  # under a compiler, only the operator may learn how many tokens there are
            y = forward.on_tokens(layer, x, picks, 0 if _shares_scales(layer) else most, out)
    return y if out is not None else guard_export(layer.function, y, *inputs)


def _recorded_on_tokens(layer: Layer, x: Operand, picks: Picks) -> Tensor:
    if not picks.weight_input:
        return recorded(layer, x, picks.route(layer.groups), picks.weights)
    # Each row has a weighted token of its own, so the layer runs on those.
    weighted, x_fp8, rows = steps.dispatch(layer, x, picks)
    results = recorded(replace(layer, dtype=layer.gemm_dtype), weighted, SortedRows(rows.offs, None), None, x_fp8)
    del weighted, x_fp8
    return steps.combine(layer, results, None, rows)


def on_rows(layer: Layer, x: Operand, rows: SortedRows, row_weights: Tensor | None, out: Tensor | None) -> Tensor:
    inputs = (x, row_weights, *layer.parameters())
    data, records, most = x if isinstance(x, Tensor) else x.data, is_recorded(*inputs), most_tokens(layer, 1)
    is_long = is_over(row_count(data), most) and data.shape[0] > 1
    if not layer.is_fused:
        y = steps.on_rows(layer, x, rows, row_weights, out)
    elif is_long and (not records or _shares_scales(layer)):
        y = out if out is not None or records else data.new_zeros(data.shape, dtype=layer.dtype)
        results = [
            on_rows(
                some,
                part_of(x, part),
                own,
                None if row_weights is None else row_weights[part],
                None if y is None else y[part],
            )
            for part, some, own in row_chunks(layer, data, rows, most)
        ]
        y = torch.cat(results) if y is None else y
    elif records:
        return recorded(layer, x, rows, row_weights)
    else:
        y = forward.on_rows(layer, x, rows, row_weights, out)
    return y if out is not None else guard_export(layer.function, y, *inputs)
