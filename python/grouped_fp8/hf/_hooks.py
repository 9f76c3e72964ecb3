"""What a whole model is given, so that saving, updating, generating and DDP work with its experts."""

from itertools import product
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter

from . import _save
from ._checkpoint import Names
from ._formats import ACTIVATION_SCALE, COMPRESSED, NOTES
from ._frozen import Frozen
from ._generation import after_step, before_step
from ._internals import METHOD, Unused, Writing, saving, swap_conversions
from ._layers import unwrapped_name
from ._save import Origin
from ._state import update

_DDP_IGNORED = "_ddp_params_and_buffers_to_ignore"


class Writer(WeightConverter):
    """Takes the place of a model's conversions, and so is given each state that transformers reverts."""

    conversions: list[Any]  # 0.2.0 kept the model's here

    def __init__(self) -> None:
        super().__init__(METHOD, METHOD, [Unused()])

    def reverse_transform(self) -> Writing:
        return Writing(_write)


def origin_of(model: Any) -> Origin:
    if "fp8_origin" not in vars(model):
        conversions = swap_conversions(model, [Writer()])
        if conversions is None:  # built from a config, so it is saved as its family is
            conversions = get_model_conversion_mapping(model, add_legacy=False)
            conversions = [each for each in conversions if not isinstance(each, PrefixChange)]
        is_released = bool(conversions) and isinstance(conversions[0], Writer)
        model.fp8_origin = Origin(conversions[0].conversions if is_released else conversions)
    return model.fp8_origin


def _is_ours(quantizer: Any) -> bool:
    return quantizer is not None and quantizer.quantization_config.quant_method == METHOD


def _write(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    origin = origin_of(model)
    if saving() is None:
        return _save.as_plain(model, origin, state)
    quantizer = getattr(model, "hf_quantizer", None)
    if not _is_ours(quantizer) and _save.frozen_modules(model):
        raise ValueError(
            f"grouped_fp8.hf: cannot save frozen experts in a model that {type(quantizer).__name__} "
            "loaded; load it with hf.from_pretrained, or call hf.disable first"
        )
    return _save.as_checkpoint(model, origin, getattr(quantizer, "format", COMPRESSED), state)


def before_loading(model: Any, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
    """Lets `load_state_dict` take a checkpoint's files, under any of the family's names."""
    origin = origin_of(model)
    names = Names(model, get_model_conversion_mapping(model))
    update(model, names, state, prefix, metadata.get("assign_to_params_buffers", False), rest[-1])
    for key in [key.removeprefix(prefix) for key in state if key.startswith(prefix)]:
        if key in origin.carried:
            origin.carried[key] = state.pop(prefix + key).to("cpu", copy=True)
        elif ACTIVATION_SCALE.search(key) and key not in names.weights:
            del state[prefix + key]


def _ddp_names(model: Any) -> set[str]:
    """Each FP8 parameter's name, and those that it would have inside PEFT's wrappers."""
    return {
        f"{prefix}{unwrapped_name(path)}{'.base_layer' * depth}.{name}"
        for path, module in model.named_modules()
        if isinstance(module, Frozen)
        for name, prefix, depth in product(module.fp8_names(), ("", "base_model.model."), range(3))
    }


def attach(model: Any, quantizer: Any) -> None:
    for handle in vars(model).pop("fp8_hooks", ()):
        handle.remove()
    model.fp8_hooks = []
    if any(hasattr(module, "fp8_enabled") and not isinstance(module, Frozen) for module in model.modules()):
        model.fp8_hooks.append(model.register_forward_pre_hook(before_step, with_kwargs=True))
        model.fp8_hooks.append(model.register_forward_hook(after_step, always_call=True))
    if names := _ddp_names(model):
        # Every rank has loaded the same frozen weights, so DDP need not broadcast them. gloo could not.
        setattr(model, _DDP_IGNORED, sorted({*getattr(model, _DDP_IGNORED, ()), *names}))
        model.fp8_hooks.append(model.register_load_state_dict_pre_hook(before_loading))
        origin_of(model)
    if getattr(model, "hf_quantizer", None) is None and _save.frozen_modules(model):
        model.hf_quantizer = quantizer


def detach(model: Any) -> None:
    """Call it while the weights are still frozen."""
    for handle in vars(model).pop("fp8_hooks", ()):
        handle.remove()
    if (names := _ddp_names(model)) or "fp8_origin" in vars(model):
        setattr(model, _DDP_IGNORED, sorted(set(getattr(model, _DDP_IGNORED, ())) - names))
        swap_conversions(model, origin_of(model).conversions)
        del model.fp8_origin
    if _is_ours(getattr(model, "hf_quantizer", None)):
        vars(model).pop("hf_quantizer")
        vars(model).pop("quantization_method", None)
        model.is_quantized = False
        for config in (module.config for module in model.modules() if hasattr(module, "config")):
            for name in ("quantization_config", "_is_quantized", NOTES):
                vars(config).pop(name, None)
