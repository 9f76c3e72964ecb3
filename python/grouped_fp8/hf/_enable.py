"""Converts a model that is already built."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.integrations.fbgemm_fp8 import FbgemmFp8Linear
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear

from .. import GroupedLinear, Recipe, RecipeName
from .._formats.recipe import FP8, as_recipe
from . import _frozen, _layers
from ._convert import BACKEND, find_activation, set_forward, switch_on, switch_on_llama4
from ._forward import dense_forward
from ._frozen import Frozen
from ._hooks import attach
from ._layers import Enabled, Storage, owner_of, projections, recipe_of, storage_of, unwrapped_name
from ._quantizer import GroupedFp8Config, Quantizer
from ._scales import Grid, recipe_for, stored_block
from ._shards import is_sharded, local, shard_scale, whole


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
    if (owner := owner_of(model)) is None or not any(isinstance(module, FP8Experts) for module in owner.modules()):
        return {}
    with torch.device("meta"):
        originals = dict(owner.__class__(copy.deepcopy(owner.config)).named_modules())
    replaced = {unwrapped_name(name): each for name, each in owner.named_modules() if isinstance(each, FP8Experts)}
    return {module: originals[name] for name, module in replaced.items() if name in originals}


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
    recipe = as_recipe("hf.enable", recipe)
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

    frozen = {*linears, *(experts for experts, storage in stored.items() if freeze or storage)}
    for wrapper in model.modules():  # adapters that were added first
        for name, child in wrapper.named_children():
            _frozen.on_wrapping(wrapper, name, child, frozen.__contains__)

    owner = owner_of(model)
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
    for name, experts in layers.items() if freeze else ():
        if (other := _layers.tied_to(model, name)) in layers and isinstance(experts, Frozen):
            _frozen.tie(model, name, other)
    for experts in stored if is_whole_model else ():
        if experts.fp8_enabled.config is not None:
            experts.fp8_enabled.config._experts_implementation_internal = BACKEND
    for linear, storage in linears.items():
        _adopt(linear, storage, recipe)
        set_forward(linear, dense_forward)
    switch_on_llama4(model)
    if owner is not None:
        attach(owner, Quantizer(GroupedFp8Config(recipe)))
    return len(stored)
