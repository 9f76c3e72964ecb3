"""Folding a layer's MXFP8 weights where they lie, each time that the engine has loaded them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import QuantizedTensor


def _fold_in_place(weight: QuantizedTensor) -> Tensor:
    """Returns the rows' scales. Each block takes its row's scale, so the weight is still valid MXFP8."""
    row_scales = torch.empty(weight.shape[:-1], dtype=torch.float32, device=weight.device)
    exponents = weight.scale.view(torch.uint8)
    for expert in range(len(row_scales)):  # one at a time, so that there is never a second copy
        folded = QuantizedTensor(weight.data[expert], exponents[expert], "mxfp8").fold()
        weight.data[expert].copy_(folded.data)
        row_scales[expert].copy_(folded.scale)
        exponents[expert].copy_(exponents[expert].amax(-1, keepdim=True))
    return row_scales


class Folding:
    """One layer's choice between the folded and the exact kernels. The first load makes it, as CUDA graphs keep it."""

    def __init__(self, layer: str) -> None:
        self._layer = layer
        self._is_folded: bool | None = None

    def after_load(self, weights: Sequence[QuantizedTensor]) -> list[Tensor] | None:
        """Folds all the weights and returns their rows' scales, or leaves all as they are and returns None."""
        if self._is_folded is False:
            return None
        can_fold = all(weight.can_fold() for weight in weights)
        if self._is_folded and not can_fold:
            raise ValueError(
                f"{self._layer}: the MXFP8 weights were folded at start-up, and the new ones cannot be, because the "
                "block scales of a row are over 2^8 apart; restart the engine on the new weights"
            )
        self._is_folded = can_fold
        return [_fold_in_place(weight) for weight in weights] if can_fold else None
