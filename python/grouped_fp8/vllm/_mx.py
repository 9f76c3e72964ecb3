"""The quantization method for MXFP8 and MXFP4 experts. vLLM's own method still creates the weights that it loads."""

from typing import Any

from torch import Tensor
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.quantization import modelopt, mxfp4
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_mxfp4,
    compressed_tensors_moe_w8a8_mxfp8,
)
from vllm.model_executor.layers.quantization.utils import quant_utils as keys
from vllm.model_executor.utils import replace_parameter

from .. import QuantizedTensor
from .._engines.folding import Folding
from .._engines.limits import MX_BLOCK, size_fault
from ._experts import experts_class

# With their subclasses, these read every checkpoint format.
_RECIPES = {
    mxfp4.GptOssMxfp4MoEMethod: "mxfp4",
    mxfp4.Mxfp4MoEMethod: "mxfp4",
    compressed_tensors_moe_w4a4_mxfp4.CompressedTensorsW4A4Mxfp4MoEMethod: "mxfp4",
    compressed_tensors_moe_w8a8_mxfp8.CompressedTensorsW8A8Mxfp8MoEMethod: "mxfp8",
    modelopt.ModelOptMxFp8FusedMoE: "mxfp8",
}
_PROJECTIONS = ("w13", "w2")

_logger = init_logger("vllm.plugins.grouped_fp8")


def mx_recipe(method: Any) -> str | None:
    return next((recipe for kind, recipe in _RECIPES.items() if isinstance(method, kind)), None)


def _data(layer: Any, projection: str) -> Tensor:
    packed = getattr(layer, f"{projection}_weight_packed", None)  # compressed-tensors' name for MXFP4
    return getattr(layer, f"{projection}_weight") if packed is None else packed


def _padded(size: int) -> int:
    return size + -size % MX_BLOCK


class GroupedFp8MxMethod(FusedMoEMethodBase):
    supports_eplb = True  # every tensor is a parameter with a slice for each expert
    moe_kernel: Any

    def __init__(self, layer: Any, stock: Any) -> None:
        super().__init__(layer.moe_config)
        self._stock = stock
        self._folding = Folding(layer.layer_name) if mx_recipe(stock) == "mxfp8" else None
        self.experts_cls = experts_class(self.moe.activation_format.is_batched)
        self.weight_dtype = getattr(stock, "weight_dtype", "")  # gpt-oss's loader reads it

    def maybe_roundup_sizes(self, hidden_size: int, inner: int, *others: Any) -> tuple[int, int]:
        hidden_size, inner = super().maybe_roundup_sizes(hidden_size, inner, *others)
        return hidden_size, _padded(inner)

    def create_weights(self, layer: Any, **sizes_and_attributes: Any) -> None:
        self._stock.create_weights(layer=layer, **sizes_and_attributes)
        for projection in _PROJECTIONS:  # a checkpoint fills no padding, and some formats allocate with `empty`
            _data(layer, projection).data.zero_()
            getattr(layer, f"{projection}_weight_scale").data.zero_()

    def _fold(self, layer: Any, folding: Folding) -> None:
        weights = [
            QuantizedTensor(_data(layer, name), getattr(layer, f"{name}_weight_scale"), "mxfp8")
            for name in _PROJECTIONS
        ]
        row_scales = folding.after_load(weights)
        if row_scales is None:
            _logger.info("%s runs on the exact MXFP8 kernels, as its first weights could not fold", layer.layer_name)
            return
        for name, scale in zip(_PROJECTIONS, row_scales, strict=True):
            replace_parameter(layer, f"{name}_row_scale", scale)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._folding:
            self._fold(layer, self._folding)
        # A reload may pass temporary tensors here, but it ends by copying them into the first ones.
        if self.moe_kernel is None:
            self.moe_quant_config = self.get_fused_moe_quant_config(layer)
            tables = layer._expert_routing_tables()
            self.moe_kernel = make_moe_kernel(self.moe_quant_config, self.moe, self.experts_cls, tables)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """It names no type for the activations, so they are dispatched unquantized."""
        scale = "row_scale" if hasattr(layer, "w2_row_scale") else "weight_scale"
        return FusedMoEQuantConfig.make(
            w1_scale=getattr(layer, f"w13_{scale}"),
            w2_scale=getattr(layer, f"w2_{scale}"),
            w1_bias=getattr(layer, "w13_bias", None),
            w2_bias=getattr(layer, "w2_bias", None),
            gemm1_alpha=layer.swiglu_alpha,
            gemm1_beta=layer.swiglu_beta,
            gemm1_clamp_limit=layer.swiglu_limit,
        )

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        return self.moe_kernel.apply(
            x,
            _data(layer, "w13"),
            _data(layer, "w2"),
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )


class GroupedFp8ModelOptMxMethod(GroupedFp8MxMethod):
    """vLLM's loader knows ModelOpt's layouts by this word in the method's name."""


def mx_method(layer: Any, stock: Any) -> GroupedFp8MxMethod:
    """Raises ValueError with the reason if we cannot serve the layer."""
    config, inner = layer.moe_config, layer.moe_config.intermediate_size_per_partition
    if isinstance(stock, mxfp4.GptOssMxfp4MoEMethod):  # its loader alone gives each rank whole blocks
        inner = _padded(inner)
    if fault := size_fault(config.num_local_experts, config.hidden_dim, inner, is_mx=True):
        raise ValueError(fault)
    kind = GroupedFp8ModelOptMxMethod if isinstance(stock, modelopt.ModelOptMxFp8FusedMoE) else GroupedFp8MxMethod
    method = kind(layer, stock)
    if mx_recipe(stock) == "mxfp8":
        scheme = keys.kMxfp8Static, keys.kMxfp8Dynamic
    else:
        scheme = keys.kMxfp4Static, getattr(stock, "activation_key", None) or keys.kFp8DynamicTokenSym
    experts = method.experts_cls
    is_supported, reason = experts.is_supported_config(experts, config, *scheme, config.activation_format)
    if not is_supported:
        raise ValueError(reason)
    return method
