"""Which sequence serves a checked call: the fused one with or without autograd, or the one in steps."""

from dataclasses import replace

import torch
from torch import Tensor

from .._linear.operands import Operand, row_count
from .._ops.autograd import guard_export, is_recorded
from . import chunks, forward, steps
from .arguments import Layer
from .backward import recorded
from .chunks import even_parts, is_over, most_tokens, optional_part_of, part_of, quantizing_once, row_chunks
from .rows import Picks, SortedRows

# Under this recipe a result depends on its chunk, so a call is cut in the same way with and without autograd.
_SHARES_SCALES = "tensorwise"


def on_tokens(layer: Layer, x: Operand, picks: Picks, out: Tensor | None) -> Tensor:
    """`moe`."""
    inputs = (x, picks.weights, *layer.ups, *layer.up_biases, layer.down, layer.down_bias)
    records, is_joined, shares_scales = is_recorded(*inputs), len(layer.ups) == 1, layer.recipe.name == _SHARES_SCALES
    dequantizes = picks.weight_input and not isinstance(x, Tensor)
    # The operator cuts up its own calls, and can do so in a graph that is traced for any size.
    is_cut_here = layer.is_fused and (shares_scales or (not records and (dequantizes or not is_joined)))
    if is_cut_here and is_over(picks.ids.shape[0], most := most_tokens(layer, picks.ids.shape[1], dequantizes)):
        y = _tokens_in_chunks(quantizing_once(layer), x, picks, out, most, records)
    else:
        x = x.dequantize() if dequantizes and not isinstance(x, Tensor) else x
        if not layer.is_fused:
            y = steps.on_tokens(layer, x, picks, out)
        elif records:
            y = _recorded_on_tokens(layer, x, picks)
        elif is_joined:
            y = forward.in_one_operator(layer, x, picks, 0 if shares_scales else chunks.MAX_SCRATCH_BYTES, out)
        else:
            y = forward.on_pair(layer, x, picks, out)
    return y if out is not None else guard_export(layer.function, y, *inputs)


def _recorded_on_tokens(layer: Layer, x: Operand, picks: Picks) -> Tensor:
    if not picks.weight_input:
        return recorded(layer, x, picks.route(layer.groups), picks.weights)
    # Each row has a weighted token of its own, so the layer runs on those.
    weighted, x_fp8, routed = steps.dispatch(layer, x, picks)
    rows = SortedRows(routed.offs, None) if picks.expert_map is None else routed.as_local_rows()
    results = recorded(replace(layer, dtype=layer.gemm_dtype), weighted, rows, None, x_fp8)
    del weighted, x_fp8
    return steps.combine(layer, results, None, routed)


def _tokens_in_chunks(layer: Layer, x: Operand, picks: Picks, out: Tensor | None, most: int, records: bool) -> Tensor:
    count = picks.ids.shape[0]
    if out is None and not records:
        out = picks.weights.new_empty(count, layer.hidden, dtype=layer.dtype)
    results = [
        on_tokens(layer, part_of(x, part), picks.sliced(part), optional_part_of(out, part))
        for part in even_parts(count, most)
    ]
    return torch.cat(results) if out is None else out


def on_rows(layer: Layer, x: Operand, rows: SortedRows, row_weights: Tensor | None, out: Tensor | None) -> Tensor:
    """`experts`."""
    inputs = (x, row_weights, *layer.ups, *layer.up_biases, layer.down, layer.down_bias)
    data, records, most = x if isinstance(x, Tensor) else x.data, is_recorded(*inputs), most_tokens(layer, 1)
    if not layer.is_fused:
        y = steps.on_rows(layer, x, rows, row_weights, out)
    elif is_over(row_count(data), most) and data.shape[0] > 1 and (not records or layer.recipe.name == _SHARES_SCALES):
        whole = data.new_zeros(data.shape, dtype=layer.dtype) if out is None and not records else out
        results = [
            on_rows(some, part_of(x, part), own, optional_part_of(row_weights, part), optional_part_of(whole, part))
            for part, some, own in row_chunks(layer, data, rows, most)
        ]
        y = torch.cat(results) if whole is None else whole
    elif records:
        y = recorded(layer, x, rows, row_weights)
    else:
        y = forward.on_rows(layer, x, rows, row_weights, out)
    return y if out is not None else guard_export(layer.function, y, *inputs)
