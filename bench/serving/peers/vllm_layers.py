"""vLLM's own expert layers, assembled as its quantization methods assemble them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe import config, override_config
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts import cutlass_moe, deep_gemm_moe, triton_moe
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.v1.worker import workspace

from ...harness import Contender
from ..layers import Forward, Layer, Weights, contender

ACTIVATIONS = {"swiglu": MoEActivation.SILU, "gpt_oss": MoEActivation.SWIGLUOAI}

_triton_kernels: Any = import_module("vllm.model_executor.layers.fused_moe.fused_moe")
_TILE_FIELDS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
# vLLM ships no tuning for most layers on an H100, so its Triton kernel also tries these, by the most tokens.
_TILES = {
    16: [(16, 32, 256, 1, 4, 5), (16, 64, 128, 1, 4, 5), (16, 64, 256, 1, 4, 3), (16, 128, 128, 1, 4, 4)],
    256: [(16, 64, 256, 1, 4, 3), (16, 128, 128, 1, 4, 4), (32, 128, 128, 1, 4, 4), (64, 128, 128, 16, 4, 4)],
    2**31: [(64, 128, 128, 16, 4, 4), (64, 128, 128, 16, 4, 3), (128, 128, 128, 16, 8, 3), (128, 256, 128, 16, 8, 4)],
}
_FP8_OPTIONS: dict[str, dict[str, Any]] = {
    "rowwise": {"per_act_token_quant": True, "per_out_ch_quant": True},
    "blockwise": {"block_shape": [128, 128]},
}
_DEEPGEMM_MIN_TOKENS = 128  # below that, vLLM runs Triton in its place


@contextmanager
def session(device: torch.device) -> Iterator[None]:
    """What a vLLM worker sets up before it runs a layer. Its scratch memory is freed at the end."""
    workspace.init_workspace_manager(device)
    try:
        with set_current_vllm_config(VllmConfig()):
            yield
    finally:
        workspace.reset_workspace_manager()


def formats(layer: Layer) -> list[str]:
    """The peers' blockwise kernels take whole blocks only."""
    return ["rowwise"] if layer.hidden % 128 or layer.intermediate % 128 else ["rowwise", "blockwise"]


@contextmanager
def _h200_tuning() -> Iterator[None]:
    """The H200 has the H100's SMs, and vLLM ships more tuning files for it."""
    _triton_kernels.get_moe_configs.cache_clear()
    try:
        with mock.patch.object(_triton_kernels, "get_device_name_as_file_name", return_value="NVIDIA_H200"):
            yield
    finally:
        _triton_kernels.get_moe_configs.cache_clear()


@contextmanager
def _forced_tile(tile: tuple[int, ...]) -> Iterator[None]:
    """Also acts as VLLM_USE_DEEP_GEMM_E8M0=0 does, which lets vLLM fuse SiLU into its blockwise quantizer."""
    failure = None
    no_e8m0 = mock.patch.object(triton_moe, "is_deep_gemm_e8m0_used", return_value=False)
    with no_e8m0, override_config(dict(zip(_TILE_FIELDS, tile, strict=True), SPLIT_K=1)):
        try:
            yield
        except Exception as error:  # override_config would leave its tile in force for the next contender
            failure = error
    if failure:
        raise failure


def _operands(weights: Weights, weight_format: str) -> tuple[list[Tensor], Any]:
    if weight_format == "bf16":
        return weights.plain, config.FUSED_MOE_UNQUANTIZED_CONFIG
    quantized = weights.quantized(weight_format)
    scales = [weight.scale.contiguous() for weight in quantized]
    if weight_format == "rowwise":
        scales = [scale.unsqueeze(-1) for scale in scales]
    return [weight.data.contiguous() for weight in quantized], config.fp8_w8a8_moe_quant_config(
        *scales, **_FP8_OPTIONS[weight_format]
    )


def _build(
    experts: type, weight_format: str, tokens: int, setting: Callable[[], AbstractContextManager], weights: Weights
) -> Forward:
    layer, activation = weights.layer, ACTIVATIONS[weights.layer.activation]
    (up, down), quantization = _operands(weights, weight_format)
    sizes = config.FusedMoEConfig(
        num_experts=layer.experts,
        num_local_experts=layer.experts,
        num_logical_experts=layer.experts,
        experts_per_token=layer.top_k,
        hidden_dim=layer.hidden,
        intermediate_size=layer.intermediate,
        activation=activation,
        in_dtype=torch.bfloat16,
        device=up.device,
        max_num_tokens=max(tokens, 8192),
        routing_method=config.RoutingMethodType.TopK,
        moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
    )
    kernel = make_moe_kernel(quantization, sizes, experts)

    def forward(x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        with setting():
            return kernel.apply(
                x, up, down, scores, ids, activation, layer.experts, expert_map=None, apply_router_weight_on_input=False
            )

    return forward


def contenders(layer: Layer, tokens: int) -> Iterator[Contender[Forward]]:
    for weight_format in [*formats(layer), "bf16"]:
        settings: dict[str, Callable[[], AbstractContextManager]] = {"as shipped": nullcontext, "H200": _h200_tuning}
        for tile in _TILES[min(most for most in _TILES if tokens <= most)] if weight_format != "bf16" else []:
            tile = (*tile[:2], 128, *tile[3:]) if weight_format == "blockwise" else tile  # one scale a step
            settings[" ".join(map(str, tile))] = partial(_forced_tile, tile)
        for variant, setting in settings.items():
            build = partial(_build, triton_moe.TritonExperts, weight_format, tokens, setting)
            yield contender(f"triton_{weight_format}", build, variant)
    yield contender("cutlass_rowwise", partial(_build, cutlass_moe.CutlassExpertsFp8, "rowwise", tokens, nullcontext))
    if "blockwise" in formats(layer) and tokens >= _DEEPGEMM_MIN_TOKENS:
        build = partial(_build, deep_gemm_moe.DeepGemmExperts, "blockwise", tokens, nullcontext)
        yield contender("deepgemm_blockwise", build)
