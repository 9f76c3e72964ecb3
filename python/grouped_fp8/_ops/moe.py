"""The private operators behind moe(). A slot is one of a token's k choices; sorted by expert, slots become rows."""

from typing import Any

import torch
from torch import Tensor

from .._portable import moe
from .forward import define


@define("_route(Tensor expert_ids, SymInt groups) -> (Tensor, Tensor, Tensor)", moe.route)
def _(expert_ids: Tensor, groups: int) -> tuple[Tensor, ...]:
    """The groups' offsets, each slot's row and each row's slot. -1 stands for none."""
    shapes = ((groups,), expert_ids.shape, (expert_ids.numel(),))
    return tuple(expert_ids.new_empty(shape, dtype=torch.int32) for shape in shapes)


@define("_sum_picked(Tensor rows, Tensor index, Tensor? weights) -> Tensor", moe.sum_picked)
def _(rows: Tensor, index: Tensor, weights: Tensor | None) -> Tensor:
    """The sum over j of weights[i, j] * rows[index[i, j]], where a negative index adds nothing."""
    return rows.new_empty(index.shape[0], rows.shape[1])


@define("_dot_picked(Tensor rows, Tensor index, Tensor others) -> Tensor", moe.dot_picked)
def _(rows: Tensor, index: Tensor, others: Tensor) -> Tensor:
    """The dot product of rows[index[i, j]] and others[i], or 0."""
    return rows.new_empty(index.shape, dtype=torch.float32)


@define(
    "_moe(Tensor x, Tensor expert_ids, Tensor expert_weights, bool weight_input, Tensor up, Tensor up_scale, "
    "Tensor? up_bias, Tensor down, Tensor down_scale, Tensor? down_bias, str activation, str recipe, str? rounding, "
    "bool fold, bool fast_accum) -> Tensor",
    moe.layer,
)
def _(x: Tensor, *rest: Any) -> Tensor:
    """The whole layer. For a few tokens, six calls from Python would take four times as long as their kernels."""
    return x.new_empty(x.shape)


layer = torch.ops.grouped_fp8._moe.default
route = torch.ops.grouped_fp8._route.default
sum_picked = torch.ops.grouped_fp8._sum_picked.default
dot_picked = torch.ops.grouped_fp8._dot_picked.default
