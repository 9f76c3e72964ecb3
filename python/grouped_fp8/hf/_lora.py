"""PEFT's LoRA layers for FP8 weights. The stock ones add to a weight's stored values, which ignores its scales."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import peft
import torch
from packaging.version import Version
from peft.tuners import lora, oft
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor

from .._formats.recipe import FP8
from .._moe.adapters import Adapter
from ._forward import fp8_parts
from ._layers import Storage, plain_shape, recipe_of
from ._scales import Grid, dequantize, in_dtype, quantize, recipe_for, spread
from ._shards import is_sharded
from ._state import storage_for

if Version(peft.__version__).release < (0, 22):
    raise ImportError(f"grouped_fp8.hf: adapters on frozen weights need peft 0.22 or later, got {peft.__version__}")

_PLAIN_INITS = (True, False, "gaussian", "orthogonal", "eva")  # the others read or rewrite the base weight


def _weight_name(layer: Any) -> str:
    return getattr(layer, "parameter_name", "weight")


def _storage(layer: Any) -> Storage | None:
    return storage_for(layer.get_base_layer(), _weight_name(layer))


def _checksum(*tensors: Tensor) -> int:
    copies = (torch.empty(each.numel(), dtype=each.dtype).copy_(each.flatten()) for each in tensors)
    return zlib.crc32(torch.cat([each.view(torch.uint8) for each in copies]).numpy().data)


def _round_at_random(values: Tensor, generator: torch.Generator) -> Tensor:
    """To either neighbour in e4m3, with no bias. Rounding to nearest would undo any update under 3% of a weight."""
    step = torch.ldexp(torch.ones_like(values), values.frexp().exponent.clamp_min(-5) - 4)
    noise = torch.rand(values.shape, generator=generator, device=values.device)
    return ((values / step + noise).floor() * step).clamp(-448, 448).to(FP8)


class _OnFp8:
    """Checks and merging, for both kinds of layer. After `hf.disable` they behave as the stock ones.

    A subclass's `_deltas` yields the update of each of its matrices, `[N, K]`.
    """

    def update_layer(self: Any, *args: Any, config: Any, **kwargs: Any) -> None:
        is_dense_parameter = getattr(self, "parameter_name", None) == "weight"
        if _storage(self) and (config.init_lora_weights not in _PLAIN_INITS or config.lora_bias or is_dense_parameter):
            raise ValueError(
                f"grouped_fp8.hf: on FP8 weights, LoRA takes init_lora_weights from {_PLAIN_INITS}, no lora_bias, and "
                f"dense layers as target_modules; got init_lora_weights={config.init_lora_weights!r}, "
                f"lora_bias={config.lora_bias} and target_parameters={config.target_parameters}"
            )
        super().update_layer(*args, config=config, **kwargs)  # type: ignore[misc]

    @torch.no_grad()
    def merge(self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        if (storage := _storage(self)) is None:
            return super().merge(safe_merge, adapter_names)  # type: ignore[misc]
        adapters = [name for name in check_adapters_to_merge(self, adapter_names) if name in self.lora_A]
        if not adapters:
            return
        base, name = self.get_base_layer(), _weight_name(self)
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
        if not self.merged:  # subtracting again would not give these bits back
            self._unmerged = [tensor.to("cpu", copy=True) for tensor in stored]
        elif vars(self).get("_merged_checksum") != _checksum(*stored):
            self._unmerged = None
        self._add(*(each if each.ndim == 3 else each[None] for each in stored), grid, adapters)
        self._merged_checksum = _checksum(*stored)
        self.merged_adapters.extend(adapters)

    def _add(self: Any, data: Tensor, scale: Tensor, grid: Grid, adapters: list[str]) -> None:
        recipe = recipe_for(grid.block, recipe_of(self.get_base_layer()))
        generator = torch.Generator(data.device)
        for matrix, matrix_scale, delta in zip(data, scale, self._deltas(adapters), strict=True):
            values = dequantize(matrix, matrix_scale, grid, torch.float32) + delta
            # Ranks draw the same noise, but each merge draws its own, so that errors do not pile up in one direction.
            generator.manual_seed(_checksum(values[0]))
            matrix_scale.copy_(in_dtype(quantize(values, recipe, grid)[1], scale.dtype))
            matrix.copy_(_round_at_random(values / spread(matrix_scale, values.shape, grid), generator))

    @torch.no_grad()
    def unmerge(self: Any) -> None:
        if (storage := _storage(self)) is None or not self.merged:
            vars(self).pop("_unmerged", None)
            return super().unmerge()  # type: ignore[misc]
        stored = fp8_parts(self.get_base_layer(), _weight_name(self), storage)
        checksum = _checksum(*stored)
        if vars(self).get("_unmerged") is None or vars(self).get("_merged_checksum", checksum) != checksum:
            raise ValueError(
                f"grouped_fp8.hf: cannot unmerge from {_weight_name(self)}, which was loaded or frozen after the "
                "merge; call unload(), and add the adapter again"
            )
        for tensor, old in zip(stored, vars(self).pop("_unmerged"), strict=True):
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
    def _deltas(self, adapters: list[str]) -> Iterator[Tensor]:
        yield torch.stack([self.get_delta_weight(adapter).float() for adapter in adapters]).sum(0)

    def resolve_lora_variant(self, *args: Any, **kwargs: Any) -> Any:
        variant = super().resolve_lora_variant(*args, **kwargs)
        if variant is not None and _storage(self) is not None:
            raise ValueError(f"grouped_fp8.hf: an FP8 layer takes plain LoRA only, got {type(variant).__name__}")
        return variant


class OftLinear(oft.Linear):
    """It turns a layer's input, so it trains as it is."""

    def merge(self, *args: Any, **kwargs: Any) -> None:
        if _storage(self) is not None:
            raise ValueError("grouped_fp8.hf: cannot merge OFT into an FP8 layer; call hf.disable first")
        super().merge(*args, **kwargs)


_LAYERS = {lora.ParamWrapper: ParamWrapper, lora.Linear: Linear, oft.Linear: OftLinear}
for _ours in _LAYERS.values():
    _ours.__module__ = str(__package__)  # for pickles


def adapt(layer: Any) -> None:
    """Makes one of PEFT's layers, around frozen weights, one of ours."""
    if type(layer) in _LAYERS:
        layer.__class__ = _LAYERS[type(layer)]
    elif type(layer) not in _LAYERS.values():
        raise ValueError(
            f"grouped_fp8.hf: frozen FP8 weights take LoRA or OFT, and cannot learn as modules_to_save; got "
            f"{type(layer).__module__}.{type(layer).__name__}. Call hf.disable on that module first"
        )
