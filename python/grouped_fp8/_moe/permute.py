"""Moving rows between token order and expert order, with gradients."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import _ops
from .._backends.portable.moe import token_of_row
from .._ops.autograd import Tensors, guard_export, is_recorded, record


def _moved(source: Tensor, weights: Tensor | None, row_of_slot: Tensor, slot_of_row: Tensor, to_rows: bool) -> Tensor:
    if to_rows:
        return _ops.gather_sum(source, *token_of_row(slot_of_row, row_of_slot.shape[1], weights))
    return _ops.gather_sum(source, row_of_slot, weights)


@dataclass
class _Permute:
    """Each direction is the other's gradient."""

    name: str
    to_rows: bool

    def forward(self, inputs: Tensors, wanted: Sequence[bool]) -> tuple[Tensor, Tensors]:
        source, weights, row_of_slot, slot_of_row = inputs
        saved = (source if wanted[1] else None, weights, row_of_slot, slot_of_row)
        return _moved(source, weights, row_of_slot, slot_of_row, self.to_rows), saved

    def backward(self, grad: Tensor, saved: Tensors, wanted: Sequence[bool]) -> Tensors:
        source, weights, row_of_slot, slot_of_row = saved
        source_grad = weights_grad = None
        if wanted[0]:
            source_grad = _moved(grad, weights, row_of_slot, slot_of_row, not self.to_rows)
        if wanted[1]:
            rows, tokens = (grad, source) if self.to_rows else (source, grad)
            weights_grad = _ops.gather_dot(rows, row_of_slot, tokens).to(weights.dtype)
        return source_grad, weights_grad


def permute(
    function: str, source: Tensor, weights: Tensor | None, row_of_slot: Tensor, slot_of_row: Tensor, *, to_rows: bool
) -> Tensor:
    """Copies each token to its rows, or sums each token's rows; either way times the slots' `weights`, if given."""
    if is_recorded(source, weights):
        return record(_Permute(function, to_rows), source, weights, row_of_slot, slot_of_row)
    return guard_export(function, _moved(source, weights, row_of_slot, slot_of_row, to_rows), source, weights)


def weighted_rows(
    function: str, y: Tensor, row_weights: Tensor, offs: Tensor | None, sizes: Tensor | None, in_place: bool
) -> Tensor:
    """Each row of y times its weight, in float32. Weights outside the groups may hold anything."""
    position = torch.arange(y.shape[-2], device=y.device)
    if offs is not None:
        row_weights = row_weights.where(position < offs[-1], 1)
    elif sizes is not None:
        row_weights = row_weights.where(position < (sizes[:, None] if y.ndim == 3 else sizes.sum()), 1)
    if in_place:
        return y.mul_(row_weights.float()[..., None])
    own_row = torch.arange(row_weights.numel(), dtype=torch.int32, device=y.device)
    rows, weights = y.flatten(0, -2), row_weights.reshape(-1, 1)
    return permute(function, rows, weights, own_row[:, None], own_row, to_rows=False).view(y.shape)
