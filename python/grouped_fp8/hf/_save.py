"""Frozen weights as a compressed-tensors or gpt-oss checkpoint, under the names of the family's own checkpoints."""

import copy
import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import (
    Interleave,
    Transpose,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)

from . import _formats
from ._frozen import Frozen
from ._layers import LLAMA4_EXPERTS, is_experts, projections
from ._scales import Grid
from ._shards import is_sharded

_ANY_EXPERT = r"experts\.\d+\..*"  # vLLM and compressed-tensors look a layer up by its first expert's matrices


def frozen_modules(model: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in model.named_modules() if isinstance(each, Frozen) and each.fp8_storage.is_ours}


def _revert(model: Any, conversions: list[Any], state: dict[str, Tensor]) -> dict[str, Tensor]:
    view = copy.copy(model)
    view._weight_conversions = conversions
    return revert_weight_conversion(view, state)


def _file_name(key: str, conversions: list[Any]) -> str:
    renamings = [entry.reverse_transform() for entry in conversions[::-1] if isinstance(entry, WeightRenaming)]
    return rename_source_key(key, renamings, [], reverse=True)[0]


def _takes_gpt_oss_format(model: Any) -> bool:
    """Whether its experts are all MXFP4 and nothing else is quantized, as in the checkpoints that engines know."""
    frozen = frozen_modules(model)
    return (
        model.config.model_type == "gpt_oss"
        and frozen.keys() == {name for name, module in model.named_modules() if is_experts(module)}
        and all(module.fp8_storage.grid("").is_packed for module in frozen.values())
    )


def describe(model: Any, conversions: list[Any]) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """The checkpoint's `quantization_config`, and our notes beside it."""
    targets: dict[str, list[str]] = defaultdict(list)
    notes: dict[str, Any] = {}
    layers = {name: module for name, module in model.named_modules() if is_experts(module)}
    is_uniform = len({getattr(getattr(each, "fp8_storage", None), "block", None) for each in layers.values()}) == 1
    for name, module in frozen_modules(model).items():
        if name not in layers:
            target = _file_name(name + ".weight", conversions).removesuffix(".weight")
        elif is_uniform:
            target = rf"re:.*\.{_ANY_EXPERT}"
        else:  # engines name a block as they like, but keep its layer's number
            layer = re.search(r"\w+\.\d+\.", name)
            target = rf"re:(.*\.)?{re.escape(layer[0]) if layer else ''}.*{_ANY_EXPERT}"
        names = targets[module.fp8_storage.grid("").name]
        names += [target] * (target not in names)
        if options := _formats.recipe_options(module.fp8_recipe):
            notes["recipe"] = options
        if module.fp8_storage.apart and module.fp8_storage.block[0]:
            notes["apart"] = True
    if targets and _takes_gpt_oss_format(model):
        return copy.deepcopy(_formats.GPT_OSS_CONFIG), notes
    return _formats.compressed_tensors_config(targets) if targets else None, notes


def _is_splittable(module: Any, name: str, conversions: list[Any]) -> bool:
    """Whether gate and up can go into tensors of their own, with no block cut in two."""
    grid = module.fp8_storage.grid(name)
    if grid.block[0] <= 1 or name != "gate_up_proj":
        return True
    interleaves = any(
        isinstance(each, Interleave) for entry in conversions for each in getattr(entry, "operations", ())
    )
    return not interleaves and grid == grid.split_at(module.gate_up_proj.shape[1] // 2)


def _files_of(model: Any, conversions: list[Any], key: str, module: Any, tensor: Tensor) -> dict[str, Tensor]:
    """The checkpoint's tensors for one weight, or for its scales by row. Both are still `[..., N, K]`."""
    path, _, name = key.rpartition(".")
    if not _is_splittable(module, projections(module)[0], conversions):
        return {_file_name(key, conversions): tensor}
    if isinstance(module, LLAMA4_EXPERTS):  # its FP8 checkpoints have a matrix for each expert
        roles, path = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,), _file_name(path, conversions)
        return {
            f"{path}.{index}.{role}.weight": matrix
            for index, expert in enumerate(tensor)
            for role, matrix in zip(roles, expert.chunk(len(roles)), strict=True)
        }
    kept = [
        each for each in conversions if not any(isinstance(op, Transpose) for op in getattr(each, "operations", ()))
    ]
    return _revert(model, kept, {key: tensor})


def _scales_of(model: Any, conversions: list[Any], key: str, module: Any, scale: Tensor) -> dict[str, Tensor]:
    name = key.rpartition(".")[2]
    grid, rows = module.fp8_storage.grid(name), getattr(module, name).shape[-2]
    result = {}
    for file_key, piece in _files_of(model, conversions, key, module, grid.by_row(scale, rows)).items():
        if scale.shape[-1] == 1 and piece.shape[-1] != 1:  # transformers 5.17 squeezes what it splits
            piece = piece[..., None]
        holds_both = name == "gate_up_proj" and piece.shape[-2] == rows and getattr(module, "is_concatenated", True)
        is_tensorwise = grid.block == (0, 0)  # vLLM wants a scale for gate and one for up
        piece = Grid(grid.block, (2 if is_tensorwise else grid.parts) if holds_both else 1).by_block(piece)
        result[file_key + "_scale"] = piece.reshape(1) if is_tensorwise and piece.ndim == 2 else piece
    return result


def _as_packed_file(name: str, tensor: Tensor, is_gpt_oss: bool) -> tuple[str, Tensor]:
    """The name and shape that the format has for an MXFP4 weight, or for its scales."""
    if name.endswith("_scale"):
        return name + "s" * is_gpt_oss, tensor
    return (name + "_blocks", tensor.unflatten(-1, (-1, 16))) if is_gpt_oss else (name + "_packed", tensor)


def as_checkpoint(model: Any, state: dict[str, Tensor], conversions: list[Any]) -> dict[str, Tensor]:
    """`state` may be any part of the model's, as it is when an offloaded model is saved."""
    # Ernie-VL's files mix two modules' experts, which may differ in size or be frozen apart. They stay stacked.
    conversions = [each for each in conversions if sum(".experts." in name for name in each.target_patterns) < 2]
    result: dict[str, Tensor] = {}
    is_gpt_oss = _takes_gpt_oss_format(model)
    for path, module in frozen_modules(model).items():
        grid = module.fp8_storage.grid("")
        for key in (f"{path}.{name}" for name in projections(module)):
            files: dict[str, Tensor] = {}
            if (data := state.pop(key, None)) is not None:
                if data.dtype != grid.data_dtype or is_sharded(data):
                    kind = "MXFP4" if grid.is_packed else "FP8"
                    raise ValueError(
                        f"grouped_fp8.hf: to be saved, {key} must be a whole {kind} tensor, got a {data.dtype} "
                        f"{type(data).__name__}; pass the model's own state, gathered, as state_dict"
                    )
                as_bytes = data.cpu().view(torch.uint8)  # on the CPU, because splitting copies it
                parts = _files_of(model, conversions, key, module, as_bytes)
                files |= {file_key: part.view(grid.data_dtype) for file_key, part in parts.items()}
            if (scale := state.pop(key + module.fp8_storage.suffix, None)) is not None:
                files |= _scales_of(model, conversions, key, module, scale.cpu())
            if grid.is_packed:
                files = dict(_as_packed_file(*file, is_gpt_oss) for file in files.items())
            elif module.fp8_storage.transposed:
                files = {name: each.mT if each.ndim == 3 else each for name, each in files.items()}
            result |= files
    return result | _revert(model, conversions, state)
