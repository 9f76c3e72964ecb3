"""Experts with low-rank adapters. These run beside the FP8 GEMMs, so no weight is rebuilt or gets a gradient."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .. import QuantizedTensor, Recipe, grouped_linear

_RANK_ALIGNMENT = 8  # torch's grouped GEMM needs rows of whole 16-byte units


class Adapter(NamedTuple):
    """Adds `lora_b @ lora_a` to a projection's weight."""

    is_down: bool
    lora_a: Tensor  # [G, r, K]
    lora_b: Tensor  # [G, N, r]

    def product(self, rows: Tensor, offs: Tensor) -> Tensor:
        dtype = torch.bfloat16 if rows.is_cuda else rows.dtype  # on a GPU, other dtypes make the host wait
        padding = -self.lora_a.shape[1] % _RANK_ALIGNMENT
        lora_a = functional.pad(self.lora_a.to(dtype), (0, 0, 0, padding)).contiguous()
        lora_b = functional.pad(self.lora_b.to(dtype), (0, padding)).contiguous()
        reduced = functional.grouped_mm(rows.to(dtype), lora_a.mT, offs=offs)
        return functional.grouped_mm(reduced, lora_b.mT, offs=offs).to(rows.dtype)


class _Gather(torch.autograd.Function):
    """Each row is taken equally often, so the gradient is a gather too, with no atomic additions."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.rows = len(rows)
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad = grad.index_select(0, ctx.saved_tensors[0])
        return grad if len(grad) == ctx.rows else grad.unflatten(0, (ctx.rows, -1)).sum(1), None, None


def adapted_picks(
    x: Tensor,
    up: Sequence[Tensor | QuantizedTensor],
    down: Tensor | QuantizedTensor,
    ids: Tensor,
    adapters: Sequence[Adapter],
    *,
    activation: Callable[[Tensor], Tensor],
    recipe: Recipe,
    bias_up: Tensor | None,
    bias_down: Tensor | None,
) -> Tensor:
    """The unweighted result of each pick, `[T * k, H]`. `up` is one weight, or gate and up apart."""
    sorted_ids, order = ids.flatten().sort(stable=True)
    numbers = torch.arange(down.shape[0], device=x.device, dtype=ids.dtype)
    offs = torch.searchsorted(sorted_ids, numbers, right=True, out_int32=True)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))

    def project(
        rows: Tensor, weights: Sequence[Tensor | QuantizedTensor], bias: Tensor | None, is_down: bool
    ) -> Tensor:
        biases = [None] * len(weights) if bias is None else bias.chunk(len(weights), 1)
        parts = [
            grouped_linear(rows, weight, offs, bias=part_bias, recipe=recipe, out_dtype=x.dtype)
            for weight, part_bias in zip(weights, biases, strict=True)
        ]
        result = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        for adapter in adapters:
            if adapter.is_down == is_down:
                result = result + adapter.product(rows, offs)
        return result

    rows = _Gather.apply(x, order // ids.shape[1], inverse)
    rows = project(activation(project(rows, up, bias_up, False)), [down], bias_down, True)
    return _Gather.apply(rows, inverse, order)
