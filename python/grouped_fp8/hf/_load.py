"""One `from_pretrained`: gives the model its FP8 parameters, and fills them as transformers asks for each."""

import os
import re
import warnings
from dataclasses import replace
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from .. import Recipe
from .._formats.recipe import FP8
from . import _formats, _layers
from ._checkpoint import Names, Piece
from ._convert import find_activation, switch_on, switch_on_llama4
from ._frozen import Frozen, adopt, set_frozen, tie
from ._internals import Reader
from ._layers import Storage, holder, is_transposed, projections
from ._scales import BLOCKS, FP8_BLOCKS, MXFP4, RECIPE_NAMES, Grid, grid_of, recipe_for, stored_block
from ._shards import local, shard_like, shard_scale
from ._state import frozen_writes, is_flipped, plain_writes, write

_NAME = "hf.from_pretrained"
# transformers' styles for a weight [G, K, N], and the ones that split our [G, N, K] alike.
_TRANSPOSED_STYLES = {"packed_rowwise": "packed_colwise", "colwise": "rowwise"}


class Files:
    """Tensors by name, mapped from their files. Clearing `mapped` lets the pages that were read leave the process."""

    def __init__(self, paths: list[Any]) -> None:
        self.mapped: dict[str, Any] = {}
        self.paths = {key: path for path in map(os.fspath, paths) for key in self._file(path).keys()}  # noqa: SIM118
        self.outlines = {key: self.read(key).to("meta") for key in self.paths}
        self.mapped.clear()

    def _file(self, path: str) -> Any:
        if path not in self.mapped:
            is_safetensors = path.endswith(".safetensors")
            self.mapped[path] = safe_open(path, "pt") if is_safetensors else torch.load(path, "cpu", mmap=True)
        return self.mapped[path]

    def read(self, key: str) -> Tensor:
        file = self._file(self.paths[key])
        return file[key] if isinstance(file, dict) else file.get_tensor(key)


def _is_for_engines(key: str, config: Any) -> bool:
    """Whether it is of a draft layer or a key-value cache, which transformers does not load."""
    counts = [count for name, count in vars(config).items() if re.search("nextn|mtp", name) and type(count) is int]
    layer = re.search(r"layers\.(\d+)\.", key)
    is_draft = layer is not None and 0 <= int(layer[1]) - config.num_hidden_layers < max(counts, default=0)
    return is_draft or bool(re.search("nextn|mtp", key) or _formats.CACHE_SCALE.search(key))


class Loader:
    """transformers reads every other tensor, and leaves the experts and all that is quantized to us."""

    def __init__(self, model: Any, options: Any, paths: list[Any] | None, device_map: Any) -> None:
        if not paths:
            raise ValueError(f"{_NAME}: needs a checkpoint's files; for a state, use hf.enable and load_state_dict")
        self.model, self.options = model, options
        declared = _formats.declared_blocks(options.settings)
        self.has_mxfp4, self.blocks = MXFP4 in declared, [each for each in declared if each != MXFP4] or FP8_BLOCKS
        with torch.device("cpu"):
            self.files = Files(paths)
        self.flipped: dict[nn.Module, bool | None] = {}
        places = device_map.values() if isinstance(device_map, dict) else ["cuda"] * bool(device_map)
        gpus = [place for place in places if place != "disk" and torch.device(place).type == "cuda"]
        self.device = torch.device(gpus[0] if gpus and torch.cuda.is_available() else "cpu")

    def plan(self, conversions: list[Any]) -> Reader:
        """The parameters are still on the meta device, so that device maps and sharding see them."""
        model, names = self.model, Names(self.model, conversions)
        layers, skipped = _layers.find_experts(_NAME, model), _layers.skipped_names(_NAME, model, self.options.skip)
        sources, others = names.sort(self.files.paths)
        for key in self.files.paths:
            is_packed = key.endswith(("weight_packed", "proj_blocks")) and not self.has_mxfp4
            if is_packed or _formats.FOREIGN.search(key) or re.search(r"\.experts\.\d+\.\w+\.bias$", key):
                raise _formats.unreadable(f"the format of {key}")
        self.by_target = {target: source for source in sources.values() for target in source.targets}
        quantized = {
            target
            for target, source in self.by_target.items()
            if any(self._is_quantized(self.files.outlines[key]) for key in source.keys)
            and (names.weights[target].is_floating_point() and names.weights[target].ndim > 1)
        }
        has_quantized_experts = any(f"{name}.down_proj" in quantized for name in layers)
        mine = set(quantized)
        twins = {name: other for name in layers if (other := _layers.tied_to(model, name)) in layers}
        for name, experts in layers.items():
            if name in twins:
                continue
            targets = [f"{name}.{projection}" for projection in projections(experts)]
            if quantized.intersection(targets) or not (has_quantized_experts or name in skipped):
                self._plan_experts(name, experts, is_quantized=bool(quantized.intersection(targets)))
                mine.update(targets)
        for name, other in twins.items():
            if isinstance(layers[other], Frozen):
                activation = find_activation(_NAME, layers[name])
                tie(model, name, other)
                switch_on(layers[name], layers[name].fp8_recipe, activation, share_config=False)
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        for name, module in model.named_modules():
            is_linear = type(module) is nn.Linear or (isinstance(module, nn.Linear) and hasattr(module, "n_groups"))
            if is_linear and (target := f"{name}.weight") in quantized - tied:
                block = BLOCKS[self._grid(self._outline(target)[0]).name]
                self._make_frozen(module, Storage(block, module.weight.dtype, from_checkpoint=True))
        switch_on_llama4(model)
        if any(isinstance(experts, Frozen) and is_transposed(experts) for experts in layers.values()):
            for pattern, style in model._tp_plan.items():
                if pattern.rpartition(".")[0].endswith(".experts"):
                    model._tp_plan[pattern] = _TRANSPOSED_STYLES.get(style, style)

        return self._claim(names, others, {self.by_target[target].targets[0] for target in mine})

    def _claim(self, names: Names, others: list[str], first_targets: set[str]) -> Reader:
        """Takes those sources' keys, and any of the others that transformers would call unexpected without cause."""
        unused = [key for key in others if _formats.ACTIVATION_SCALE.search(key)]
        config = self.model.config.get_text_config(decoder=True)
        kept = [key for key in others if _is_for_engines(key, config) and not _formats.ACTIVATION_SCALE.search(key)]
        self.carried = {key: self.files.read(key).clone() for key in kept}
        self.unread = first_targets
        owners = {key: target for target in self.unread for key in self.by_target[target].keys}
        owners |= dict.fromkeys(unused + kept if owners else (), min(self.unread, default=""))
        return Reader({names.renamed(key): owners[key] for key in self.files.paths if key in owners}, self.read)

    def _is_quantized(self, tensor: Tensor) -> bool:
        return tensor.dtype == FP8 or (self.has_mxfp4 and tensor.dtype in (torch.uint8, torch.int8))

    def _pieces(self, target: str, read: Any) -> dict[str, list[Piece]]:
        if target not in self.by_target:
            raise ValueError(f"{_NAME}: the checkpoint has no tensor for {target}")
        return self.by_target[target].pieces(read, self.model, self.blocks + [MXFP4] * self.has_mxfp4)

    def _outline(self, target: str) -> list[Piece]:
        return self._pieces(target, self.files.outlines.__getitem__)[target]

    def _grid(self, piece: Piece, is_joined: bool = False, flipped: bool = False) -> Grid:
        """The blocks of a quantized piece, from the shape of its scale."""
        name, _, data, scale = piece
        if data is None or scale is None:
            raise ValueError(f"{_NAME}: {name} is quantized, but the checkpoint has no scale for it, or only that")
        if not self._is_quantized(data):
            raise _formats.unreadable(f"{data.dtype} among quantized weights ({name})")
        flipped = flipped and data.ndim == 3
        # Where both fit, transformers' own files have gate and up apart, and ours say.
        is_apart = self.options.notes.get("apart", _formats.method_of(self.options.settings) == "fp8" and not flipped)
        blocks = self.blocks if data.dtype == FP8 else [MXFP4]
        return grid_of(name, scale, (data.mT if flipped else data).shape, blocks, is_joined, flipped, is_apart)

    def _plan_experts(self, name: str, experts: Any, is_quantized: bool) -> None:
        pieces = {projection: self._outline(f"{name}.{projection}") for projection in projections(experts)}
        self.flipped[experts] = flipped = is_flipped(experts, pieces)
        activation, block = find_activation(_NAME, experts), stored_block(self.options.recipe or _layers.DEFAULT_RECIPE)
        storage = Storage(block, experts.down_proj.dtype, transposed=is_transposed(experts))
        if is_quantized:
            up, down = (given[0] for given in pieces.values())
            has_halves = "gate_up_proj" in pieces and getattr(experts, "is_concatenated", True)
            grids = (
                self._grid(up, has_halves and up.place.half is None, bool(flipped)),
                self._grid(down, False, bool(flipped)),
            )
            if grids[0].name != grids[1].name:
                raise _formats.unreadable(f"a layer with both {grids[0].name} and {grids[1].name} scales ({name})")
            block, inner = BLOCKS[grids[0].name], experts.down_proj.shape[1 if storage.transposed else 2]
            is_split = has_halves and Grid(block).split_at(inner).parts == 2
            apart = is_split and (up.place.half is not None or grids[0].parts == 2)
            apart = apart and (block != BLOCKS["tensorwise"] or self._scales_differ(f"{name}.gate_up_proj"))
            storage = replace(storage, block=block, apart=apart, from_checkpoint=True)
        self._make_frozen(experts, storage)
        switch_on(experts, experts.fp8_recipe, activation, share_config=False)

    def _scales_differ(self, target: str) -> bool:
        """Where gate and up have the same tensorwise scale, one GEMM serves both."""
        pairs: dict[int | None, list[Tensor]] = {}
        for _, place, _, scale in self._pieces(target, self.files.read)[target]:
            if scale is not None:
                halves = scale.float().reshape(-1, 2 if place.half is None else 1).unbind(1)
                pairs.setdefault(place.expert, []).extend(halves)
        return not all(pair[0].equal(pair[-1]) for pair in pairs.values())

    def _make_frozen(self, module: Any, storage: Storage) -> None:
        recipe = self.options.recipe
        wanted = recipe or Recipe(**self.options.notes.get("recipe", {"name": RECIPE_NAMES[storage.block]}))
        module.fp8_recipe = recipe_for(storage.block, wanted)
        if module.fp8_recipe != wanted and recipe is not None:
            message = f"{_NAME}: the checkpoint is {module.fp8_recipe.name} and stays so, although recipe is {wanted}"
            warnings.warn(message, stacklevel=1)
        for name in projections(module):
            grid, weight = storage.grid(name), getattr(module, name)
            shape = grid.data_shape((weight.mT if storage.transposed else weight).shape)
            set_frozen(module, name, torch.empty(shape, dtype=grid.data_dtype, device="meta"))
            # transformers would shard a scale as if it had its weight's shape, so then it comes later.
            if getattr(self.model.config, "distributed_config", None) is None:
                set_frozen(
                    module, name + storage.suffix, torch.empty(grid.shape(shape), dtype=grid.dtype, device="meta")
                )
        adopt(module, storage)

    def _read_weight(self, target: str, pieces: list[Piece]) -> dict[str, Tensor]:
        module, name = holder(self.model, target)
        own = getattr(module, name)
        if not isinstance(module, Frozen):
            tensors = {target: torch.empty(own.shape, dtype=own.dtype)}
            writes: Any = [plain_writes(own, pieces, self.blocks)]
        else:
            storage, grid = module.fp8_storage, module.fp8_storage.grid(name)
            for piece in pieces if storage.from_checkpoint else ():
                if piece.data is None or piece.scale is None or not self._is_quantized(piece.data):
                    self._grid(piece)  # which raises
            writes = frozen_writes(module, name, pieces, self.flipped.get(module), self.device, storage.dtype)
            device = "cpu" if storage.from_checkpoint else self.device
            scale = torch.empty(grid.shape(own.shape), dtype=grid.dtype, device=device)
            tensors = {target: torch.empty(own.shape, dtype=own.dtype, device=device), target + storage.suffix: scale}
        if not all(map(write, writes, tensors.values())):
            raise ValueError(f"it must have shape {list(own.shape)}, but the checkpoint lacks some of it")
        tensors[target] = local(shard_like(tensors[target], own))
        if isinstance(module, Frozen) and not hasattr(module, name + storage.suffix):
            scale = tensors.pop(target + storage.suffix).to(self.device)
            set_frozen(module, name + storage.suffix, shard_scale(scale, own, grid))
        return tensors

    @torch.no_grad()
    def read(self, first_target: str) -> dict[str, Tensor]:
        """This rank's part of each parameter that one source fills."""
        result: dict[str, Tensor] = {}
        try:
            for target, pieces in self._pieces(first_target, self.files.read).items():
                result |= self._read_weight(target, pieces)
        except ValueError as error:
            raise ValueError(f"{_NAME}: cannot load {first_target}: {str(error).removeprefix(_NAME + ': ')}") from error
        self.unread.discard(first_target)
        self.files.mapped.clear()
        return result
