"""PEFT's LoRA layers for FP8 weights. The stock ones add to a weight's stored values, which ignores its scales."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor, nn

from .._moe.steps import Adapter
from ._forward import fp8_parts
from ._layers import Storage, plain_shape, recipe_of
from ._scales import FP8, Grid, dequantize, in_dtype, quantize, recipe_for, spread
from ._shards import is_sharded

_PLAIN_INITS = (True, False, "gaussian", "orthogonal", "eva")  # the others read or rewrite the base weight
_stock_dispatch = lora.model.dispatch_default


def _storage(layer: Any) -> Storage | None:
    base = layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer
    return getattr(base, "fp8_storage", None)


def _round_at_random(values: Tensor, generator: torch.Generator) -> Tensor:
    """To either neighbour in e4m3, with no bias. Rounding to nearest would undo any update under 3% of a weight."""
    step = torch.ldexp(torch.ones_like(values), values.frexp().exponent.clamp_min(-5) - 4)
    noise = torch.rand(values.shape, generator=generator, device=values.device)
    return ((values / step + noise).floor() * step).clamp(-448, 448).to(FP8)


class _OnFp8:
    """Merging, for both kinds of layer. After `hf.disable` they behave as the stock ones.

    A subclass's `_deltas` yields the update of each of its matrices, `[N, K]`.
    """

    def _fp8_name(self) -> str:
        return getattr(self, "parameter_name", "weight")

    @torch.no_grad()
    def merge(self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        if (storage := _storage(self)) is None:
            return super().merge(safe_merge, adapter_names)  # type: ignore[misc]
        adapters = [name for name in check_adapters_to_merge(self, adapter_names) if name in self.lora_A]
        if not adapters:
            return
        base, name = self.get_base_layer(), self._fp8_name()
        if is_sharded(getattr(base, name)) or getattr(base, name).is_meta:
            raise ValueError(f"grouped_fp8.hf: cannot merge into {name} while it is sharded or offloaded")
        if storage.grid(name).is_packed:
            raise ValueError(
                f"grouped_fp8.hf: cannot merge into {name}, whose 4 bits are too coarse for an update; keep the "
                "adapter apart, or call hf.disable first"
            )
        factors = [layer[adapter].weight for layer in (self.lora_A, self.lora_B) for adapter in adapters]
        if safe_merge and not all(factor.isfinite().all() for factor in factors):
            raise ValueError(f"grouped_fp8.hf: cannot merge {adapters}, whose weights are not finite")
        stored, grid = fp8_parts(base, name, storage), storage.grid(name)
        before = [tensor.to("cpu", copy=True) for tensor in stored]
        self._add(*(each if each.ndim == 3 else each[None] for each in stored), grid, adapters)
        self.__dict__.setdefault("_unmerged", before)  # subtracting again would not give these bits back
        self.merged_adapters.extend(adapters)

    def _add(self: Any, data: Tensor, scale: Tensor, grid: Grid, adapters: list[str]) -> None:
        recipe = recipe_for(grid.block, recipe_of(self.get_base_layer()))
        generator = torch.Generator(data.device).manual_seed(0)
        for matrix, matrix_scale, delta in zip(data, scale, self._deltas(adapters), strict=True):
            values = dequantize(matrix, matrix_scale, grid, torch.float32) + delta
            matrix_scale.copy_(in_dtype(quantize(values, recipe, grid)[1], scale.dtype))
            matrix.copy_(_round_at_random(values / spread(matrix_scale, values.shape, grid), generator))

    @torch.no_grad()
    def unmerge(self: Any) -> None:
        before, storage = self.__dict__.pop("_unmerged", None), _storage(self)
        if storage is None or not self.merged:
            return super().unmerge()  # type: ignore[misc]
        if before is None:
            raise ValueError("grouped_fp8.hf: cannot unmerge an adapter that was merged before the weights were frozen")
        for tensor, old in zip(fp8_parts(self.get_base_layer(), self._fp8_name(), storage), before, strict=True):
            tensor.copy_(old)
        self.merged_adapters.clear()


class ParamWrapper(_OnFp8, lora.ParamWrapper):  # PEFT recognizes this class by its name
    def get_param(self) -> Tensor:
        """Stands in for the plain weight, of which PEFT reads only the shape, dtype and device."""
        base, name, storage = self.get_base_layer(), self.parameter_name, _storage(self)
        if storage is None:
            return super().get_param()
        one = torch.empty((), dtype=storage.dtype, device=getattr(base, name).device)
        return one.expand(plain_shape(base, name, storage))

    def _factors(self, adapter: str, storage: Storage) -> tuple[Tensor, Tensor]:
        """A `[G, r, K]` and B `[G, N, r]`, with the adapter's scaling."""
        left, right, scaling = self.get_delta_factors(adapter)
        return (left.mT, right.mT * scaling) if storage.transposed else (right, left * scaling)

    def _deltas(self, adapters: list[str]) -> Iterator[Tensor]:
        factors = [self._factors(adapter, self.get_base_layer().fp8_storage) for adapter in adapters]
        for expert in range(self.num_experts):
            yield torch.stack([b[expert].float() @ a[expert].float() for a, b in factors]).sum(0)

    @contextmanager
    def _activate_lora(self, active_adapters: list[str]) -> Iterator[None]:
        base, storage = self.get_base_layer(), _storage(self)
        if storage is None:
            with super()._activate_lora(active_adapters):
                yield
            return
        weight = getattr(base, self.parameter_name)
        if is_sharded(weight):
            raise ValueError("grouped_fp8.hf: LoRA on experts does not support tensor or expert parallelism; use FSDP2")
        outer, adapters = getattr(base, "fp8_adapters", ()), [name for name in active_adapters if name in self.lora_A]
        is_down = self.parameter_name == "down_proj"
        base.fp8_adapters = (*outer, *(Adapter(is_down, *self._factors(name, storage)) for name in adapters))
        try:
            yield
        finally:
            base.fp8_adapters = outer


class Linear(_OnFp8, lora.Linear):
    def _get_base_layer_device_and_dtype(self, base_layer: Any) -> tuple[torch.device, torch.dtype]:
        device, dtype = super()._get_base_layer_device_and_dtype(base_layer)
        return device, dtype if (storage := _storage(self)) is None else storage.dtype

    def _deltas(self, adapters: list[str]) -> Iterator[Tensor]:
        yield torch.stack([self.get_delta_weight(adapter).float() for adapter in adapters]).sum(0)

    def resolve_lora_variant(self, *args: Any, **kwargs: Any) -> Any:
        variant = super().resolve_lora_variant(*args, **kwargs)
        if variant is not None and _storage(self) is not None:
            raise ValueError(f"grouped_fp8.hf: an FP8 layer takes plain LoRA only, got {type(variant).__name__}")
        return variant


def _is_fp8_target(target: nn.Module, parameter_name: str | None) -> bool:
    base: Any = target.get_base_layer() if hasattr(target, "get_base_layer") else target  # type: ignore[operator]
    return _storage(base) is not None and (parameter_name or "weight") in base.fp8_names()


def _dispatch(target: Any, adapter_name: str, config: Any, parameter_name: str | None = None, **kwargs: Any) -> Any:
    if not _is_fp8_target(target, parameter_name):
        return _stock_dispatch(target, adapter_name, config=config, parameter_name=parameter_name, **kwargs)
    if config.init_lora_weights not in _PLAIN_INITS or config.lora_bias or parameter_name == "weight":
        raise ValueError(
            f"grouped_fp8.hf: on FP8 weights, LoRA takes init_lora_weights from {_PLAIN_INITS}, no lora_bias, and "
            f"dense layers as target_modules; got init_lora_weights={config.init_lora_weights!r}, "
            f"lora_bias={config.lora_bias} and target parameter {parameter_name!r}"
        )
    if parameter_name is None:
        return Linear(target, adapter_name, config=config, **kwargs)
    return ParamWrapper(target, adapter_name, parameter_name=parameter_name, config=config, **kwargs)


def register() -> None:
    """PEFT lists its quantized layers in a function's body, so ours go in front of its last choice."""
    lora.model.dispatch_default = _dispatch


def convert_adapters(model: nn.Module) -> None:
    """For adapters that were added before the weights were frozen."""
    for module in model.modules():
        ours: Any = {lora.ParamWrapper: ParamWrapper, lora.Linear: Linear}.get(type(module))
        if ours is not None and _is_fp8_target(module, getattr(module, "parameter_name", None)):
            module.__class__ = ours
