"""Modules that hold FP8 weights. They keep their own class's name and code, under a mixin that guards the weights."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor, nn
from transformers import PreTrainedModel

from .. import Recipe
from .._linear.frozen_weight import check_written, guard, unguard
from ._forward import dense_forward, experts_forward
from ._layers import Storage, as_stored, is_transposed, projections
from ._scales import dequantize, quantize, stored_block
from ._shards import shard_like, shard_scale, whole
from ._state import convert_state


class Frozen(nn.Module):
    fp8_storage: Storage
    fp8_recipe: Recipe
    _plain_class: type
    _hf_quantized_needs_local_tp = True  # transformers' tensor parallelism then hands over plain tensors

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        forward = dense_forward if isinstance(self, nn.Linear) else experts_forward
        return forward(self, *args, **kwargs)

    def fp8_names(self) -> list[str]:
        return [name + end for name in projections(self) for end in ("", self.fp8_storage.suffix)]

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"frozen={self.fp8_storage.grid('').name}"]))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        guarded = {id(self._parameters.get(name)) for name in self.fp8_names()}
        dtype = fn(torch.empty(0, dtype=self.fp8_storage.dtype, device=self._device())).dtype
        self.fp8_storage = replace(self.fp8_storage, dtype=dtype)

        def without_casting(tensor: Tensor) -> Tensor:
            if id(tensor) not in guarded:
                return fn(tensor)
            example = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
            return fn(tensor) if example.dtype == tensor.dtype else tensor.to(example.device)

        super()._apply(without_casting, recurse)
        self._guard_weights()
        return self

    def _guard_weights(self) -> None:
        for name in projections(self):
            guard(self._parameters.get(name))

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if param is not None and name in projections(self) and name in self._parameters:
            check_written(getattr(self, name), param, f"replacing {name} with")
        super().register_parameter(name, param)
        self._guard_weights()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._guard_weights()

    def _device(self) -> torch.device:
        return getattr(self, projections(self)[0]).device

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name in projections(self):
            try:
                convert_state(self, name, self.fp8_storage, state, prefix)
            except (TypeError, ValueError) as error:
                rest[-1].append(f"{prefix}{name} does not fit a frozen {type(self).__name__}: {error}")
                return
        super()._load_from_state_dict(state, prefix, *rest)
        self._guard_weights()

    def _save_to_state_dict(self, *args: Any) -> None:
        if self.fp8_storage.is_ours:
            _check_the_saver_knows()
        super()._save_to_state_dict(*args)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_frozen, (self._plain_class,), self.__getstate__()


def _check_the_saver_knows() -> None:
    """A model that was frozen through one of its parts would save FP8 values as if they were the weights."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "save_pretrained":
        frame = frame.f_back
    model = None if frame is None else frame.f_locals.get("self")
    is_unaware = isinstance(model, PreTrainedModel) and getattr(model, "hf_quantizer", None) is None
    if is_unaware and not getattr(model, "_hf_peft_config_loaded", False):  # then it saves its adapter alone
        raise ValueError(
            f"grouped_fp8.hf: cannot save this {type(model).__name__}, because hf.enable froze a part of it and never "
            "saw the whole; call hf.enable on the whole model, with skip= for the layers that stay as they are"
        )


@cache
def _frozen_class(plain: type) -> type:
    if find_spec("peft") and Version(version("peft")).release >= (0, 22):  # an older one's adapters raise when called
        from . import _lora  # on first need, because peft is optional and slow to import

        _lora.register()
    return type(plain.__name__, (Frozen, plain), {"_plain_class": plain, "__module__": __name__})


def _new_frozen(plain: type) -> Any:
    return object.__new__(_frozen_class(plain))


def adopt(module: Any, storage: Storage) -> None:
    """Marks a module whose parameters already are as `storage` says."""
    module.fp8_storage = storage
    if not isinstance(module, Frozen):
        plain: type = type(module)
        module.__class__ = _frozen_class(plain)
    for name in module.fp8_names():
        if (parameter := module._parameters.get(name)) is not None:
            parameter.requires_grad_(False)
    module._guard_weights()


def set_frozen(module: nn.Module, name: str, value: Tensor) -> None:
    parameter: Any = nn.Parameter(value, requires_grad=False)
    parameter._is_hf_initialized = True  # or transformers would draw random values for it
    setattr(module, name, parameter)


def freeze(experts: Any, recipe: Recipe) -> None:
    transposed = is_transposed(experts)
    storage = Storage(stored_block(recipe), experts.down_proj.dtype, transposed=transposed)
    frozen = {}
    for name in projections(experts):
        weight, grid = getattr(experts, name), storage.grid(name)
        data, scale = quantize(whole(weight).mT if transposed else whole(weight), recipe, grid)
        frozen[name] = shard_like(data, weight, transposed)
        frozen[name + storage.suffix] = shard_scale(scale, frozen[name], grid)
    for name, value in frozen.items():
        set_frozen(experts, name, value)
    adopt(experts, storage)


def thaw(module: Any) -> None:
    """Dequantizes weights of ours. transformers' own FP8 modules go back to how they were loaded."""
    storage = module.fp8_storage
    for name in projections(module) if storage.is_ours else ():
        data, scale = getattr(module, name), getattr(module, name + storage.suffix)
        values = dequantize(*as_stored(whole(data), whole(scale), name, storage), storage.grid(name), storage.dtype)
        values = values.mT.contiguous() if storage.transposed else values
        module._parameters[name] = nn.Parameter(shard_like(values, data, storage.transposed))
        delattr(module, name + storage.suffix)
    for name in projections(module):
        unguard(module._parameters.get(name))
    del module.fp8_storage
    module.__class__ = module._plain_class
