"""The private operators behind the expert layer.

A slot is one of a token's k picks, numbered `token * k + pick`. Sorted by expert, the slots become the GEMMs' rows.
"""

from typing import Any

import torch
from torch import Tensor

from .._backends.portable import moe
from .._formats.storage import empty_dispatched
from .definition import define


def _empty_routing(expert_ids: Tensor, groups: int) -> tuple[Tensor, ...]:
    shapes = ((groups,), expert_ids.shape, (expert_ids.numel(),))
    return tuple(expert_ids.new_empty(shape, dtype=torch.int32) for shape in shapes)


@define("_route(Tensor expert_ids, SymInt groups, Tensor? expert_map=None) -> (Tensor, Tensor, Tensor)", moe.route)
def _(expert_ids: Tensor, groups: int, expert_map: Tensor | None = None) -> tuple[Tensor, ...]:
    """The groups' offsets, each slot's row and each row's slot. -1 stands for none.

    A slot gets no row if its id is outside the map, or if its mapped id is outside [0, groups).
    """
    return _empty_routing(expert_ids, groups)


@define(
    "_dispatch(Tensor x, Tensor? x_scale, Tensor expert_ids, Tensor? expert_map, Tensor? input_weights, "
    "SymInt groups, str recipe, str? rounding, bool fold) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    moe.dispatch,
)
def _(
    x: Tensor,
    x_scale: Tensor | None,
    expert_ids: Tensor,
    expert_map: Tensor | None,
    input_weights: Tensor | None,
    groups: int,
    recipe: str,
    rounding: str | None,
    fold: bool,
) -> tuple[Tensor, ...]:
    """Each row's token in FP8, its scales, and `_route`'s results. Rows past the last group are not written.

    With `x_scale`, x is FP8 already and is only moved. Otherwise it is quantized, times `input_weights` if given.
    """
    return *empty_dispatched(x, x_scale, expert_ids.numel(), recipe, fold), *_empty_routing(expert_ids, groups)


@define(
    "_to_rows(Tensor x, Tensor? x_scale, Tensor row_of_slot, str recipe, str? rounding, bool fold) -> (Tensor, Tensor)",
    moe.to_rows,
)
def _(
    x: Tensor, x_scale: Tensor | None, row_of_slot: Tensor, recipe: str, rounding: str | None, fold: bool
) -> tuple[Tensor, Tensor]:
    """`_dispatch` for tokens that are routed already."""
    return empty_dispatched(x, x_scale, row_of_slot.numel(), recipe, fold)


@define(
    "_multiply_tokens(Tensor x, Tensor? x_scale, Tensor offs, Tensor row_of_slot, Tensor slot_of_row, Tensor w, "
    "Tensor w_scale, Tensor? bias, str recipe, str? rounding, bool fold, bool fast_accum, SymInt likely_unused_rows, "
    "ScalarType dtype) -> Tensor",
    moe.multiply_tokens,
)
def _(
    x: Tensor, x_scale: Tensor | None, offs: Tensor, row_of_slot: Tensor, slot_of_row: Tensor, w: Tensor, *rest: Any
) -> Tensor:
    """`_to_rows` and a GEMM, which may gather and so spare the copies. Rows past the last group are not written."""
    return x.new_empty(slot_of_row.shape[0], w.shape[1], dtype=rest[-1])


@define("_gather_sum(Tensor rows, Tensor index, Tensor? weights) -> Tensor", moe.gather_sum)
def _(rows: Tensor, index: Tensor, weights: Tensor | None) -> Tensor:
    """The sum over j of weights[i, j] * rows[index[i, j]], where a negative index adds nothing."""
    return rows.new_empty(index.shape[0], rows.shape[1])


@define("_gather_sum_out(Tensor(a!) out, Tensor rows, Tensor index, Tensor? weights) -> ()", moe.gather_sum_out)
def _(*args: Any) -> None:
    return None


@define("_gather_dot(Tensor rows, Tensor index, Tensor others) -> Tensor", moe.gather_dot)
def _(rows: Tensor, index: Tensor, others: Tensor) -> Tensor:
    """The dot product of rows[index[i, j]] and others[i], or 0."""
    return rows.new_empty(index.shape, dtype=torch.float32)


_LAYER = (
    "Tensor x, Tensor? x_scale, Tensor expert_ids, Tensor expert_weights, Tensor? expert_map, bool weight_input, "
    "Tensor w_up, Tensor up_scale, Tensor? bias_up, Tensor w_down, Tensor down_scale, Tensor? bias_down, "
    "str recipe, str? rounding, bool fold, bool fast_accum, "
    "str activation, str? gate, float alpha, float? limit, float up_bias"
)


@define(f"_moe({_LAYER}, ScalarType dtype) -> Tensor", moe.layer)
def _(x: Tensor, *rest: Any) -> Tensor:
    """The whole layer, with the bits of `_dispatch`, `grouped_gemm`, `quantize`, `grouped_gemm` and `_gather_sum`.

    For a few tokens, five calls from Python would take several times as long as their kernels.
    """
    return x.new_empty(x.shape, dtype=rest[-1])


@define(f"_moe_out(Tensor(a!) out, {_LAYER}) -> ()", moe.layer_out)
def _(*args: Any) -> None:
    return None
