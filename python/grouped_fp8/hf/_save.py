"""Frozen weights as a checkpoint that engines read, or as the plain weights that a trainer sends to one."""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import core_model_loading as loading

from .. import Recipe
from .._formats.recipe import FP8
from . import _formats
from ._checkpoint import HALVES, only_transposes
from ._formats import COMPRESSED, FINE_GRAINED, GPT_OSS, Contents, Format
from ._frozen import Frozen, plain_weight
from ._internals import revert
from ._layers import base_layer, holder, is_experts, present_dtype, projections
from ._scales import BLOCKS, FP8_BLOCKS, MXFP4, Block, Grid, grid_of
from ._shards import is_sharded, whole

_SHARED_EXPERT = re.compile(r"\.shared_experts?\.")


@dataclass
class Origin:
    """What a model remembers of the checkpoint that it came from."""

    conversions: list[Any]
    settings: dict[str, Any] = field(default_factory=dict)
    carried: dict[str, Tensor] = field(default_factory=dict)  # tensors that only engines load

    def file_name(self, key: str) -> str:
        renamings = [each.reverse_transform() for each in self.conversions if isinstance(each, loading.WeightRenaming)]
        return loading.rename_source_key(key, renamings[::-1], [], reverse=True)[0]

    def carried_weights(self) -> dict[str, dict[bool, str]]:
        """The keys of each quantized one, by whether they hold its scales."""
        weights: dict[str, dict[bool, str]] = {}
        for key in self.carried:
            name, is_scale = list(_formats.readings(key))[-1]
            weights.setdefault(name, {})[is_scale] = key
        return {name: keys for name, keys in weights.items() if len(keys) == 2}


class Plan(NamedTuple):
    format: Format
    settings: dict[str, Any]
    notes: dict[str, Any]
    warnings: list[str]


def frozen_modules(model: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in model.named_modules() if isinstance(each, Frozen) and each.fp8_storage.is_ours}


def _converter_of(key: str, origin: Origin) -> Any:
    """The family's own, from the weight to its checkpoint's tensors."""
    converters = (each for each in origin.conversions if isinstance(each, loading.WeightConverter))
    reverses = (each.reverse_transform() for each in converters if not only_transposes(each))
    return next((each for each in reverses if each.rename_source_key(key)[1] is not None), None)


def _stays_stacked(path: str, experts: Any, origin: Origin) -> str | None:
    """Why these experts are saved as the module holds them, which no engine reads."""
    name = projections(experts)[0]
    grid, converter = experts.fp8_storage.grid(name), _converter_of(f"{path}.{name}", origin)
    if converter is not None and len(converter.source_patterns) > 1:
        return "the family's files mix two modules' experts"
    if converter is None and (getattr(experts, "has_bias", False) or not getattr(experts, "is_concatenated", True)):
        return "engines read gpt-oss's experts only if all of them are mxfp4"
    interleaves = any(isinstance(each, loading.Interleave) for each in getattr(converter, "operations", ()))
    is_cut = interleaves or grid != grid.split_at(getattr(experts, name).shape[1] // 2)
    return "gate and up share a block; use rowwise" if name == "gate_up_proj" and grid.block[0] > 1 and is_cut else None


def _is_misread_by_transformers(path: str, experts: Any, origin: Origin) -> bool:
    """By itself it would leave these experts random, or drop their scales."""
    if type(experts).__name__ == "Llama4TextExperts":  # which it replaces with a module for each expert
        return False
    operations = getattr(_converter_of(f"{path}.{projections(experts)[0]}", origin), "operations", ())
    has_matrices = any(isinstance(each, loading.SplitModulelist) for each in operations)
    return not has_matrices or bool(_stays_stacked(path, experts, origin))


def _contents(model: Any, origin: Origin) -> Contents:
    contents = Contents({}, {}, any(map(_formats.CACHE_SCALE.search, origin.carried)))
    for path, module in model.named_modules():
        block = module.fp8_storage.block if isinstance(module, Frozen) else None
        if is_experts(module):
            contents.experts[origin.file_name(path + ".0").removesuffix(".0")] = block
        elif getattr(module._parameters.get("weight"), "ndim", 0) > 1 and not isinstance(module, nn.Embedding):
            for name in revert(model, origin.conversions, {path + ".weight": module.weight.to("meta")}):
                contents.dense[name.removesuffix(".weight")] = block
    blocks: dict[str, Block | None] = {key: None for key, each in origin.carried.items() if each.ndim > 1}
    declared = _formats.declared_blocks(origin.settings) + FP8_BLOCKS
    for name, keys in origin.carried_weights().items():
        data, scale = origin.carried[keys[False]], origin.carried[keys[True]]
        blocks = {key: block for key, block in blocks.items() if key not in keys.values()}
        blocks[name] = grid_of(name, scale, data.shape, declared).block if data.dtype == FP8 else MXFP4
    for name, block in blocks.items():
        path, experts, _ = name.partition(".experts.")
        (contents.experts if experts else contents.dense)[
            path + ".experts" if experts else name.removesuffix(".weight")
        ] = block
    return contents


def _warnings(model_type: str, contents: Contents, format: Format, unloadable: str | None) -> Iterator[str]:
    if unloadable:
        yield f"neither vLLM nor SGLang can load this checkpoint: {unloadable}"
        return
    if format is not GPT_OSS and {BLOCKS["mxfp8"], MXFP4} & set(contents.experts.values()):
        engine, other = ("SGLang", FINE_GRAINED) if format is COMPRESSED else ("vLLM", COMPRESSED)
        yield f"the engines share no format for MX experts; for {engine}, pass checkpoint_format={other.method!r}"
    # SGLang reads compressed-tensors' list of unquantized layers before it fuses, except for GLM-4.
    is_fused_blindly = format is FINE_GRAINED or model_type.startswith(("glm4_moe", "glm4v_moe"))
    is_shared_plain = any(block is None and _SHARED_EXPERT.search(name) for name, block in contents.dense.items())
    if is_fused_blindly and is_shared_plain and any(contents.experts.values()):
        yield (
            "SGLang may fuse the unquantized shared experts into the routed ones, and lose their values; "
            "start it with --moe-runner-backend grouped_fp8 or --disable-shared-experts-fusion"
        )


def plan(model: Any, origin: Origin, asked: str | None = None) -> Plan:
    """`asked` names a format. A quantized checkpoint otherwise keeps its own, if we write that."""
    frozen, contents = frozen_modules(model), _contents(model, origin)
    blocks, block = set(contents.experts.values()) - {None}, contents.fine_grained_block()
    reasons = [_stays_stacked(path, each, origin) for path, each in frozen.items() if is_experts(each)]
    reason = next(filter(None, reasons), None)
    if asked not in (None, COMPRESSED.method, FINE_GRAINED.method) or (asked == FINE_GRAINED.method and not block):
        raise ValueError(
            "save_pretrained: checkpoint_format must be 'compressed-tensors', or 'fp8' for a model that is all "
            f"blockwise, mxfp8 or mxfp4; got {asked!r}"
        )
    # vLLM pads blocks that tensor parallelism would cut, but only in the fine-grained format.
    was_fine_grained = _formats.method_of(origin.settings) in ("fp8", "mxfp8")
    suits = blocks == {BLOCKS["blockwise"]} and model.config.model_type in _formats.FINE_GRAINED_FAMILIES
    is_misread = any(
        _is_misread_by_transformers(path, each, origin) for path, each in frozen.items() if is_experts(each)
    )
    prefers = was_fine_grained if origin.settings else suits and not is_misread
    format = FINE_GRAINED if block and (asked == FINE_GRAINED.method if asked else prefers) else COMPRESSED
    is_all_mxfp4 = set(contents.experts.values()) == {MXFP4} and not any(contents.dense.values())
    if model.config.model_type == "gpt_oss" and is_all_mxfp4 and not asked:
        format, reason = GPT_OSS, None

    settings = _formats.settings_for(format, contents)
    if is_misread and format is not GPT_OSS:
        settings |= _formats.refusal(format)
    if format.method == _formats.method_of(origin.settings):
        settings |= {key: origin.settings[key] for key in ("kv_cache_scheme", "scale_fmt") if origin.settings.get(key)}
    notes: dict[str, Any] = {}
    for module in frozen.values():
        if module.fp8_recipe != Recipe(module.fp8_recipe.name):
            notes["recipe"] = asdict(module.fp8_recipe)
        if module.fp8_storage.block[0] > 1 and is_experts(module) and (module.fp8_storage.apart or reason):
            notes["apart"] = module.fp8_storage.apart
    return Plan(format, settings, notes, list(_warnings(model.config.model_type, contents, format, reason)))


def _files_of(model: Any, origin: Origin, key: str, tensor: Tensor) -> dict[str, Tensor]:
    """The checkpoint's tensors for one weight, or for its scales by row. All are `[..., N, K]`."""
    (module, name), path = holder(model, key), key.rpartition(".")[0]
    if is_experts(module) and _stays_stacked(path, module, origin):
        return {origin.file_name(key): tensor}
    if not is_experts(module) or _converter_of(f"{path}.{projections(module)[0]}", origin):
        return revert(model, origin.conversions, {key: tensor})
    # Engines find scales beside one expert's matrix, but seldom beside a stack of them.
    roles, path = HALVES if name == "gate_up_proj" else (name,), origin.file_name(path + ".0").removesuffix(".0")
    return {
        f"{path}.{index}.{role}.weight": matrix
        for index, expert in enumerate(tensor)
        for role, matrix in zip(roles, expert.chunk(len(roles)), strict=True)
    }


def _scales_of(model: Any, origin: Origin, key: str, scale: Tensor) -> dict[str, Tensor]:
    module, name = holder(model, key)
    grid, rows = module.fp8_storage.grid(name), getattr(module, name).shape[-2]
    result = {}
    for file_name, piece in _files_of(model, origin, key, grid.by_row(scale, rows)).items():
        if scale.shape[-1] == 1 and piece.shape[-1] != 1:  # transformers 5.17 squeezes what it splits
            piece = piece[..., None]
        piece = Grid(grid.block, grid.parts if piece.shape[-2] == rows else 1).by_block(piece)
        result[file_name] = piece.reshape(1) if grid.block == (0, 0) and piece.ndim == 2 else piece
    return result


def as_checkpoint(model: Any, origin: Origin, format: Format, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """`state` may be any part of the model's, as it is when an offloaded model is saved."""
    files, scales = {}, {}
    has_first_key = next(model.named_parameters())[0] in state
    for path, module in frozen_modules(model).items():
        grid = module.fp8_storage.grid("")
        is_signed = grid.is_packed and format is FINE_GRAINED  # the types of DeepSeek-V4's files
        for key in (f"{path}.{name}" for name in projections(module)):
            if (data := state.pop(key, None)) is not None:
                if data.dtype != grid.data_dtype or is_sharded(data):
                    raise ValueError(
                        f"grouped_fp8.hf: to be saved, {key} must be a whole {'MXFP4' if grid.is_packed else 'FP8'} "
                        f"tensor, got a {data.dtype} {type(data).__name__}; pass the model's own state, gathered"
                    )
                # On the CPU, because splitting copies it.
                for name, part in _files_of(model, origin, key, data.cpu().view(torch.uint8)).items():
                    part = part.unflatten(-1, (-1, MXFP4[1])) if format is GPT_OSS else part
                    files[format.key(name, False, grid.is_packed)] = part.view(torch.int8 if is_signed else data.dtype)
            if (scale := state.pop(key + module.fp8_storage.suffix, None)) is not None:
                for name, part in _scales_of(model, origin, key, scale.cpu()).items():
                    scales[format.key(name, True, False)] = part.view(torch.float8_e8m0fnu) if is_signed else part
    carried = dict(origin.carried) if has_first_key else {}
    for name, keys in origin.carried_weights().items() if carried else ():
        is_packed = carried[keys[False]].dtype != FP8
        if format.method != _formats.method_of(origin.settings):
            carried |= {format.key(name, is_scale, is_packed): carried.pop(key) for is_scale, key in keys.items()}
    # Ernie-VL's converters mix two modules' experts, of which one may be frozen.
    conversions = [each for each in origin.conversions if sum(".experts." in key for key in each.target_patterns) < 2]
    # The scales lie together, so that no shard parts a gate's from its up's.
    return scales | files | revert(model, conversions, state) | carried


@torch.no_grad()
def as_plain(model: Any, origin: Origin, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """For a trainer that sends its weights to an engine, as TRL does. It cannot merge or dequantize ours itself."""
    if any(isinstance(module, Frozen) and module.fp8_storage.from_checkpoint for module in model.modules()):
        raise ValueError(
            "grouped_fp8.hf: cannot send an engine the weights of a quantized checkpoint, since it would copy them "
            "without their scales or adapters; send the adapter alone, or train on the unquantized checkpoint"
        )
    plain = {}
    for key, tensor in state.items():
        layer, name = holder(model, key)
        if not isinstance(base := base_layer(layer), Frozen) or name not in base.fp8_names():
            plain[key] = tensor
        elif name in projections(base):
            plain[key] = plain_weight(base, name, present_dtype(model))
            while layer is not base:
                if layer.parameter_name == name and not layer.merged and not layer.disable_adapters:
                    for adapter in set(layer.active_adapters).intersection(layer.lora_A):
                        plain[key] += whole(layer.get_delta_weight(adapter))
                layer = layer.base_layer
    return revert(model, [each for each in origin.conversions if not only_transposes(each)], plain)
