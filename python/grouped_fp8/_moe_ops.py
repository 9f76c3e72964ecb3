"""The private operators behind moe(). A slot is one of a token's k choices; sorted by expert, slots become rows."""

import torch
from torch import Tensor

from ._ops import define
from ._portable import moe
from ._storage import empty_data, empty_scale


@define("_route(Tensor expert_ids, SymInt groups) -> (Tensor, Tensor, Tensor)", moe.route)
def _(expert_ids: Tensor, groups: int) -> tuple[Tensor, ...]:
    """The groups' offsets, each slot's row and each row's slot. -1 stands for none."""
    shapes = ((groups,), expert_ids.shape, (expert_ids.numel(),))
    return tuple(expert_ids.new_empty(shape, dtype=torch.int32) for shape in shapes)


@define(
    "_quantize_routed(Tensor x, Tensor slot_of_row, SymInt picks, Tensor? weights, str recipe, str? rounding, "
    "bool fold) -> (Tensor, Tensor)",
    moe.quantize_routed,
)
def _(
    x: Tensor, slot_of_row: Tensor, picks: int, weights: Tensor | None, recipe: str, rounding: str | None, fold: bool
) -> tuple[Tensor, Tensor]:
    """Each row's token, times its slot's weight if there are weights, quantized."""
    shape = (slot_of_row.shape[0], x.shape[1])
    return empty_data(shape, x.device), empty_scale(shape, "rowwise" if fold else recipe, False, x.device)


@define("_sum_picked(Tensor rows, Tensor index, Tensor? weights) -> Tensor", moe.sum_picked)
def _(rows: Tensor, index: Tensor, weights: Tensor | None) -> Tensor:
    """The sum over j of weights[i, j] * rows[index[i, j]], where a negative index adds nothing."""
    return rows.new_empty(index.shape[0], rows.shape[1])


@define("_dot_picked(Tensor rows, Tensor index, Tensor others) -> Tensor", moe.dot_picked)
def _(rows: Tensor, index: Tensor, others: Tensor) -> Tensor:
    """The dot product of rows[index[i, j]] and others[i], or 0."""
    return rows.new_empty(index.shape, dtype=torch.float32)


route = torch.ops.grouped_fp8._route.default
quantize_routed = torch.ops.grouped_fp8._quantize_routed.default
sum_picked = torch.ops.grouped_fp8._sum_picked.default
dot_picked = torch.ops.grouped_fp8._dot_picked.default
