"""Modules in plain PyTorch, for what Megatron-Core does quickly only with Transformer Engine."""

from typing import Any

import torch
from megatron.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl
from torch import Tensor, nn
from torch.nn import functional

from grouped_fp8.megatron import Fp8Experts


class FusedAttention(nn.Module):
    """Causal. Megatron's own holds every score in memory, and would take most of a step."""

    def __init__(self, **options: Any) -> None:
        super().__init__()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *arguments: Any, **options: Any) -> Tensor:
        query, key, value = (each.permute(1, 2, 0, 3) for each in (query, key, value))  # tokens came first
        result = functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return result.permute(2, 0, 1, 3).flatten(2)


class GroupedBf16Experts(Fp8Experts):
    """Our parameters, with torch's BF16 grouped GEMM and Megatron's fused SwiGLU."""

    def forward(self, rows: Tensor, tokens_per_expert: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        offs = tokens_per_expert.cumsum(0, dtype=torch.int32).to(rows.device, non_blocking=True)
        hidden = functional.grouped_mm(rows, self.linear_fc1()[0].mT, offs=offs)
        activated = weighted_bias_swiglu_impl(hidden, None, probs[:, None])
        return functional.grouped_mm(activated, self.linear_fc2()[0].mT, offs=offs), None
