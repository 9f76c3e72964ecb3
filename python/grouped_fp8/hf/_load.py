"""`from_pretrained`: builds the model with FP8 parameters, and fills them as transformers reads the checkpoint."""

import copy
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.core_model_loading import WeightRenaming, dot_natural_key, rename_source_key

from .. import Recipe, RecipeName
from . import _formats, _layers
from ._checkpoint import Files, Source, find_sources
from ._enable import find_activation, switch_on, switch_on_llama4
from ._frozen import Frozen, adopt, set_frozen
from ._layers import Storage, is_transposed, projections
from ._quantizer import Config, Reader
from ._scales import (
    BLOCKS,
    FP8_BLOCKS,
    MXFP4,
    RECIPE_NAMES,
    Block,
    Grid,
    dequantize,
    in_dtype,
    quantize,
    recipe_for,
    stored_block,
)
from ._shards import local, shard_like, shard_scale

_NAME = "hf.from_pretrained"
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# transformers' styles for a weight [G, K, N], and the ones that split our [G, N, K] alike.
_TRANSPOSED_STYLES = {"packed_rowwise": "packed_colwise", "colwise": "rowwise"}


class Loader:
    """One load. transformers reads every other tensor, and leaves the experts and all that is FP8 to us."""

    def __init__(self, recipe: Recipe | None, skip: Any, blocks: list[Block], notes: dict[str, Any]) -> None:
        self.recipe, self.skip, self.blocks, self.notes = recipe, skip, blocks, notes
        self.sources: dict[str, Source] = {}
        self.flipped: set[str] = set()  # keys whose last two dimensions are [K, N]
        self.joined: set[str] = set()  # keys that hold gate and then up

    def __deepcopy__(self, memo: dict[int, Any]) -> "Loader":
        return self  # transformers copies its configs and converters freely

    def start(self, model: Any, paths: list[str], device_map: Any) -> None:
        self.model, self.files = model, Files([os.fspath(path) for path in paths], MXFP4 in self.blocks)
        places = device_map.values() if isinstance(device_map, dict) else ["cuda"] * bool(device_map)
        devices = [torch.device(place) for place in places if place != "disk"]
        is_gpu = [device.type == "cuda" and torch.cuda.is_available() for device in devices]
        self.device = devices[is_gpu.index(True)] if any(is_gpu) else torch.device("cpu")

    def plan(self, conversions: list[Any]) -> Reader:
        """Gives the model its FP8 parameters, still on the meta device, so that device maps and sharding see them."""
        model, files = self.model, self.files
        layers, skipped = _layers.find_experts(_NAME, model), _layers.skipped_names(_NAME, model, self.skip)
        sources, unused = find_sources(files, model, conversions)
        by_target = {target: source for source in sources for target in source.targets}
        quantized = {target for target, source in by_target.items() if any(map(files.is_quantized, source.keys))}
        has_quantized_experts = any(f"{name}.down_proj" in quantized for name in layers)
        mine = set(quantized)
        for name, experts in layers.items():
            targets = [f"{name}.{projection}" for projection in projections(experts)]
            if quantized.intersection(targets) or not (has_quantized_experts or name in skipped):
                if missing := [target for target in targets if target not in by_target]:
                    raise ValueError(f"{_NAME}: the checkpoint has no tensor for {missing[0]}")
                self._plan_experts(name, experts, [by_target[target] for target in targets])
                mine.update(targets)
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        for name, module in model.named_modules():
            is_linear = type(module) is nn.Linear or (isinstance(module, nn.Linear) and hasattr(module, "n_groups"))
            if is_linear and (target := f"{name}.weight") in quantized - tied:
                block = BLOCKS[self._grid(by_target[target].keys[0]).name]
                self._make_frozen(module, Storage(block, module.weight.dtype, from_checkpoint=True))
        switch_on_llama4(model)
        if any(isinstance(experts, Frozen) and is_transposed(experts) for experts in layers.values()):
            for pattern, style in model._tp_plan.items():
                if pattern.rpartition(".")[0].endswith(".experts"):
                    model._tp_plan[pattern] = _TRANSPOSED_STYLES.get(style, style)

        self.sources = {by_target[target].targets[0]: by_target[target] for target in sorted(mine)}
        owners = {key: target for target, source in self.sources.items() for key in source.keys}
        owners |= {scale: owners[key] for key in owners if files.is_quantized(key) and (scale := files.scale_key(key))}
        owners |= dict.fromkeys(unused if owners else (), next(iter(self.sources), ""))
        renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        keys = sorted(owners, key=dot_natural_key)
        return Reader({rename_source_key(files.saved_names[key], renamings, [])[0]: owners[key] for key in keys}, self)

    def _plan_experts(self, name: str, experts: Any, sources: list[Source]) -> None:
        files, keys = self.files, [key for source in sources for key in source.keys]
        is_quantized = files.is_quantized(keys[0])
        for key in keys:
            if not (files.is_quantized(key) if is_quantized else files.is_plain(key) and not files.scale_key(key)):
                beside = (
                    "among quantized weights"
                    if is_quantized
                    else "with a scale"
                    if files.scale_key(key)
                    else "as a weight"
                )
                raise _formats.unreadable(f"{files.dtypes[key]} {beside} ({key})")

        # Checkpoints of one family differ in order. Any matrix that is not square shows which this one has.
        transposed = flipped = is_transposed(experts)
        widths = [getattr(experts, projection).shape[1 if transposed else 2] for projection in projections(experts)]
        stacked = [(key, k) for each, k in zip(sources, widths, strict=True) for key in each.keys if each.is_stacked]
        stacked = [
            (key, k) for key, k in stacked if not files.is_packed(key)
        ]  # those are packed along K, so [N, K / 2]
        for key, k in stacked:
            rows, columns = files.shapes[key][-2:]
            flipped = rows == k if rows != columns else flipped
        self.flipped.update(key for key, _ in stacked if flipped)
        is_gated = projections(experts)[0] == "gate_up_proj"
        if is_gated and len(sources[0].parts) == 1 and getattr(experts, "is_concatenated", True):
            self.joined.update(sources[0].keys)

        activation = find_activation(_NAME, experts)
        block = stored_block(self.recipe or _layers.DEFAULT_RECIPE)
        storage = Storage(block, experts.down_proj.dtype, transposed=transposed)
        if is_quantized:
            names = sorted({self._grid(source.keys[0]).name for source in sources})
            if len(names) > 1:
                raise _formats.unreadable(f"a layer with both {' and '.join(names)} scales ({name})")
            block = BLOCKS[names[0]]
            apart = is_gated and Grid(block).split_at(widths[1]).parts == 2 and self._is_apart(sources[0], block)
            storage = replace(storage, block=block, apart=apart, from_checkpoint=True)
        self._make_frozen(experts, storage)
        switch_on(experts, experts.fp8_recipe, activation, share_config=False)

    def _is_apart(self, source: Source, block: Block) -> bool:
        if len(source.parts) == 1 and self._grid(source.keys[0]).parts == 1:
            return False
        if block != BLOCKS["tensorwise"]:
            return True
        # Where gate and up have the same scale, one GEMM serves both.
        scales = (scale for _, scale in source.assemble(self._read_row_scales, self.model))
        return not all(scale.eq(scale[:, :1]).all() for scale in scales)

    def _make_frozen(self, module: Any, storage: Storage) -> None:
        wanted = self.recipe or Recipe(**self.notes.get("recipe", {"name": RECIPE_NAMES[storage.block]}))
        module.fp8_recipe = recipe_for(storage.block, wanted)
        if module.fp8_recipe != wanted and self.recipe is not None:
            message = f"{_NAME}: the checkpoint is {module.fp8_recipe.name} and stays so, although recipe is {wanted}"
            warnings.warn(message, stacklevel=1)
        for name in projections(module):
            shape = getattr(module, name).mT.shape if storage.transposed else getattr(module, name).shape
            grid = storage.grid(name)
            shape = grid.data_shape(shape)
            set_frozen(module, name, torch.empty(shape, dtype=grid.data_dtype, device="meta"))
            # transformers would shard a scale as if it had its weight's shape, so then it comes later.
            if getattr(self.model.config, "distributed_config", None) is None:
                scale = torch.empty(grid.shape(shape), dtype=grid.dtype, device="meta")
                set_frozen(module, name + storage.suffix, scale)
        adopt(module, storage)

    def _shape(self, key: str) -> tuple[int, ...]:
        *groups, rows, columns = shape = self.files.shapes[key]
        return (*groups, columns, rows) if key in self.flipped else shape

    def _grid(self, key: str) -> Grid:
        """The blocks of a quantized tensor, from the shape of its scale."""
        scale_key, shape, is_flipped = self.files.scale_key(key), self._shape(key), key in self.flipped
        if scale_key is None:
            kind = "MXFP4" if self.files.is_packed(key) else "FP8"
            raise ValueError(f"{_NAME}: {key} is {kind}, but the checkpoint has no scale for it")
        scale = torch.empty(self.files.shapes[scale_key], device="meta")
        # Where both fit, transformers' own files have gate and up apart, and ours say.
        is_apart = self.notes.get("apart", scale_key.endswith("_inv") and not is_flipped)
        declared = [block for block in self.blocks if block != MXFP4]
        for block in [MXFP4] if self.files.is_packed(key) else declared or FP8_BLOCKS:
            grids = [Grid(block), Grid(block).split_at(shape[-2] // 2)] if key in self.joined else [Grid(block)]
            for grid in grids[::-1] if is_apart else grids:
                if grid.fit(scale, shape, is_flipped) is not None:
                    return grid
        raise _formats.unreadable(f"a scale of shape {list(scale.shape)} for {key} {list(self.files.shapes[key])}")

    def _read(self, key: str) -> Tensor:
        tensor = self.files.read(key)
        tensor = tensor.view(torch.uint8) if self.files.is_quantized(key) else tensor
        return tensor.mT if key in self.flipped else tensor

    def _read_row_scales(self, key: str) -> Tensor:
        """One row for each of the weight's, so that converters treat both alike."""
        grid, shape = self._grid(key), self._shape(key)
        scale = grid.fit(self.files.read(str(self.files.scale_key(key))), shape, key in self.flipped)
        assert scale is not None
        try:
            return grid.by_row(in_dtype(scale, grid.dtype), shape[-2])
        except ValueError as error:
            raise _formats.unreadable(f"{key}, whose blocks of 32 have scales that are not powers of two,") from error

    def _parts(self, source: Source) -> Iterator[tuple[str, Tensor, Tensor | None]]:
        """FP8 bytes and the scales by row, or a plain tensor where the model keeps the weight plain."""
        tensors = source.assemble(self._read, self.model)
        if self.files.is_quantized(source.keys[0]):
            if len({self._grid(key).name for key in source.keys}) > 1:
                raise _formats.unreadable(f"a weight with several kinds of scale ({source.targets[0]})")
            scales = source.assemble(self._read_row_scales, self.model)
            yield from ((target, data, scale) for (target, data), (_, scale) in zip(tensors, scales, strict=True))
            return
        for target, tensor in tensors:
            module, name = self._owner(target)
            if not isinstance(module, Frozen):
                yield target, tensor, None
                continue
            grid = module.fp8_storage.grid(name)
            for experts in tensor.split(1):
                data, scale = quantize(experts.to(module.fp8_storage.dtype), module.fp8_recipe, grid, self.device)
                yield target, data.view(torch.uint8), grid.by_row(scale, data.shape[-2])

    def _owner(self, target: str) -> tuple[Any, str]:
        path, _, name = target.rpartition(".")
        return self.model.get_submodule(path), name

    @torch.no_grad()
    def read(self, first_target: str) -> dict[str, Tensor]:
        """This rank's part of each parameter that one source fills."""
        source, parts, result = self.sources[first_target], defaultdict(list), {}
        for target, *part in self._parts(source):
            parts[target].append(part)
        for target in list(parts):
            tensors, scales = zip(*parts.pop(target), strict=True)
            data, (module, name) = torch.cat(tensors), self._owner(target)
            own = getattr(module, name)
            if scales[0] is not None and not isinstance(module, Frozen):  # such as an embedding, which we do not run
                by_row = Grid((1, self._grid(source.keys[0]).block[1]))
                data = dequantize(data.view(by_row.data_dtype), torch.cat(scales), by_row, own.dtype)
            if data.shape != own.shape:
                raise ValueError(
                    f"{_NAME}: {target} must have shape {list(own.shape)}, but the checkpoint gives {list(data.shape)}"
                )
            if scales[0] is None or not isinstance(module, Frozen):
                result[target] = local(shard_like(data.to(own.dtype), own))
            else:
                grid, suffix = module.fp8_storage.grid(name), module.fp8_storage.suffix
                scale = grid.by_block(torch.cat(scales))
                result[target] = local(shard_like(data.view(grid.data_dtype), own))
                if hasattr(module, name + suffix):
                    result[target + suffix] = scale
                else:
                    set_frozen(module, name + suffix, shard_scale(scale.to(self.device), own, grid))
        self.files.close()
        return result


def _model_class(config: Any) -> Any:
    named = (getattr(transformers, name, None) for name in getattr(config, "architectures", None) or ())
    fitting = (each for each in named if each is not None and isinstance(config, each.config_class))
    return next(fitting, transformers.AutoModelForCausalLM)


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
    recipe = None if recipe is None else _layers.as_recipe(_NAME, recipe)
    if kwargs.pop("quantization_config", None) is not None:
        raise ValueError(f"{_NAME}: takes no quantization_config; pass recipe and skip")
    config = kwargs.pop("config", None)
    if not isinstance(config, transformers.PreTrainedConfig):
        options = {key: kwargs[key] for key in (*_HUB_OPTIONS, "trust_remote_code") if key in kwargs}
        config = transformers.AutoConfig.from_pretrained(config or name, **options)
    config = copy.deepcopy(config)
    for key in [key for key in kwargs if hasattr(config, key) and key not in ("dtype", "torch_dtype")]:
        if key != "distributed_config":
            setattr(config, key, kwargs.pop(key))

    # Without its quantization_config, transformers hands the checkpoint to our quantizer and not to its own.
    found = [vars(each).pop("quantization_config", None) for each in (config, config.get_text_config(decoder=True))]
    settings = next((each if isinstance(each, dict) else each.to_dict() for each in found if each), None)
    if settings and getattr(config, "expert_dtype", None) == "fp4":  # DeepSeek-V4 says so beside the settings
        settings = settings | {"expert_dtype": "fp4"}
    blocks = _formats.declared_blocks(settings)
    loader = Loader(recipe, skip, blocks, vars(config).pop(_formats.NOTES, {}))
    kwargs |= {"config": config, "quantization_config": Config(loader)}
    return (model_class or _model_class(config)).from_pretrained(name, **kwargs)
