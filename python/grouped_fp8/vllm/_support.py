"""Which of vLLM's layers the backend serves, and what their settings mean in our terms."""

import os
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.quantization.utils import quant_utils as keys

from .. import ActivationName, Gate, backend

BLOCK = [128, 128]
_MAX_EXPERTS = 4096
_ROW_ALIGNMENT = 16  # FP8 weights whose rows are not aligned to this would be copied on every call

# The activations that each kind of weight is multiplied with. A tensorwise weight gets a scale for each token: that
# needs no calibration, saves a pass, and keeps a request's result apart from the rest of its batch.
EXECUTED_KEYS = {
    keys.kFp8StaticTensorSym: keys.kFp8DynamicTokenSym,
    keys.kFp8StaticChannelSym: keys.kFp8DynamicTokenSym,
    keys.kFp8Static128BlockSym: keys.kFp8Dynamic128Sym,
}
# Those that hand over tokens and picks, or slabs of rows, in plain layouts.
ALL_TO_ALL = (
    "allgather_reducescatter",
    "deepep_high_throughput",
    "deepep_low_latency",
    "deepep_v2",
    "mooncake_ep",
    "nixl_ep",
)


def activations(limit: float | None = None, alpha: float = 1.0, beta: float = 0.0) -> dict[Any, ActivationName | Gate]:
    """Ours for each of vLLM's. A setting applies to the same ones as in its `apply_moe_activation`."""
    limit = limit or None  # models write 0 for no clamp
    return {
        MoEActivation.SILU: Gate(limit=limit),
        MoEActivation.GELU: Gate("gelu"),
        MoEActivation.GELU_TANH: Gate("gelu_tanh"),
        MoEActivation.SWIGLUOAI: "gpt_oss",
        MoEActivation.SWIGLUOAI_UNINTERLEAVE: Gate(alpha=alpha, limit=limit, up_bias=beta),
        MoEActivation.SILU_NO_MUL: "silu",
        MoEActivation.GELU_NO_MUL: "gelu",
        MoEActivation.RELU2_NO_MUL: "relu2",
    }


def layer_fault(layer: Any) -> str | None:
    """What rules out a `FusedMoEConfig`, among the things that vLLM's own questions do not cover."""
    device, parallel = torch.device(layer.device), layer.moe_parallel_config
    if device.type != "cpu" and backend(device) == "portable" and os.environ.get("GROUPED_FP8_PORTABLE") != "1":
        return (
            f"grouped-fp8 has no kernels for this {device.type} device; leave --moe-backend out, or set "
            "GROUPED_FP8_PORTABLE=1 to accept the slow portable backend"
        )
    if (parallel.use_all2all_kernels or parallel.use_passthrough_all2all) and (
        parallel.all2all_backend not in ALL_TO_ALL
    ):
        return f"--all2all-backend must be one of {ALL_TO_ALL}, got {parallel.all2all_backend!r}"
    if layer.num_local_experts > _MAX_EXPERTS:
        return (
            f"a rank may hold at most {_MAX_EXPERTS} experts, got {layer.num_local_experts}; spread them with "
            "--enable-expert-parallel"
        )
    hidden, inner = layer.hidden_dim, layer.intermediate_size_per_partition
    if hidden % _ROW_ALIGNMENT or inner % _ROW_ALIGNMENT:
        return (
            f"the hidden size and a rank's intermediate size must be multiples of {_ROW_ALIGNMENT}, got {hidden} and "
            f"{inner}"
        )
    return None
