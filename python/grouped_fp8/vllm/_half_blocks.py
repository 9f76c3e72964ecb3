"""Blockwise experts where tensor parallelism cuts a 128 x 128 block in two, as an intermediate size of 192 or 64 does.

vLLM then loads a scale for each 64 x 64. With its half block last, a rank's share is a blockwise weight whose last
block is partial, and every other scale describes it. So nothing is padded, and nothing is rounded again.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.quantization.utils import quant_utils as keys

from .. import QuantizedTensor
from .._engines.limits import BLOCK
from ._experts import GroupedFp8Experts

_HALF = BLOCK[0] // 2


def has_half_blocks(method: Any) -> bool:
    """`method` is the quantization method that vLLM's own backend would use."""
    config = method.moe
    is_cut_in_two = getattr(method, "weight_scale_refine", None) == (2, 2)
    is_whole_elsewhere = config.intermediate_size % BLOCK[0] == 0 and config.hidden_dim % BLOCK[0] == 0
    is_plain = config.activation != MoEActivation.SWIGLUOAI and not config.has_bias  # the former is interleaved
    return is_cut_in_two and is_whole_elsewhere and is_plain and not config.activation_format.is_batched


def _move_to_end(weights: Tensor, dim: int, count: int) -> None:
    if weights.element_size() == 1:  # on a GPU, torch cannot roll FP8
        weights = weights.view(torch.uint8)
    for weight in weights:  # one expert at a time, so that there is never a second copy
        weight.copy_(weight.roll(-count, dim))


def _blockwise(data: Tensor, scale: Tensor) -> QuantizedTensor:
    return QuantizedTensor(data, scale[:, ::2, ::2], "blockwise")


class GroupedFp8HalfBlockExperts(GroupedFp8Experts):
    weight_block = (_HALF, _HALF)

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        half_blocks = keys.create_fp8_quant_key(static=True, group_shape=keys.GroupShape(_HALF, _HALF))
        return (weight_key, activation_key) == (half_blocks, keys.kFp8Dynamic128Sym)

    @property
    def expects_unquantized_inputs(self) -> bool:
        """vLLM would give tokens a scale for each 64 features."""
        return True

    @staticmethod
    def prepare_fp8_weights(
        layer: Any, w13: Tensor, w2: Tensor, w13_scale: Tensor, w2_scale: Tensor, *input_scales: object
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """An odd rank's share begins with its half block. The order of the intermediate features is ours to change."""
        config = layer.moe_config
        if config.tp_rank % 2:
            for up, down, half_block in ((w13, w2, _HALF), (w13_scale, w2_scale, 1)):
                _move_to_end(up.data.unflatten(1, (config.w13_num_shards, -1)), -2, half_block)
                _move_to_end(down.data, -1, half_block)
        return w13, w2, w13_scale, w2_scale

    def _weights(self, w1: Tensor, w2: Tensor) -> tuple[Any, Any]:
        """Gate and up are a pair, because a joined weight would have a block with rows of both."""
        parts = self.moe_config.w13_num_shards
        ups = tuple(map(_blockwise, w1.chunk(parts, 1), self.w1_scale.chunk(parts, 1)))
        return ups if parts == 2 else ups[0], _blockwise(w2, self.w2_scale)
