"""Reading a `TransformerConfig`: the experts' recipe and activation, and the options that they cannot honour."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from megatron.core import activations
from megatron.core.fusions import fused_bias_geglu
from torch import Tensor
from torch.nn import functional

from .. import ActivationName, Gate, Recipe, RecipeName, backend

_ONE_PASS = "one backward pass computes all of their gradients"
_PLAIN_WEIGHTS = "they keep plain weights, and quantize them by their own recipe"
_OWN_ACTIVATIONS = "they choose what they save for backward"
_PLAIN_ROWS = "they take and give plain rows, in buffers of their own"
_OTHER_KERNELS = "that needs Megatron's own experts"

# Each option that must keep its default, and why.
_REFUSED = {
    "delay_wgrad_compute": (False, _ONE_PASS),
    "overlap_dispatch_backward_with_experts_wgrad": (False, _ONE_PASS),
    "fp8_param": (False, _PLAIN_WEIGHTS),
    "fp4": (None, _PLAIN_WEIGHTS),
    "use_kitchen": (False, _PLAIN_WEIGHTS),
    "quant_recipe": (None, _PLAIN_WEIGHTS),
    "expert_gtp_weight_remat_size": (1, "each rank holds its weights whole"),
    "init_model_with_meta_device": (False, "that is for FSDP, which they do not support"),
    "moe_mlp_glu_interleave_size": (None, "gate and up are the two halves of their weight"),
    "activation_func_fp8_input_store": (False, _OWN_ACTIVATIONS),
    "cpu_offloading": (False, _OWN_ACTIVATIONS),
    "moe_paged_stash": (False, _OWN_ACTIVATIONS),
    "moe_ncclep_zero_copy": (False, _PLAIN_ROWS),
    "moe_dispatch_fwd_dtype": ("bf16", _PLAIN_ROWS),
    "moe_combine_bwd_dtype": ("bf16", _PLAIN_ROWS),
    "moe_megakernel_backend": (None, _OTHER_KERNELS),
    "moe_virtual_expert_load_balance": (False, _OTHER_KERNELS),
    "moe_training_matches_inference": (False, _OTHER_KERNELS),
    "batch_invariant_mode": (False, _OTHER_KERNELS),
}
_OFFLOADED_IN_EXPERTS = ("expert_fc1", "moe_act", "fused_group_mlp")

_GATES: dict[object, dict[str, Any]] = {
    functional.silu: {"function": "silu"},
    functional.gelu: {"function": "gelu"},
    functional.relu: {"function": "relu"},
    activations.fast_gelu: {"function": "gelu_tanh"},
    activations.quick_gelu: {"function": "silu", "alpha": 1.702},
    fused_bias_geglu.quick_gelu: {"function": "silu", "alpha": 1.702},
}
_UNGATED: dict[object, ActivationName] = {
    functional.silu: "silu",
    functional.gelu: "gelu",
    functional.relu: "relu",
    activations.squared_relu: "relu2",
}


def _refusal(option: str, value: object, reason: str, remedy: str) -> ValueError:
    return ValueError(f"grouped-fp8's experts do not support {option}={value!r}, because {reason}; {remedy}")


def check_options(config: Any) -> None:
    for option, (default, reason) in _REFUSED.items():
        if (value := getattr(config, option, default)) != default:
            raise _refusal(option, value, reason, f"set it to {default!r}")
    if config.transformer_impl == "inference_optimized":
        raise _refusal("transformer_impl", config.transformer_impl, _OTHER_KERNELS, "leave the spec unconverted")
    offloaded = [name for name in config.offload_modules or () if name in _OFFLOADED_IN_EXPERTS]
    if config.fine_grained_activation_offloading and offloaded:
        raise _refusal("offload_modules", config.offload_modules, _OWN_ACTIVATIONS, f"take out {offloaded}")


def _recomputes_every_layer(config: Any) -> bool:
    if config.recompute_granularity == "full":
        return config.recompute_method == "uniform" and config.recompute_num_layers == 1
    return config.recompute_granularity == "selective" and "moe" in config.recompute_modules


def recipe_for(config: Any, recipe: RecipeName | Recipe) -> Recipe:
    """A name leaves `keep_weight` to us. It speeds up blockwise, and takes no memory if a cache holds the weights."""
    if isinstance(recipe, str):
        is_free = not config.disable_parameter_transpose_cache or _recomputes_every_layer(config)
        pays = recipe == "blockwise" and torch.cuda.is_available() and backend("cuda") == "sm90"
        recipe = Recipe(recipe, keep_weight=is_free and pays)
    return recipe if config.fp8_wgrad else replace(recipe, wgrad_bf16=True)


@dataclass(frozen=True)
class _Unfused:
    """An activation that the quantizer lacks. It runs in a pass of its own."""

    config: Any

    def __call__(self, x: Tensor) -> Tensor:
        config, cap = self.config, self.config.activation_func_tanh_clamp_scale
        if not config.gated_linear_unit:
            return config.activation_func(x if cap is None else activations.tanh_soft_clamp(x, cap))
        if cap is not None:
            return activations.situ_glu(
                x, cap, config.activation_func_tanh_clamp_scale_linear, config.glu_linear_offset
            )
        gate, up = x.chunk(2, -1)
        if (limit := config.activation_func_clamp_value) is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return config.activation_func(gate) * (up + config.glu_linear_offset)


def activation_of(config: Any) -> ActivationName | Gate | Callable[[Tensor], Tensor]:
    function, is_gated = config.activation_func, config.gated_linear_unit
    if config.activation_func_tanh_clamp_scale is not None or function not in (_GATES if is_gated else _UNGATED):
        return _Unfused(config)
    if is_gated:
        return Gate(**_GATES[function], limit=config.activation_func_clamp_value, up_bias=config.glu_linear_offset)
    return _UNGATED[function]
