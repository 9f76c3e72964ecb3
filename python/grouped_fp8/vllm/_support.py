"""Which of vLLM's layers the backend serves, and what their settings mean in our terms."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.quantization.utils import quant_utils as keys

from .. import ActivationName, Gate
from .._engines.gates import SituGate, StepGate
from .._engines.limits import device_fault, size_fault

_STEP_LIMIT = 7.0  # vLLM's, for a model that names none

# The activations that each kind of weight is multiplied with. A tensorwise weight gets a scale for each token: that
# needs no calibration, saves a pass, and keeps a request's result apart from the rest of its batch.
EXECUTED_KEYS = {
    keys.kFp8StaticTensorSym: keys.kFp8DynamicTokenSym,
    keys.kFp8StaticChannelSym: keys.kFp8DynamicTokenSym,
    keys.kFp8Static128BlockSym: keys.kFp8Dynamic128Sym,
    keys.kMxfp8Static: keys.kFp8DynamicTokenSym,  # if it folds
    keys.kMxfp4Static: keys.kFp8DynamicTokenSym,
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


def activations(settings: Any) -> dict[Any, ActivationName | Callable[[Tensor], Tensor]]:
    """Ours for each of vLLM's. A setting applies to the same ones as in its `apply_moe_activation`."""
    limit = settings.clamp_limit or None  # models write 0 for no clamp
    up_cap = settings.activation_situ_linear_beta
    return {
        MoEActivation.SILU: Gate(limit=limit),
        MoEActivation.GELU: Gate("gelu"),
        MoEActivation.GELU_TANH: Gate("gelu_tanh"),
        MoEActivation.SWIGLUOAI: "gpt_oss",
        MoEActivation.SWIGLUOAI_UNINTERLEAVE: Gate(alpha=settings.alpha, limit=limit, up_bias=settings.beta),
        MoEActivation.SWIGLUSTEP: StepGate(limit or _STEP_LIMIT),
        MoEActivation.SITU: SituGate(settings.activation_situ_beta, up_cap if up_cap and up_cap > 0 else None),
        MoEActivation.SILU_NO_MUL: "silu",
        MoEActivation.GELU_NO_MUL: "gelu",
        MoEActivation.RELU2_NO_MUL: "relu2",
    }


def layer_fault(layer: Any) -> str | None:
    """What rules out a `FusedMoEConfig`, among the things that vLLM's own questions do not cover."""
    parallel = layer.moe_parallel_config
    if (parallel.use_all2all_kernels or parallel.use_passthrough_all2all) and (
        parallel.all2all_backend not in ALL_TO_ALL
    ):
        return f"--all2all-backend must be one of {ALL_TO_ALL}, got {parallel.all2all_backend!r}"
    if layer.is_lora_enabled:
        return "LoRA may target the experts; name the other modules in --lora-target-modules"
    if layer.activation == MoEActivation.SITU and layer.activation_situ_beta is None:
        return "the SITU activation needs activation_situ_beta, got None"
    sizes = layer.num_local_experts, layer.hidden_dim, layer.intermediate_size_per_partition
    return device_fault(torch.device(layer.device)) or size_fault(*sizes)
