"""Switches a module of experts to our forward, and a model back."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.integrations.fbgemm_fp8 import FbgemmFp8Llama4TextExperts
from transformers.integrations.finegrained_fp8 import FP8Experts
from transformers.integrations.moe import _default_apply_gate
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

from .. import GroupedLinear, Recipe
from . import _layers
from ._forward import experts_forward, llama4_forward
from ._frozen import Frozen, thaw
from ._hooks import detach
from ._internals import METHOD as BACKEND
from ._internals import forward_slot
from ._layers import Activation, Enabled, owner_of, projections, storage_of
from ._probe import own_gate, probe
from ._settings import gate_settings


def set_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    if "forward" in vars(module) or not isinstance(module, Frozen):  # whose class has it already
        setattr(*forward_slot(module), partial(forward, module))


def _reset_forward(module: nn.Module) -> None:
    """Goes back to the class's, if ours is in its place."""
    owner, name = forward_slot(module)
    forward = getattr(owner, name)
    function = getattr(forward, "func", None) or getattr(forward, "__func__", None)
    if getattr(function, "__globals__", {}).get("__package__") == __package__:
        if name == "forward":
            vars(module).pop(name, None)
        else:
            setattr(owner, name, type(module).forward.__get__(module))


def _has_own_gate(family: Any) -> bool:
    return getattr(type(family), "_apply_gate", _default_apply_gate) is not _default_apply_gate


def find_activation(function: str, experts: Any, family: Any = None) -> Activation | None:
    """Also checks that we can compute the rest of the layer."""
    storage = storage_of(experts)
    down = experts.down_proj.weight if isinstance(experts.down_proj, GroupedLinear) else experts.down_proj
    is_flipped = storage.holds_transposed if storage else _layers.is_transposed(experts) and down is experts.down_proj
    shape = down.mT.shape if is_flipped else down.shape
    shape = storage.grid("down_proj").value_shape(shape) if storage else shape
    if not isinstance(experts, FP8Experts | FbgemmFp8Llama4TextExperts):
        return probe(function, experts, shape, check_forward=True)

    # transformers' FP8 modules run only on their own kernels, and stand in for every family with one gate.
    if family is None and getattr(getattr(experts, "config", None), "swiglu_limits", None) and experts.limit is None:
        raise ValueError(f"{function}: this layer lost its family's clamp when it was loaded; pass the whole model")
    if getattr(family, "has_post_expert_norm", False) and not getattr(experts, "has_post_expert_norm", False):
        raise ValueError(f"{function}: transformers dropped this family's expert norm; load with hf.from_pretrained")
    if not _has_own_gate(family):
        return probe(function, experts, shape, check_forward=False)
    activation = probe(function, family, shape, check_forward=True)
    for name in projections(family):
        delattr(family, name)
    return activation or partial(own_gate, family)


def switch_on(
    experts: Any, recipe: Recipe, activation: Activation | None, share_config: bool, family: Any = None
) -> None:
    """Unless `share_config`, the layer gets a config of its own, so that no other layer changes with it."""
    config, before = getattr(experts, "config", None), getattr(experts, "fp8_enabled", None)
    experts.fp8_recipe = recipe
    if before is None:
        experts.fp8_enabled = Enabled(activation, config, getattr(config, "_experts_implementation", None))
    else:
        experts.fp8_enabled = Enabled(activation, before.config, before.implementation)
    if not getattr(getattr(experts, "fp8_gate", None), "is_borrowed", False):  # a new probe would miss a change too
        experts.fp8_gate = gate_settings(experts, _has_own_gate(family))
    if not _layers.has_backends(experts):
        set_forward(experts, experts_forward)
    if config is not None and (not share_config or isinstance(experts, Frozen)):
        experts.config = copy.copy(config)
        experts.config._experts_implementation_internal = BACKEND


def switch_on_llama4(model: nn.Module) -> None:
    for block in model.modules():
        if isinstance(block, Llama4TextMoe) and any(hasattr(each, "fp8_enabled") for each in block.experts.modules()):
            set_forward(block, llama4_forward)


def disable(model: nn.Module) -> int:
    """Undoes `enable` or `from_pretrained`, dequantizing frozen weights. Returns how many layers of experts changed."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"hf.disable: model must be a torch.nn.Module, got {type(model).__name__}")
    modules: list[Any] = [module for module in model.modules() if hasattr(module, "fp8_recipe")]
    hooked = any(hasattr(module, "_hf_hook") for module in model.modules())
    for module in modules:
        is_held = getattr(module, "_is_fsdp_managed_module", False) or (hooked and next(module.parameters()).is_meta)
        if is_held and isinstance(module, Frozen) and module.fp8_storage.is_ours:
            raise ValueError("hf.disable: cannot dequantize weights that are offloaded or that FSDP manages")
    for block in model.modules():
        if isinstance(block, Llama4TextMoe) and any(each in modules for each in block.experts.modules()):
            _reset_forward(block)
    owner = owner_of(model)
    dtype = None if owner is None else _layers.present_dtype(owner)
    if owner is not None:
        detach(owner)
    for module in modules:
        _switch_off(module, dtype, is_whole_model=owner is not None)
    return sum(_layers.is_experts(module) for module in modules)


def _switch_off(module: Any, dtype: torch.dtype | None, is_whole_model: bool) -> None:
    if isinstance(module, Frozen):
        thaw(module, dtype)
    for name in projections(module):
        if isinstance(layer := getattr(module, name), GroupedLinear):  # as 0.1.0 froze it
            frozen: Any = layer.operand()
            values = frozen.dequantize(dtype or torch.get_default_dtype())
            delattr(module, name)
            setattr(module, name, nn.Parameter(values.mT.contiguous() if _layers.is_transposed(module) else values))
    _reset_forward(module)
    for name in ("fp8_recipe", "fp8_gate", "fp8_activation"):
        vars(module).pop(name, None)
    enabled = vars(module).pop("fp8_enabled", None) or Enabled(None, getattr(module, "config", None), None)
    if enabled.config is not None:
        # One layer alone must not switch off the others that share its config.
        is_shared = not is_whole_model and enabled.config._experts_implementation == BACKEND
        module.config = copy.copy(enabled.config) if is_shared else enabled.config
        before = enabled.implementation
        module.config._experts_implementation_internal = "eager" if before in (None, BACKEND) else before
