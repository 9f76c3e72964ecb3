"""Converts a model that is already built, and converts it back."""

import copy
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations.fbgemm_fp8 import FbgemmFp8Linear, FbgemmFp8Llama4TextExperts
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear
from transformers.integrations.moe import _default_apply_gate
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

from .. import GroupedLinear, Recipe, RecipeName
from . import _frozen, _layers
from ._forward import dense_forward, experts_forward, llama4_forward
from ._frozen import Frozen
from ._layers import Activation, Enabled, Storage, projections, recipe_of, storage_of, unwrapped_name
from ._probe import own_gate, probe
from ._quantizer import attach, detach
from ._scales import FP8, Grid, recipe_for, stored_block
from ._settings import gate_settings
from ._shards import is_sharded, local, shard_scale, whole

BACKEND = "grouped_fp8"


def _forward_slot(module: nn.Module) -> tuple[Any, str]:
    """Where the module's forward is called from. accelerate and tensor parallelism wrap the one that they found."""
    owner, name = module, "_old_forward" if hasattr(module, "_old_forward") else "forward"
    while "original_forward" in (names := getattr(getattr(getattr(owner, name), "__code__", 0), "co_freevars", ())):
        owner, name = getattr(owner, name).__closure__[names.index("original_forward")], "cell_contents"
    return owner, name


def _set_forward(module: nn.Module, forward: Callable[..., Any] | None) -> None:
    """None goes back to the class's."""
    owner, name = _forward_slot(module)
    if forward is None and name == "forward":
        vars(module).pop("forward", None)
    else:
        setattr(owner, name, module.__class__.forward.__get__(module) if forward is None else partial(forward, module))


def _check_scales_were_loaded(name: str, experts: Any) -> None:
    """transformers skips a format that it does not know, and loads the FP8 values as if they were the weights."""
    sample = local(experts.down_proj).detach()[:1]
    if sample.is_meta:
        settings = getattr(getattr(experts, "config", None), "quantization_config", None)
        is_unscaled = isinstance(settings, dict) and settings.get("quant_method") == "modelopt"
    else:
        is_unscaled = bool((sample.abs() > 200).any()) and sample.to(FP8).to(sample.dtype).equal(sample)
    if is_unscaled:
        raise ValueError(
            f"hf.enable: {name or 'this layer'} holds FP8 values whose scales were dropped on loading, as transformers "
            "does with ModelOpt checkpoints; load the checkpoint with hf.from_pretrained"
        )


def _check_convertible(name: str, experts: Any, recipe: Recipe, freeze: bool, is_hooked: bool) -> None:
    for projection in projections(experts):
        if not isinstance(getattr(experts, projection, None), Tensor | GroupedLinear):
            raise ValueError(
                f"hf.enable: {type(experts).__name__} has no {projection} tensor, so its format is not supported"
            )
    storage = storage_of(experts)
    if storage is not None and experts.down_proj.dtype != storage.grid("down_proj").data_dtype:
        raise ValueError(
            f"hf.enable: {name or 'this layer'} was cast from FP8 to {experts.down_proj.dtype}, which rounded its "
            "scales; load it with dtype=, or cast it after hf.enable"
        )
    if storage is not None or isinstance(experts.down_proj, GroupedLinear):
        if not (storage and storage.from_checkpoint) and recipe_of(experts) != recipe:
            raise ValueError(f"hf.enable: these experts are frozen as {recipe_of(experts)}, got {recipe}")
        return
    _check_scales_were_loaded(name, experts)
    for weight in (getattr(experts, projection) for projection in projections(experts)):
        Grid(stored_block(recipe)).data_shape(weight.mT.shape if _layers.is_transposed(experts) else weight.shape)
    for projection in projections(experts) if freeze else ():
        if projection not in experts._parameters:
            raise ValueError(f"hf.enable: freeze=True needs {projection} to be a parameter; merge any adapter first")
        if getattr(experts, projection).is_meta and is_hooked:
            raise ValueError(
                f"hf.enable: freeze=True needs {projection}'s values, but it is offloaded; freeze before offloading, "
                "or load with hf.from_pretrained"
            )
        if getattr(experts, "_is_fsdp_managed_module", False):
            raise ValueError("hf.enable: FSDP already manages these experts; freeze before sharding")


def _owner(model: nn.Module) -> Any:
    """The transformers model, from under wrappers such as PEFT's. None for a part of one."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def _unshare_config(model: nn.Module, owner: Any) -> None:
    """Gives the model a copy of its config, because other models may have been built on the same object."""
    copies: dict[int, Any] = {}
    copy.deepcopy(owner.config, copies)  # which records the copy of each sub-config too
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig):
                vars(module)[name] = copies.get(id(value), value)
            elif isinstance(value, Enabled) and value.config is not None:
                vars(module)[name] = replace(value, config=copies.get(id(value.config), value.config))


def _families(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """The module that each of transformers' `FP8Experts` replaced, which knows its family's gate and norms."""
    if (owner := _owner(model)) is None or not any(isinstance(module, FP8Experts) for module in owner.modules()):
        return {}
    with torch.device("meta"):
        originals = dict(owner.__class__(copy.deepcopy(owner.config)).named_modules())
    replaced = {unwrapped_name(name): each for name, each in owner.named_modules() if isinstance(each, FP8Experts)}
    return {module: originals[name] for name, module in replaced.items() if name in originals}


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
    if not _layers.has_backends(experts) and (not isinstance(experts, Frozen) or "forward" in vars(experts)):
        _set_forward(experts, experts_forward)
    if config is not None and (not share_config or isinstance(experts, Frozen)):
        experts.config = copy.copy(config)
        experts.config._experts_implementation_internal = BACKEND


def switch_on_llama4(model: nn.Module) -> None:
    for block in model.modules():
        if isinstance(block, Llama4TextMoe) and any(hasattr(each, "fp8_enabled") for each in block.experts.modules()):
            _set_forward(block, llama4_forward)


def _adopt(module: Any, storage: Storage, recipe: Recipe) -> None:
    module.fp8_recipe = recipe_for(storage.block, recipe)
    if isinstance(module, Frozen):
        return
    for name in projections(module) if storage.holds_transposed else ():
        weight = getattr(module, name)
        if not weight.is_meta and not is_sharded(weight):
            weight.data = weight.data.mT.contiguous().mT  # the order that the kernels read without a copy
    for name in projections(module) if storage.suffix == "_scale_inv" else ():
        weight, scale = getattr(module, name), getattr(module, name + storage.suffix)
        # transformers' plans split a weight's scales as its values, or forget them.
        if is_sharded(weight) and scale.ndim and not getattr(module, "_is_fsdp_managed_module", False):
            _frozen.set_frozen(module, name + storage.suffix, shard_scale(whole(scale), weight, storage.grid(name)))
    _frozen.adopt(module, storage)


def enable(
    model: nn.Module, recipe: Recipe | RecipeName = "rowwise", *, freeze: bool = False, skip: str | Iterable[str] = ()
) -> int:
    """Switches a model's experts to FP8, and returns how many layers it converted.

    The weights stay trainable, and are quantized on every call, unless `freeze` swaps them for FP8 ones. An FP8
    checkpoint keeps its own weights and scales, its dense FP8 layers are served too, and what it left unquantized
    stays so. `skip` holds glob patterns of module names to leave as they are.
    """
    recipe = _layers.as_recipe("hf.enable", recipe)
    if not isinstance(model, nn.Module):
        raise TypeError(f"hf.enable: model must be a torch.nn.Module, got {type(model).__name__}")
    found, skipped = _layers.find_experts("hf.enable", model), _layers.skipped_names("hf.enable", model, skip)
    layers = {name: experts for name, experts in found.items() if name not in skipped}
    if isinstance(model, _layers.LLAMA4_EXPERTS):
        raise ValueError("hf.enable: Llama4's experts get no routing, so pass the Llama4TextMoe that holds them")
    # accelerate offloads a module through its own hook, or through that of a module around it.
    hooked = {each for module in model.modules() if hasattr(module, "_hf_hook") for each in module.modules()}
    for name, experts in layers.items():
        _check_convertible(name, experts, recipe, freeze, experts in hooked)
    stored = {experts: storage_of(experts) for experts in layers.values()}
    if any(storage and storage.from_checkpoint for storage in stored.values()):
        stored = {experts: storage for experts, storage in stored.items() if storage}
    linears = {
        module: storage
        for name, module in model.named_modules()
        if isinstance(module, FP8Linear | FbgemmFp8Linear | Frozen) and isinstance(module, nn.Linear)
        if name not in skipped and (storage := storage_of(module))
    }
    families = _families(model)
    activations = {experts: find_activation("hf.enable", experts, families.get(experts)) for experts in stored}

    owner = _owner(model)
    # A model with no head may be the inside of one, and must go on sharing that one's config.
    has_head = owner is not None and owner.base_model is not owner
    is_whole_model = has_head and len(stored) == len(found)
    if is_whole_model or (has_head and freeze):  # then we write to its config, now or when it is saved
        _unshare_config(model, owner)
    for experts, storage in stored.items():
        if storage is not None:
            _adopt(experts, storage, recipe)
        elif freeze and isinstance(experts.down_proj, Tensor):
            _frozen.freeze(experts, recipe)
        own_recipe = recipe if storage is None else recipe_for(storage.block, recipe)
        switch_on(experts, own_recipe, activations[experts], is_whole_model, families.get(experts))
    for experts in stored if is_whole_model else ():
        if experts.fp8_enabled.config is not None:
            experts.fp8_enabled.config._experts_implementation_internal = BACKEND
    for linear, storage in linears.items():
        _adopt(linear, storage, recipe)
        if "forward" in vars(linear):
            _set_forward(linear, dense_forward)
    switch_on_llama4(model)
    if owner is not None:
        attach(owner)
    if (lora := sys.modules.get(f"{__package__}._lora")) is not None:
        lora.convert_adapters(model)
    return len(stored)


def disable(model: nn.Module) -> int:
    """Undoes `enable` or `from_pretrained`, dequantizing frozen weights. Returns how many layers of experts changed."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"hf.disable: model must be a torch.nn.Module, got {type(model).__name__}")
    modules: list[Any] = [module for module in model.modules() if hasattr(module, "fp8_recipe")]
    for module in modules:
        is_held = getattr(module, "_is_fsdp_managed_module", False) or getattr(
            getattr(module, "_hf_hook", None), "offload", False
        )
        if is_held and isinstance(module, Frozen) and module.fp8_storage.is_ours:
            raise ValueError("hf.disable: cannot dequantize weights that are offloaded or that FSDP manages")
    for block in model.modules():
        if isinstance(block, Llama4TextMoe) and any(each in modules for each in block.experts.modules()):
            _set_forward(block, None)
    owner = _owner(model)
    dtype = next((each.dtype for each in model.parameters() if each.element_size() > 1), torch.get_default_dtype())
    if owner is not None:
        detach(owner)
    for module in modules:
        _switch_off(module, dtype, is_whole_model=owner is not None)
    return sum(_layers.is_experts(module) for module in modules)


def _switch_off(module: Any, dtype: torch.dtype, is_whole_model: bool) -> None:
    if isinstance(module, Frozen):
        _frozen.thaw(module)
    for name in projections(module):
        if isinstance(layer := getattr(module, name), GroupedLinear):  # as 0.1.0 froze it
            frozen: Any = layer.operand()
            values = frozen.dequantize(dtype)
            delattr(module, name)
            setattr(module, name, nn.Parameter(values.mT.contiguous() if _layers.is_transposed(module) else values))
    if "forward" in vars(module):
        _set_forward(module, None)
    for name in ("fp8_recipe", "fp8_gate", "fp8_activation"):
        vars(module).pop(name, None)
    enabled = vars(module).pop("fp8_enabled", None) or Enabled(None, getattr(module, "config", None), None)
    if enabled.config is not None:
        # One layer alone must not switch off the others that share its config.
        is_shared = not is_whole_model and enabled.config._experts_implementation == BACKEND
        module.config = copy.copy(enabled.config) if is_shared else enabled.config
        before = enabled.implementation
        module.config._experts_implementation_internal = "eager" if before in (None, BACKEND) else before
