"""The two ways in which dgrad comes by its weight."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from .. import _ops
from .._backends.choice import has_other_gemms
from .._formats.recipe import BLOCK, MX_WEIGHTS, Recipe
from .._formats.storage import ceil_div
from .._records import Record
from .operands import Fp8, Operand, dgrad_weight

_SQUARE = BLOCK["blockwise"]


@dataclass
class RequantizedWeight(Record):
    """Backward quantizes its transpose. Saving a plain weight costs nothing, and FSDP can still free it."""

    weight: Operand
    column_amax: Tensor | None
    cached: Fp8 | None
    second_half: Tensor | None = None  # a plain weight that continues this one's N

    has_prescales: ClassVar[bool] = False

    def transposed(self, grad: Tensor, recipe: Recipe) -> Fp8:
        return self.cached or dgrad_weight(grad, self.weight, recipe, self.column_amax, self.second_half)


@dataclass
class ForwardWeight(Record):
    """The forward pass's FP8 weight, which dgrad reads as it lies. The gradient must have a scale a row."""

    data: Tensor
    scale: Tensor
    is_kept: bool  # our own quantizer made it

    @property
    def has_prescales(self) -> bool:
        """Scales that are not in squares multiply the gradient instead, before that is quantized."""
        return self.scale.ndim < self.data.ndim

    def prescales(self) -> Tensor:
        if self.is_kept and self.scale.ndim == 2:  # a row of zeros then has the least scale, which drowns nothing
            return self.scale
        groups, rows, _ = self.data.shape
        return _ops.prescales(self.data, self.scale.reshape(groups, -1).expand(groups, rows))

    def transposed(self, grad: Tensor, recipe: Recipe) -> Fp8:
        groups, rows, columns = self.data.shape
        if not self.has_prescales:
            return Fp8(self.data.mT, self.scale.mT)
        ones = torch.ones((), dtype=self.scale.dtype, device=self.scale.device)
        return Fp8(self.data.mT, ones.expand(groups, ceil_div(columns, _SQUARE), ceil_div(rows, _SQUARE)))


DgradWeight = RequantizedWeight | ForwardWeight


def suits_dgrad(weight: Operand, recipe: Recipe) -> bool:
    """Whether its form in the forward pass can be a `ForwardWeight`. MX scales change too often along the sum."""
    if isinstance(weight, Tensor):
        suits = recipe.keep_weight and (recipe.fold or recipe.name not in MX_WEIGHTS)
    else:
        suits = weight.recipe.name not in MX_WEIGHTS
    return suits and not has_other_gemms(weight.device)
