"""Which of SGLang's quantization methods hold weights that we serve, and under which names."""

from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsFusedMoEMethod
from sglang.srt.layers.quantization.compressed_tensors.schemes import CompressedTensorsW8A8Fp8MoE
from sglang.srt.layers.quantization.fp8 import Fp8MoEMethod
from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp8MoEMethod
from sglang.srt.layers.quantization.mxfp4 import Mxfp4MoEMethod
from torch import Tensor

from .. import RecipeName
from .._engines.limits import BLOCK, block_fault


@dataclass(frozen=True)
class Format:
    """Its methods take the projection, which is "w13" or "w2"."""

    recipe: RecipeName
    scale_name: str = "weight_scale"

    @property
    def is_mx(self) -> bool:
        return self.recipe in ("mxfp8", "mxfp4")

    def data(self, layer: Any, projection: str) -> Tensor:
        data = getattr(layer, f"{projection}_weight")
        return data.view(torch.uint8) if data.dtype == torch.int8 else data  # DeepSeek-V4's type for MXFP4

    def scale(self, layer: Any, projection: str) -> Tensor:
        return getattr(layer, f"{projection}_{self.scale_name}")


def _blockwise(layer: Any, scale_name: str, *blocks: list[int] | None) -> Format:
    """SGLang makes the blocks smaller where tensor parallelism would cut one."""
    for block in blocks:
        if fault := block_fault(block):
            raise ValueError(fault)
    inner = layer.intermediate_size_per_partition
    if inner % BLOCK[0]:
        raise ValueError(f"a rank's intermediate size must be whole blocks of {BLOCK[0]}, got {inner}")
    return Format("blockwise", scale_name)


def _fp8_format(layer: Any, method: Any) -> Format:
    if method.is_fp4_expert:
        if method.dequant_fp4_to_fp8:
            raise ValueError("SGLANG_DSV4_FP4_DEQUANT=1 asks SGLang to convert the weights")
        return Format("mxfp4", "weight_scale_inv")
    if method.use_mxfp8:
        return Format("mxfp8", "weight_scale_inv")
    if method.block_quant:
        return _blockwise(layer, "weight_scale_inv", method.weight_block_size, method.w2_weight_block_size)
    return Format("tensorwise")


def _stored_format(layer: Any, method: Any) -> Format:
    kind = type(method)  # a subclass may lay the weights out in its own way
    if kind is Fp8MoEMethod:
        return _fp8_format(layer, method)
    if kind is Mxfp4MoEMethod:
        return Format("mxfp4")
    if kind is ModelOptFp8MoEMethod:
        return Format("tensorwise")
    if kind is CompressedTensorsW8A8Fp8MoE:
        if method.block_quant:
            return _blockwise(layer, "weight_scale", method.weight_block_size)
        return Format("rowwise" if method.weight_quant.strategy == "channel" else "tensorwise")
    raise ValueError(f"the weights must be FP8, MXFP8 or MXFP4, got those of {kind.__name__}")


def format_of(layer: Any) -> Format:
    """Raises ValueError with the reason if we do not serve the layer's weights."""
    method = layer.quant_method
    format = _stored_format(layer, layer.scheme if type(method) is CompressedTensorsFusedMoEMethod else method)
    if (dtype := format.data(layer, "w2").dtype) not in (torch.float8_e4m3fn, torch.uint8):
        raise ValueError(f"the checkpoint's experts must be quantized already, got {dtype}")
    return format
