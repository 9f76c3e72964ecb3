"""Random operands, and what results are checked against before they are timed: torch's own BF16 products."""

from collections.abc import Callable

import torch
from torch import Tensor


def random_values(*size: int, std: float = 1.0) -> Tensor:
    """On torch's default device."""
    return torch.empty(size, dtype=torch.bfloat16).normal_(std=std)


def random_weights(experts: int, hidden: int, inner: int) -> list[Tensor]:
    """A gated layer's up and down."""
    return [random_values(experts, N, K, std=K**-0.5) for N, K in ((2 * inner, hidden), (hidden, inner))]


def grouped_product(x: Tensor, w: Tensor, offs: Tensor) -> Tensor:
    groups = x.split(offs.diff(prepend=offs.new_zeros(1)).tolist())
    return torch.cat([rows @ weight.T for rows, weight in zip(groups, w.unbind(), strict=True)])


def swiglu(values: Tensor) -> Tensor:
    gate, up = values.chunk(2, -1)
    return gate * gate.sigmoid() * up


def gpt_oss(values: Tensor) -> Tensor:
    gate, up = values[:, 0::2].clamp_max(7), values[:, 1::2].clamp(-7, 7)
    return gate * (1.702 * gate).sigmoid() * (up + 1)


def layer_result(
    x: Tensor, up: Tensor, down: Tensor, ids: Tensor, scores: Tensor, activation: Callable[[Tensor], Tensor] = swiglu
) -> Tensor:
    """A layer of experts, one at a time, in float32. Ids past the last expert add nothing."""
    result = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids[ids < len(up)].unique().tolist():
        tokens, picks = torch.where(ids == expert)
        inner = activation((x[tokens] @ up[expert].T).float()).to(x.dtype)
        result[tokens] += (inner @ down[expert].T) * scores[tokens, picks, None].float()
    return result
