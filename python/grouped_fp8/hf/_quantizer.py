"""Our side of transformers' quantizer interface, and `from_pretrained`, which goes through it."""

import copy
import json
import os
import warnings
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils import find_adapter_config_file
from transformers.utils.quantization_config import QuantizationConfigMixin

from .. import Recipe, RecipeName
from .._formats.recipe import as_recipe
from . import _save
from ._convert import disable
from ._formats import COMPRESSED, NOTES, declared_blocks
from ._frozen import Frozen
from ._hooks import Writer, attach, detach, origin_of
from ._internals import METHOD, accept_quantized_checkpoints, changed, saving, swap_conversions
from ._load import Loader
from ._shards import is_sharded, on_first_rank

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


@register_quantization_config(METHOD)
class GroupedFp8Config(QuantizationConfigMixin):
    """As `quantization_config`, has transformers' `from_pretrained` load a model as `hf.from_pretrained` does."""

    recipe: Recipe | None = None  # 0.2.0's pickles have neither
    skip: Iterable[str] = ()

    def __init__(self, recipe: Recipe | RecipeName | None = "rowwise", skip: str | Iterable[str] = ()) -> None:
        self.quant_method = METHOD
        self.recipe = None if recipe is None else as_recipe("hf.GroupedFp8Config", recipe)
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        self.settings: dict[str, Any] = {}  # the checkpoint's own
        self.notes: dict[str, Any] = {}

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD, "recipe": self.recipe and asdict(self.recipe), "skip": self.skip}

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        recipe = config_dict.get("recipe", "rowwise")
        config = cls(Recipe(**recipe) if isinstance(recipe, dict) else recipe, config_dict.get("skip", ()))
        return (config, kwargs) if return_unused_kwargs else config

    def taking_over(self, config: Any) -> "GroupedFp8Config":
        """A copy that holds the checkpoint's settings. Without those, transformers chooses our quantizer."""
        ours = copy.copy(self)
        for each in (config.get_text_config(decoder=True), config):
            ours.notes = vars(each).pop(NOTES, ours.notes)
            if settings := vars(each).pop("quantization_config", None):
                ours.settings = settings if isinstance(settings, dict) else settings.to_dict()
        if ours.settings and getattr(config, "expert_dtype", None) == "fp4":  # DeepSeek-V4 says so beside them
            ours.settings = ours.settings | {"expert_dtype": "fp4"}
        declared_blocks(ours.settings)  # which refuses a format before its files are fetched
        return ours


accept_quantized_checkpoints(GroupedFp8Config)


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    is_trainable = True
    is_qat_trainable = True  # so that Trainer takes a model with no adapter: all but the FP8 weights can learn
    is_compileable = True
    format = COMPRESSED  # of the checkpoint that is being saved
    loader: Any = None

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self.loader = Loader(model, self.quantization_config, kwargs["checkpoint_files"], kwargs.get("device_map"))

    def update_weight_conversions(self, weight_conversions: list[Any], *args: Any, **kwargs: Any) -> list[Any]:
        return [self.loader.plan(weight_conversions), *weight_conversions] if self.loader else weight_conversions

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        loader, self.loader = self.loader, None
        if loader.unread:
            raise changed(f"transformers' loader never asked for {min(loader.unread)}")
        for module in model.modules():
            for name in module.fp8_names() if isinstance(module, Frozen) else ():
                getattr(module, name).requires_grad_(False)
        if not _save.frozen_modules(model):
            detach(model)
            return model
        attach(model, self)
        origin_of(model).settings, origin_of(model).carried = self.quantization_config.settings, loader.carried
        self._describe(model)
        return model

    def _describe(self, model: Any, asked: str | None = None) -> list[str]:
        """Writes the checkpoint's settings into the config, and returns any warnings about them."""
        vars(model.config).pop("quantization_config", None)
        vars(model.config).pop(NOTES, None)
        if not _save.frozen_modules(model):  # as after hf.disable on each of its layers
            return []
        plan = _save.plan(model, origin_of(model), asked)
        self.format, model.config.quantization_config = plan.format, plan.settings
        vars(model.config).update({NOTES: plan.notes} if plan.notes else {})
        return plan.warnings

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        """`save_pretrained` calls this before it writes the config, and takes the result for its own argument."""
        if (call := saving()) is None:
            raise changed("transformers saves a model in a new way")
        given = call["state_dict"]  # Trainer passes the state that FSDP gathered, on one rank alone
        if getattr(model, "_hf_peft_config_loaded", False):
            return given, {}
        for warning in self._describe(model, call["kwargs"].get("checkpoint_format")):
            warnings.warn(f"grouped_fp8.hf: {warning}", stacklevel=3)
        swap_conversions(model, [Writer()])  # loading an adapter replaces them
        is_left_to_us = given is None and getattr(model.config, "distributed_config", None) is None
        if is_left_to_us and not call["distributed_checkpoint"] and any(map(is_sharded, model.parameters())):
            state = model.state_dict(keep_vars=True)  # which the user sharded
            gathered = {tensor: on_first_rank(tensor) for tensor in dict.fromkeys(state.values())}  # a tied weight once
            given = {key: gathered[tensor] for key, tensor in state.items() if torch.distributed.get_rank() == 0}
        if not call["save_original_format"] and origin_of(model).carried:  # the conversions would have added them
            given = {**(model.state_dict() if given is None else given), **origin_of(model).carried}
        return given, {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        disable(model)
        return model if dtype is None else model.to(dtype)


def _config_of(name: Any, kwargs: dict[str, Any]) -> Any:
    """For an adapter's folder, that of its base."""
    options = {key: kwargs[key] for key in _HUB_OPTIONS if key in kwargs}
    if (adapter := find_adapter_config_file(name, **options)) and not Path(name, "config.json").is_file():
        name = json.loads(Path(adapter).read_text())["base_model_name_or_path"]
    return transformers.AutoConfig.from_pretrained(name, trust_remote_code=kwargs.get("trust_remote_code"), **options)


def from_pretrained(
    name: str | os.PathLike[str],
    recipe: Recipe | RecipeName | None = None,
    *,
    skip: str | Iterable[str] = (),
    model_class: Any = None,
    **kwargs: Any,
) -> Any:
    """Loads a model with frozen FP8 or MXFP4 experts, from a folder or the hub.

    An unquantized checkpoint is quantized by `recipe` (rowwise by default) as it is read, except in the modules that
    `skip`'s glob patterns match. A quantized one keeps its own bits. `model_class` defaults to the checkpoint's
    architecture, and `kwargs` go to its `from_pretrained`.
    """
    ours = GroupedFp8Config(None if recipe is None else as_recipe("hf.from_pretrained", recipe), skip)
    if kwargs.pop("quantization_config", None) is not None:
        raise ValueError("hf.from_pretrained: takes no quantization_config; pass recipe and skip")
    config = kwargs.pop("config", None)
    is_given = isinstance(config, transformers.PreTrainedConfig)
    config = copy.deepcopy(config) if is_given else _config_of(os.fspath(config or name), kwargs)
    for key in [key for key in kwargs if hasattr(config, key)]:
        if key not in ("dtype", "torch_dtype", "distributed_config"):
            setattr(config, key, kwargs.pop(key))
    named = (getattr(transformers, each, None) for each in config.architectures or ())
    fitting = (each for each in named if each is not None and isinstance(config, each.config_class))
    model_class = model_class or next(fitting, transformers.AutoModelForCausalLM)
    return model_class.from_pretrained(name, config=config, quantization_config=ours.taking_over(config), **kwargs)
