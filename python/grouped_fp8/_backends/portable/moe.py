"""Routing, and moving rows between token order and expert order."""

import torch
from torch import Tensor

from ..._formats.storage import empty_dispatched
from .groups import take
from .quantize import quantize


def route(expert_ids: Tensor, groups: int, expert_map: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    ids = expert_ids.flatten()
    if expert_map is not None:
        is_mapped = (ids >= 0) & (ids < len(expert_map))
        ids = take(expert_map, ids, is_mapped).where(is_mapped, -1)
    is_routed = (ids >= 0) & (ids < groups)
    ordered, slots = ids.where(is_routed, groups).sort(stable=True)
    ends = torch.searchsorted(ordered, torch.arange(groups, device=ids.device), right=True)
    rows = slots.argsort().where(is_routed, -1).view(expert_ids.shape)
    return ends.int(), rows.int(), slots.where(ordered < groups, -1).int()


def _gathered(rows: Tensor, index: Tensor) -> Tensor:
    """In float32. Where `index` is negative, the values are arbitrary."""
    return rows[index.clamp_min(0)].float() if len(rows) else rows.new_zeros(*index.shape, rows.shape[1]).float()


def gather_sum(rows: Tensor, index: Tensor, weights: Tensor | None, dtype: torch.dtype | None = None) -> Tensor:
    terms = _gathered(rows, index) if weights is None else _gathered(rows, index) * weights[..., None].float()
    return terms.where(index[..., None] >= 0, 0).contiguous().sum(1).to(dtype or rows.dtype)


def gather_sum_out(out: Tensor, rows: Tensor, index: Tensor, weights: Tensor | None) -> None:
    out.copy_(gather_sum(rows, index, weights, out.dtype))


def gather_dot(rows: Tensor, index: Tensor, others: Tensor) -> Tensor:
    return (_gathered(rows, index) * others[:, None].float()).sum(-1).where(index >= 0, 0).contiguous()


def token_of_row(slot_of_row: Tensor, picks: int, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The index and weights with which `gather_sum` gives each row its token."""
    slots = slot_of_row[:, None]
    return slots // max(picks, 1), None if weights is None else weights.flatten()[slots.clamp_min(0)]


def dispatch(
    x: Tensor,
    x_scale: Tensor | None,
    expert_ids: Tensor,
    expert_map: Tensor | None,
    input_weights: Tensor | None,
    groups: int,
    recipe: str,
    rounding: str | None,
    fold: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    routing = route(expert_ids, groups, expert_map)
    return *_rows(x, x_scale, routing[2], expert_ids.shape[1], input_weights, recipe, rounding, fold), *routing


def _rows(
    x: Tensor,
    x_scale: Tensor | None,
    slot_of_row: Tensor,
    picks: int,
    input_weights: Tensor | None,
    recipe: str,
    rounding: str | None,
    fold: bool,
) -> tuple[Tensor, Tensor]:
    tokens, weights = token_of_row(slot_of_row, picks, input_weights)
    if x_scale is None:
        return quantize(gather_sum(x.float(), tokens, weights), recipe, None, rounding, fold)
    if input_weights is not None:
        raise ValueError("_dispatch: input_weights needs a plain x, got one with x_scale")
    data, scale = empty_dispatched(x, x_scale, len(tokens), recipe, fold)
    index, is_used = tokens[:, 0], tokens[:, 0] >= 0
    data.copy_(take(x, index, is_used))
    scale.copy_(take(x_scale, index, is_used) if x_scale.ndim else x_scale)
    return data, scale


def to_rows(
    x: Tensor, x_scale: Tensor | None, row_of_slot: Tensor, recipe: str, rounding: str | None, fold: bool
) -> tuple[Tensor, Tensor]:
    rows = row_of_slot.flatten()
    ordered, slots = rows.where(rows >= 0, len(rows)).sort()
    return _rows(x, x_scale, slots.where(ordered < len(rows), -1), row_of_slot.shape[1], None, recipe, rounding, fold)
