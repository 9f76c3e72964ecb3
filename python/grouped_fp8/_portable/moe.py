"""Routing, and the sums and dot products of picked rows."""

import torch
from torch import Tensor

from .._formats.recipe import Recipe, kernel_recipe
from .gemm import grouped_gemm
from .quantize import quantize


def route(expert_ids: Tensor, groups: int) -> tuple[Tensor, Tensor, Tensor]:
    ids = expert_ids.flatten()
    is_routed = (ids >= 0) & (ids < groups)
    ordered, slots = ids.where(is_routed, groups).sort(stable=True)
    ends = torch.searchsorted(ordered, torch.arange(groups, device=ids.device), right=True)
    rows = slots.argsort().where(is_routed, -1).view(expert_ids.shape)
    return ends.int(), rows.int(), slots.where(ordered < groups, -1).int()


def _picked(rows: Tensor, index: Tensor) -> Tensor:
    """In float32. Where `index` is negative, the values are arbitrary."""
    return rows[index.clamp_min(0)].float() if len(rows) else rows.new_zeros(*index.shape, rows.shape[1]).float()


def sum_picked(rows: Tensor, index: Tensor, weights: Tensor | None) -> Tensor:
    picked = _picked(rows, index) if weights is None else _picked(rows, index) * weights[..., None].float()
    return picked.where(index[..., None] >= 0, 0).sum(1).to(rows.dtype).contiguous()


def dot_picked(rows: Tensor, index: Tensor, others: Tensor) -> Tensor:
    return (_picked(rows, index) * others[:, None].float()).sum(-1).where(index >= 0, 0).contiguous()


def by_row(slot_of_row: Tensor, picks: int, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The index and weights with which `sum_picked` gives each row its token."""
    slots = slot_of_row[:, None]
    return slots // max(picks, 1), None if weights is None else weights.flatten()[slots.clamp_min(0)]


def layer(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    weight_input: bool,
    up: Tensor,
    up_scale: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_scale: Tensor,
    down_bias: Tensor | None,
    activation: str,
    recipe: str,
    rounding: str | None,
    fold: bool,
    fast_accum: bool,
) -> Tensor:
    offs, row_of_slot, slot_of_row = route(expert_ids, len(up))
    weights_in, weights_out = (expert_weights, None) if weight_input else (None, expert_weights)
    scaling = kernel_recipe(Recipe(recipe, fold=fold))
    rows = sum_picked(x.float(), *by_row(slot_of_row, expert_ids.shape[1], weights_in))
    data, scale = quantize(rows, recipe, None, rounding, fold)
    rows = grouped_gemm(data, up, scale, up_scale, offs, scaling, None, up_bias, fast_accum, x.dtype)
    data, scale = quantize(rows, recipe, activation, rounding, fold)
    rows = grouped_gemm(data, down, scale, down_scale, offs, scaling, None, down_bias, fast_accum, x.dtype)
    return sum_picked(rows, row_of_slot, weights_out)
