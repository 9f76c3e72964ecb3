"""Our side of transformers' quantizer interface."""

import sys
from itertools import product
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import ConversionOps, PrefixChange, WeightConverter
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from . import _save
from ._formats import NOTES
from ._frozen import Frozen
from ._layers import unwrapped_name
from ._shards import whole

METHOD = "grouped_fp8"
_DDP_IGNORED = "_ddp_params_and_buffers_to_ignore"


class _Unused(ConversionOps):
    """A converter must list an operation, although ours do their work themselves."""

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        return input_dict


class Reader(WeightConverter):
    """Claims keys from transformers' loader, which then never reads, casts or shards their tensors."""

    def __init__(self, targets: dict[str, str], loader: Any) -> None:
        super().__init__(METHOD, METHOD, [_Unused()], force_cpu=True)  # the loader then moves what we return
        self.targets, self.loader = targets, loader

    def __deepcopy__(self, memo: dict[int, Any]) -> "Reader":
        return self

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (self.targets[source_key], METHOD) if source_key in self.targets else (source_key, None)

    def add_tensor(self, *args: Any) -> None:
        pass

    def convert(self, layer_name: str, **kwargs: Any) -> dict[str, Tensor]:
        return self.loader.read(layer_name)


class Writer(WeightConverter):
    """Takes the place of a model's conversions, and so is given the whole state when the model is saved."""

    def __init__(self, conversions: list[Any]) -> None:
        super().__init__(METHOD, METHOD, [_Unused()])
        self.conversions = conversions
        self.state: dict[str, Tensor] = {}

    def reverse_transform(self) -> "Writer":
        return _Writing(self.conversions)


class _Writing(Writer):
    def __deepcopy__(self, memo: dict[int, Any]) -> "Writer":
        return self

    def rename_source_key(self, source_key: str) -> tuple[str, str]:
        return METHOD, METHOD

    def add_tensor(self, target_key: str, source_key: str, source_pattern: str, tensor: Tensor) -> None:
        self.state[source_key] = tensor

    def convert(self, layer_name: str, model: Any, **kwargs: Any) -> dict[str, Tensor]:
        if not isinstance(model.hf_quantizer, Quantizer):
            raise ValueError(
                f"grouped_fp8.hf: cannot save frozen experts in a model that {type(model.hf_quantizer).__name__} "
                "loaded; load it with hf.from_pretrained, or call hf.disable first"
            )
        return _save.as_checkpoint(model, self.state, self.conversions)


@register_quantization_config(METHOD)
class Config(QuantizationConfigMixin):
    """Carries the loader into `from_pretrained`. What is saved is a compressed-tensors config, never this one."""

    def __init__(self, loader: Any = None) -> None:
        self.quant_method, self.loader = METHOD, loader

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD}


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    is_trainable = True
    is_qat_trainable = True  # so that Trainer takes a model with no adapter: all but the FP8 weights can learn
    is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self.quantization_config.loader.start(model, kwargs["checkpoint_files"], kwargs.get("device_map"))

    def update_weight_conversions(self, weight_conversions: list[Any], *args: Any, **kwargs: Any) -> list[Any]:
        loader = self.quantization_config.loader
        return weight_conversions if loader is None else [loader.plan(weight_conversions), *weight_conversions]

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        del self.quantization_config.loader.model  # copies of the config still hold the loader
        self.quantization_config.loader = None
        for module in model.modules():
            for name in module.fp8_names() if isinstance(module, Frozen) else ():
                getattr(module, name).requires_grad_(False)
        del model.config.quantization_config
        attach(model)
        if _save.frozen_modules(model):
            _describe(model)
        else:
            detach(model)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        """The first thing that `save_pretrained` calls, and before it writes the config."""
        # It overwrites its own state_dict argument with our result, and does not pass that argument on. Trainer
        # gives it the state that FSDP gathered, on one rank alone.
        given = sys._getframe(1).f_locals.get("state_dict")
        if getattr(model, "_hf_peft_config_loaded", False):
            return given, {}
        _describe(model)
        if given is not None or getattr(model.config, "distributed_config", None) is None:
            return given, {}
        state = model.state_dict()  # transformers would gather these too, but not over gloo or from packed shards
        for path, module in _save.frozen_modules(model).items():
            for key in (f"{path}.{name}" for name in module.fp8_names()):
                state[key] = whole(state[key]).cpu()
        return state, {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        from ._enable import disable

        disable(model)
        return model if dtype is None else model.to(dtype)


def _describe(model: Any) -> None:
    settings, notes = _save.describe(model, model._weight_conversions[0].conversions)
    for name, value in (("quantization_config", settings), (NOTES, notes)):
        vars(model.config).pop(name, None)
        if value:
            setattr(model.config, name, value)


def _ddp_names(model: Any) -> set[str]:
    """Each FP8 parameter's name, and those that it would have inside PEFT's wrappers."""
    return {
        f"{prefix}{unwrapped_name(path)}{'.base_layer' * depth}.{name}"
        for path, module in model.named_modules()
        if isinstance(module, Frozen)
        for name, prefix, depth in product(module.fp8_names(), ("", "base_model.model."), range(3))
    }


def _keep_from_ddp(model: Any) -> None:
    """Every rank has loaded the same frozen weights, so DDP need not broadcast them. gloo could not."""
    if names := _ddp_names(model):
        setattr(model, _DDP_IGNORED, sorted({*getattr(model, _DDP_IGNORED, ()), *names}))


def attach(model: Any) -> None:
    """Tells a model of its frozen weights, so that `save_pretrained` writes them as a checkpoint."""
    _keep_from_ddp(model)
    conversions = getattr(model, "_weight_conversions", None)
    if not _save.frozen_modules(model) or any(isinstance(entry, Writer) for entry in conversions or ()):
        return
    if conversions is None:  # built from a config, so it is saved as its family is
        conversions = get_model_conversion_mapping(model, add_legacy=False)
        conversions = [entry for entry in conversions if not isinstance(entry, PrefixChange)]
    model._weight_conversions = [Writer(conversions)]
    if getattr(model, "hf_quantizer", None) is None:
        model.hf_quantizer = Quantizer(Config(), pre_quantized=False)


def detach(model: Any) -> None:
    """Call it while the weights are still frozen."""
    if hasattr(model, _DDP_IGNORED):
        setattr(model, _DDP_IGNORED, sorted(set(getattr(model, _DDP_IGNORED)) - _ddp_names(model)))
    for entry in getattr(model, "_weight_conversions", None) or ():
        if isinstance(entry, Writer):
            model._weight_conversions = entry.conversions
    if isinstance(getattr(model, "hf_quantizer", None), Quantizer):
        vars(model).pop("hf_quantizer")
        vars(model).pop("quantization_method", None)
        model.is_quantized = False
        for config in (module.config for module in model.modules() if hasattr(module, "config")):
            for name in ("quantization_config", "_is_quantized", NOTES):
                vars(config).pop(name, None)
