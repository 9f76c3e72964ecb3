"""What we know of a module of experts or a dense FP8 layer: its weights' names, order and scales."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.fbgemm_fp8 import FbgemmFp8Llama4TextExperts
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

from .. import Gate, Recipe
from .._formats.recipe import FP8
from ._scales import BLOCKS, FP8_BLOCKS, Block, Grid

Activation = Gate | str | Callable[[Tensor], Tensor]
DEFAULT_RECIPE = Recipe("rowwise")
LLAMA4_EXPERTS = (Llama4TextExperts, FbgemmFp8Llama4TextExperts)


@dataclass(frozen=True)
class Storage:
    """How a module holds FP8 weights. Each is a parameter under its usual name, with its scale beside it."""

    block: Block
    dtype: torch.dtype  # of the values that the weights stand for
    apart: bool = False  # gate and up have blocks of their own
    transposed: bool = False  # the model's own weights are [G, K, N]
    from_checkpoint: bool = False  # they came quantized
    # transformers' own FP8 modules keep the checkpoint's names and order. Ours always hold [G, N, K].
    is_ours: bool = True
    suffix: str = "_scale"

    def grid(self, name: str) -> Grid:
        return Grid(self.block, 2 if self.apart and name == "gate_up_proj" else 1)

    @property
    def holds_transposed(self) -> bool:
        return self.transposed and not self.is_ours


@dataclass(frozen=True)
class Enabled:
    """Kept on each converted module. Unpickling it imports this package, which registers the backend."""

    activation: Activation | None  # None calls the module's own gate
    config: Any  # with `implementation`, what `disable` puts back
    implementation: str | None


def is_experts(module: nn.Module) -> bool:
    if isinstance(module, LLAMA4_EXPERTS):
        return True
    return hasattr(module, "_apply_gate") and (has_backends(module) or "gate_up_proj" in module._parameters)


def has_backends(experts: nn.Module) -> bool:
    """Whether its forward is the one that its config's `experts_implementation` names."""
    return hasattr(experts, "is_transposed")


def projections(module: nn.Module) -> tuple[str, ...]:
    if isinstance(module, nn.Linear):
        return ("weight",)
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def is_transposed(experts: nn.Module) -> bool:
    return getattr(experts, "is_transposed", isinstance(experts, LLAMA4_EXPERTS))


def storage_of(module: Any) -> Storage | None:
    """None for plain weights. transformers' own FP8 modules are read as they stand."""
    if (storage := getattr(module, "fp8_storage", None)) is not None:
        return storage
    names = projections(module)
    weight = getattr(module, names[0])
    if not isinstance(weight, Tensor):
        return None
    suffix = next((end for end in ("_scale_inv", "_scale") if getattr(module, names[0] + end, None) is not None), None)
    if weight.element_size() > 1 and (suffix is None or isinstance(module, nn.Linear)):
        return None
    kind = type(module).__name__
    if suffix is None:
        raise ValueError(f"grouped_fp8.hf: {kind}.{names[0]} is {weight.dtype}, but has no scale")
    size = getattr(module, "block_size", None)
    block = BLOCKS["rowwise"] if suffix == "_scale" else BLOCKS["tensorwise"] if size is None else tuple(size)
    if (weight.element_size() == 1 and weight.dtype != FP8) or block not in FP8_BLOCKS:
        raise ValueError(
            f"grouped_fp8.hf: a quantized checkpoint must be {FP8} in blocks of 128x128, 32x32 or 1x32, or with one "
            f"scale a row or a matrix; {kind} has {weight.dtype} in blocks of {block}. Try hf.from_pretrained"
        )
    apart, transposed = False, False
    if names[0] == "gate_up_proj":
        # transformers loads a transposed checkpoint, such as Llama4's, into a module that says otherwise.
        _, inner, hidden = module.down_proj.shape
        transposed = weight.shape[1:] == (hidden, 2 * inner)
        shape = weight.mT.shape if transposed else weight.shape
        split, scale = Grid(block).split_at(shape[1] // 2), getattr(module, names[0] + suffix)
        fits = [scale.numel() == prod(grid.shape(shape)) for grid in (Grid(block), split)]
        apart = split.parts == 2 and fits[1] and not (transposed and fits[0])
    dtype = getattr(getattr(module, "config", None), "dtype", None) or torch.bfloat16
    return Storage(block, dtype, apart, transposed, from_checkpoint=True, is_ours=False, suffix=suffix)


def plain_shape(module: Any, name: str, storage: Storage) -> torch.Size:
    """The shape of the weight in the unquantized model."""
    *groups, rows, columns = shape = storage.grid(name).value_shape(getattr(module, name).shape)
    return torch.Size((*groups, columns, rows)) if storage.transposed and storage.is_ours else shape


def as_stored(data: Tensor, scale: Tensor, name: str, storage: Storage) -> tuple[Tensor, Tensor]:
    """Views of a module's data and scale, as `[..., N, K]` and its grid."""
    if storage.is_ours:
        return data, scale
    data = data.mT if storage.transposed else data
    grid = storage.grid(name)
    if not grid.fits(scale, data.shape, storage.transposed):
        raise ValueError(
            f"grouped_fp8.hf: the scale of {name} {list(data.shape)} must have shape {list(grid.shape(data.shape))}, "
            f"got {list(scale.shape)}; load with hf.from_pretrained"
        )
    return data, grid.fitted(scale, data.shape, storage.transposed)


def recipe_of(module: nn.Module) -> Recipe:
    return getattr(module, "fp8_recipe", DEFAULT_RECIPE)


def owner_of(model: nn.Module) -> Any:
    """The transformers model, from under wrappers such as PEFT's. None for a part of one."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def tied_to(model: Any, name: str) -> str | None:
    """The experts whose weights those at `name` share, as an encoder may its decoder's."""
    key = getattr(model, "all_tied_weights_keys", {}).get(name + ".down_proj")
    return key and key.removesuffix(".down_proj")


def present_dtype(model: PreTrainedModel) -> torch.dtype | None:
    """That of the plain weights. A cast through their `.data`, as PEFT makes, tells no frozen module."""
    plain = (each for name, each in model.named_parameters() if "_scale" not in name and "lora_" not in name)
    return next((each.dtype for each in plain if each.is_floating_point() and each.element_size() > 1), None)


def base_layer(module: Any) -> Any:
    """From under PEFT's layers."""
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module


def holder(root: nn.Module, key: str) -> tuple[Any, str]:
    path, _, name = key.rpartition(".")
    return root.get_submodule(path), name


def unwrapped_name(name: str) -> str:
    """Without the levels that PEFT adds."""
    return name.replace(".base_layer", "")


def skipped_names(function: str, model: nn.Module, skip: str | Iterable[str]) -> set[str]:
    """The modules that a pattern matches, and those inside them."""
    names, skipped = [name for name, _ in model.named_modules()], set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not isinstance(pattern, str):
            raise TypeError(f"{function}: skip must hold glob patterns of module names, got {pattern!r}")
        globs = pattern, pattern + ".*"
        matches = {name for name in names if any(fnmatchcase(unwrapped_name(name), glob) for glob in globs)}
        if not matches:
            example = next((name for name, module in model.named_modules() if is_experts(module)), names[-1])
            raise ValueError(f"{function}: skip pattern {pattern!r} matches no module; names are like {example!r}")
        skipped |= matches
    return skipped


def find_experts(function: str, model: nn.Module) -> dict[str, Any]:
    layers = {name: module for name, module in model.named_modules() if is_experts(module)}
    if layers:
        return layers
    for name, module in model.named_modules():
        if "Expert" in type(module).__name__ or name.endswith(".experts"):
            if (method := getattr(model, "quantization_method", None)) is not None:
                raise ValueError(
                    f"{function}: {type(module).__name__}, as transformers loaded it from the "
                    f"{getattr(method, 'value', method)} format, is not supported; try hf.from_pretrained"
                )
            raise ValueError(
                f"{function}: the {type(model).__name__} family is not supported, because its experts "
                f"({type(module).__name__} at {name!r}) do not use transformers' experts interface"
            )
    raise ValueError(f"{function}: found no mixture-of-experts layer in {type(model).__name__}")
