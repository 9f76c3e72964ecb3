"""Modules that hold FP8 weights. They keep their own class's name and code, under a mixin that guards the weights."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn

from .. import Recipe
from .._linear.frozen_weight import check_written, guard, unguard
from ._checkpoint import Names
from ._forward import dense_forward, experts_forward
from ._internals import saving, teach_fsdp
from ._layers import Storage, as_stored, is_transposed, projections
from ._scales import dequantize, quantize, stored_block
from ._shards import on_first_rank, shard_like, shard_scale, whole
from ._state import storage_for, update


class Frozen(nn.Module):
    fp8_storage: Storage
    fp8_recipe: Recipe
    _plain_class: type
    _hf_quantized_needs_local_tp = True  # transformers' tensor parallelism then hands over plain tensors

    @property
    def compute_dtype(self) -> torch.dtype:
        """PEFT makes its adapters in this."""
        return self.fp8_storage.dtype

    def fp8_names(self) -> list[str]:
        return [name + end for name in projections(self) for end in ("", self.fp8_storage.suffix)]

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"frozen={self.fp8_storage.grid('').name}"]))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        guarded = {id(self._parameters.get(name)) for name in self.fp8_names()}
        device = getattr(self, projections(self)[0]).device
        dtype = fn(torch.empty(0, dtype=self.fp8_storage.dtype, device=device)).dtype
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

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
        if state:
            update(self, Names(self), state, prefix, metadata.get("assign_to_params_buffers", False), rest[-1])
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        self._guard_weights()

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        # A model that was frozen through one of its parts would save FP8 values as if they were the weights.
        call = saving() if self.fp8_storage.is_ours else None
        if call and not any(getattr(call["self"], name, None) for name in ("hf_quantizer", "_hf_peft_config_loaded")):
            raise ValueError(
                f"grouped_fp8.hf: cannot save this {type(call['self']).__name__}, because hf.enable froze a part of it "
                "and never saw the whole; call hf.enable on the whole model, with skip= for the layers that stay plain"
            )
        super()._save_to_state_dict(state, prefix, keep_vars)
        # transformers goes on to gather what it sharded, which it cannot do for ours over gloo or from packed shards.
        if call and getattr(call["self"].config, "distributed_config", None) and not call["distributed_checkpoint"]:
            state.update({prefix + name: on_first_rank(state[prefix + name]) for name in self.fp8_names()})

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return new_frozen, (self._plain_class,), self.__getstate__()


def on_wrapping(wrapper: Any, name: str, child: Any, is_frozen: Callable[[Any], bool] | None = None) -> None:
    """torch calls this as one of PEFT's layers takes a module in, which is before that layer reads the weight."""
    is_adapted = name in ("base_layer", "original_module") and hasattr(wrapper, "adapter_layer_names")
    if is_adapted and child is not None and any(map(is_frozen or Frozen.__instancecheck__, child.modules())):
        from ._lora import adapt  # on first need, because peft is optional

        adapt(wrapper)


nn.modules.module.register_module_module_registration_hook(on_wrapping)


def _is_frozen_parameter(module: nn.Module, name: str) -> bool:
    return storage_for(module, name) is not None


@cache
def _frozen_class(plain: Any) -> type:
    teach_fsdp(_is_frozen_parameter)
    forward: Any = dense_forward if issubclass(plain, nn.Linear) else experts_forward
    if hasattr(plain, "_apply_gate"):  # torch.export reads the names of the family's own arguments
        forward = wraps(plain.forward)(lambda *args, **kwargs: experts_forward(*args, **kwargs))
    return type(plain.__name__, (Frozen, plain), {"_plain_class": plain, "__module__": __name__, "forward": forward})


def new_frozen(plain: type) -> Any:
    return object.__new__(_frozen_class(plain))


def adopt(module: Any, storage: Storage) -> None:
    """Marks a module whose parameters already are as `storage` says."""
    module.fp8_storage = storage
    if not isinstance(module, Frozen):
        module.__class__ = _frozen_class(module.__class__)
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


def tie(model: Any, name: str, other: str) -> None:
    """Gives the experts at `name` the frozen weights of those at `other`, where the plain ones were tied."""
    experts, source = model.get_submodule(name), model.get_submodule(other)
    for key in source.fp8_names():
        if key in source._parameters:
            experts._parameters[key] = source._parameters[key]
        getattr(model, "all_tied_weights_keys", {})[f"{name}.{key}"] = f"{other}.{key}"
    experts.fp8_recipe = source.fp8_recipe
    adopt(experts, source.fp8_storage)


def plain_weight(module: Any, name: str, dtype: torch.dtype | None) -> Tensor:
    """Whole and dequantized, in the order of the unquantized model."""
    storage = module.fp8_storage
    data, scale = as_stored(whole(getattr(module, name)), whole(getattr(module, name + storage.suffix)), name, storage)
    values = dequantize(data, scale, storage.grid(name), dtype or storage.dtype)
    return values.mT.contiguous() if storage.transposed else values


def thaw(module: Any, dtype: torch.dtype | None) -> None:
    """Dequantizes weights of ours. transformers' own FP8 modules go back to how they were loaded."""
    storage = module.fp8_storage
    for name in projections(module) if storage.is_ours else ():
        values = plain_weight(module, name, dtype)
        module._parameters[name] = nn.Parameter(shard_like(values, getattr(module, name), storage.transposed))
        delattr(module, name + storage.suffix)
    for name in projections(module):
        unguard(module._parameters.get(name))
    del module.fp8_storage
    module.__class__ = module._plain_class
