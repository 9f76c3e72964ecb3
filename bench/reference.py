"""Random operands, and what results are checked against before they are timed: torch's own BF16 products."""

from collections.abc import Callable

import torch
from torch import Tensor

# Relative to the unquantized result. Quantizing both operands of one product to e4m3 costs about 0.038.
GEMM_ERROR, LAYER_ERROR = 0.05, 0.09
MXFP4_LAYER_ERROR = 0.27  # 4-bit weights cost a layer about 0.21


def random_values(*size: int, std: float = 1.0) -> Tensor:
    """On torch's default device."""
    return torch.empty(size, dtype=torch.bfloat16).normal_(std=std)


def check(name: str, result: Tensor, expected: Tensor, max_error: float) -> float:
    """The relative error, which must be under `max_error`."""
    norm = torch.linalg.vector_norm
    error = (norm(result - expected, dtype=torch.float32) / norm(expected, dtype=torch.float32)).item()
    if not error < max_error:
        raise RuntimeError(f"{name} is wrong: its relative error is {error:.3g}, and the limit {max_error}")
    return error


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
