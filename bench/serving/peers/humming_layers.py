"""Humming's GEMMs, between the kernels that vLLM puts around them, in its indexed and grouped forms."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from humming.forward import may_process_input
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from torch import Tensor
from vllm.model_executor.layers.fused_moe import moe_permute_unpermute
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum
from vllm.model_executor.layers.quantization.utils.humming.activation import get_humming_activation

from ...harness import Contender
from ..layers import Forward, Layer, Weights, contender
from .vllm_layers import ACTIVATIONS, formats

_FP8, _MX_SCALES = {"dtype": "float8e4m3"}, {"group_size": 32, "scale_dtype": "float8e8m0"}
_MXFP8, _MXFP4 = _FP8 | _MX_SCALES, {"dtype": "float4e2m1"} | _MX_SCALES
# The formats of the weights, and of the activations.
_MODES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "rowwise": (_FP8, _FP8),
    "blockwise": (_FP8 | {"group_size": 128, "group_size_n": 128}, _FP8 | {"group_size": 128}),
    "mxfp8": (_MXFP8, _FP8),
    "mxfp8_bf16": (_MXFP8, {}),
    "mxfp4": (_MXFP4, _FP8),
    "mxfp4_bf16": (_MXFP4, {}),
}
_MXFP4_BF16_MAX_TOKENS = 1024  # beyond that, BF16 tensor cores are the limit
_GROUPED_MIN_TOKENS = 1024  # sorting the rows pays only at prefill


def _packed(weight: Tensor, mode: str) -> Any:
    weight_config, input_config = _MODES[mode]
    G, N, K = weight.shape
    module = HummingLayer(
        N,
        K,
        weight_config=dict(weight_config),
        input_config=dict(input_config),
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        num_experts=G,
        torch_dtype=weight.dtype,
    )
    # A few experts at a time, because the quantizer holds several float32 copies.
    schema = module.weight_schema
    pieces = [schema.quant_tensor(piece, schema, weight.dtype) for piece in weight.chunk(8)]
    for name, first in pieces[0].items():
        joined = torch.cat([piece[name].view(torch.uint8) for piece in pieces]).view(first.dtype)
        setattr(module, name, torch.nn.Parameter(joined, requires_grad=False))
    del pieces
    module.to(weight.device).transform()
    return module


class _Gemm:
    """One projection, on the tile that Humming picks for this many rows. Naming it spares compiling all the others."""

    def __init__(self, module: Any, gemm_type: str, rows: int) -> None:
        self.module, self.rows = module, rows
        ranges = get_heuristics_config(module.humming_config, gemm_type=gemm_type)
        tile = next(tile for above, most, tile in ranges if above < rows <= most)
        self.tile_rows = tile["block_shape"][0]
        self.options = {
            "compute_config": json.dumps({"gemm_type": gemm_type}),
            "tuning_config": json.dumps([[0, 2**30, tile]]),
            "valid_shape_m": rows,
        }

    def __call__(self, values: Tensor, preparation: dict[str, Any], **routing: Any) -> Tensor:
        data, block_scales, row_scales = may_process_input(self.module.humming_config, values, **preparation)
        out = values.new_empty(self.rows, self.module.shape_n)
        scales = row_scales if block_scales is None else block_scales
        self.module(data, outputs=out, input_scale=scales, **self.options, **routing)
        return out


def _indexed(layer: Layer, up: _Gemm, down: _Gemm, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
    """The GEMMs gather their own rows."""

    def tiles(gemm: _Gemm) -> dict[str, Tensor]:
        rows, experts, count = moe_align_block_size(ids, gemm.tile_rows, layer.experts, ignore_invalid_experts=True)
        return {"sorted_ids": rows, "expert_ids": experts, "num_tokens_padded": count}

    up_tiles = tiles(up)
    down_tiles = up_tiles if down.tile_rows == up.tile_rows else tiles(down)
    inner = up(x, {}, top_k=layer.top_k, **up_tiles)
    rows = down(inner, get_humming_activation(ACTIVATIONS[layer.activation]), top_k=1, **down_tiles)
    return moe_fused_mul_sum(rows.unflatten(0, ids.shape), scores, outputs=torch.empty_like(x), topk_ids=ids)


def _grouped(layer: Layer, up: _Gemm, down: _Gemm, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
    """The quantizer scatters each token to its experts' rows."""
    scratch = moe_permute_unpermute.get_moe_permute_scratch(
        num_experts=layer.experts, num_local_experts=layer.experts, device=x.device
    )
    starts, row_of_pick = moe_permute_unpermute.moe_prepare_scatter(ids, None, scratch)
    inner = up(x, {"layout": "scatter", "scatter_idx": row_of_pick}, expert_layout=starts)
    rows = down(inner, get_humming_activation(ACTIVATIONS[layer.activation]), expert_layout=starts)
    out = torch.empty_like(x)
    moe_permute_unpermute.moe_unpermute(out, rows.unflatten(0, ids.shape), scores, row_of_pick.flatten(), starts)
    return out


_FORMS = {"indexed": _indexed, "grouped_contiguous": _grouped}


def _build(mode: str, gemm_type: str, tokens: int, weights: Weights) -> Forward:
    key = f"humming_{mode}"
    if key not in weights.peer_forms:
        weights.peer_forms[key] = [_packed(weight, mode) for weight in weights.plain]
    up, down = (_Gemm(module, gemm_type, tokens * weights.layer.top_k) for module in weights.peer_forms[key])
    return partial(_FORMS[gemm_type], weights.layer, up, down)


def contenders(layer: Layer, tokens: int) -> Iterator[Contender[Forward]]:
    for mode in (*formats(layer), "mxfp8", "mxfp8_bf16", "mxfp4", "mxfp4_bf16"):
        weight_format, _, in_bf16 = mode.partition("_")
        gemm_types = list(_FORMS) if tokens >= _GROUPED_MIN_TOKENS else ["indexed"]
        if mode == "mxfp4_bf16":
            gemm_types = ["indexed"] if tokens <= _MXFP4_BF16_MAX_TOKENS else []
        for gemm_type in gemm_types:
            variant = f"{gemm_type}, BF16 activations" if in_bf16 else gemm_type
            yield contender(f"humming_{weight_format}", partial(_build, mode, gemm_type, tokens), variant)
