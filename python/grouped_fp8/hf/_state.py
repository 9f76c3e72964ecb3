"""Writes a checkpoint's pieces into a weight: quantized or copied, and all checked before any is written."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import QuantizedTensor
from .._formats.recipe import FP8
from ._checkpoint import Names, Piece, Place, Source
from ._layers import Storage, as_stored, holder, is_transposed, plain_shape, recipe_of
from ._scales import BLOCKS, FP8_BLOCKS, Block, Grid, dequantize, grid_of, in_dtype, quantize, recipe_for
from ._shards import is_sharded, shard_like, whole

_FOUR_BITS = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)


class Writes(NamedTuple):
    data: dict[Place, Tensor]
    scale: dict[Place, Tensor]


def storage_for(module: Any, name: str) -> Storage | None:
    """None for a plain parameter, such as a frozen module's bias."""
    return module.fp8_storage if hasattr(module, "fp8_storage") and name in module.fp8_names() else None


def is_flipped(module: Any, pieces: dict[str, list[Piece]]) -> bool | None:
    """Whether stacked experts are given as `[G, K, N]`, from any tensor that is not square. None if all are."""
    by_scale = None
    for name, given in pieces.items():
        storage = storage_for(module, name)
        shape = getattr(module, name).shape if storage is None else plain_shape(module, name, storage)
        columns = shape[-2 if (is_transposed(module) if storage is None else storage.transposed) else -1]
        for _, _, data, scale in given:
            if data is not None and data.dtype in _FOUR_BITS:
                return False
            if data is not None and data.ndim == 3 and data.shape[1] != data.shape[2]:
                return data.shape[1] == columns
            if scale is not None and scale.ndim == 3 and storage is not None and storage.is_ours:
                own = storage.grid(name).shape(getattr(module, name).shape)[1:]
                by_scale = scale.shape[1:] == own[::-1] if own[0] != own[1] else by_scale
    return by_scale


def _blocks_for(block: Block) -> list[Block]:
    """Those whose scales a weight in `block` can hold."""
    return [block, (32, 32)] if block == BLOCKS["mxfp8"] else [block]


def _joined(parts: dict[Place, Tensor]) -> dict[Place, Tensor]:
    """Gate and up as one, wherever both are there."""
    for expert in {place.expert for place in parts}:
        if all(Place(expert, half) in parts for half in (0, 1)):
            parts[Place(expert)] = torch.cat([parts.pop(Place(expert, half)) for half in (0, 1)], -2)
    return parts


def _shape_at(place: Place, shape: Sequence[int]) -> torch.Size:
    if place.expert is not None and place.expert >= shape[0]:
        raise ValueError(f"it has {shape[0]} experts, got number {place.expert}")
    return torch.Size((*shape[place.expert is not None : -2], shape[-2] // (1 if place.half is None else 2), shape[-1]))


def frozen_writes(
    module: Any,
    name: str,
    pieces: list[Piece],
    flipped: bool | None,
    device: torch.device | None,
    dtype: torch.dtype | None = None,
) -> Writes:
    """Plain pieces are quantized on `device`, after a cast to `dtype`."""
    storage, own, recipe = module.fp8_storage, getattr(module, name), recipe_of(module)
    grid, shape = storage.grid(name), own.mT.shape if storage.holds_transposed else own.shape
    writes = Writes({}, {})
    plain: dict[Place, Tensor] = {}
    rows: dict[Place, Tensor] = {}  # a scale for each row, so that gate's and up's can be joined
    for key, place, data, scale in pieces:
        expected, is_plain = _shape_at(place, shape), data is not None and data.element_size() > 1
        by_default = storage.transposed if is_plain else storage.holds_transposed  # as a state has it
        is_turned = len(expected) == 3 and (by_default if flipped is None else flipped)
        if data is not None:
            data = whole(data).view(torch.uint8) if grid.is_packed and data.dtype in _FOUR_BITS else whole(data)
            if data.dtype != grid.data_dtype and not (is_plain and data.is_floating_point() and scale is None):
                raise ValueError(f"{key} must be {grid.data_dtype}, or plain and with no scale; got {data.dtype}")
            wanted = list(grid.value_shape(expected) if is_plain else expected)
            if list((data := data.mT if is_turned and data.ndim == 3 else data).shape) != wanted:
                raise ValueError(f"{key} must have shape {wanted}, got {list(data.shape)}")
            if recipe.fold and scale is not None and scale.element_size() == 1:  # as 0.1.0 kept a folding recipe's
                folded = QuantizedTensor(data, scale, "mxfp8").fold()
                data, scale = folded.data, folded.scale
            (plain if is_plain else writes.data)[place] = data
        if scale is not None:
            is_joined = name == "gate_up_proj" and place.half is None
            given = grid_of(key, scale, expected, _blocks_for(grid.block), is_joined, is_turned, storage.apart)
            rows[place] = given.by_row(
                in_dtype(given.fitted(whole(scale), expected, is_turned), grid.dtype), expected[-2]
            )

    def grid_at(place: Place) -> Grid:
        if place.half is not None and grid.split_at(shape[-2] // 2) != grid:
            raise ValueError("gate and up share scales here, so send both unquantized in one call, or both scales")
        return grid if place.half is None else Grid(grid.block)

    writes.scale.update({place: grid_at(place).by_block(scale) for place, scale in _joined(rows).items()})
    for expert in {place.expert for place in plain}:  # so that one joined copy exists at a time
        halves = {place: plain[place] for half in (None, 0, 1) if (place := Place(expert, half)) in plain}
        for place, values in _joined(halves).items():
            made = quantize(values, recipe_for(grid.block, recipe), grid_at(place), device, dtype)
            writes.data[place], writes.scale[place] = made
    own_scale = getattr(module, name + storage.suffix, None)
    kind = grid.dtype if own_scale is None else own_scale.dtype
    return Writes(writes.data, {place: in_dtype(scale, kind) for place, scale in writes.scale.items()})


def plain_writes(own: Tensor, pieces: list[Piece], blocks: Sequence[Block]) -> dict[Place, Tensor]:
    """For a weight that the model keeps unquantized, such as an embedding."""
    writes = {}
    for key, place, data, scale in pieces:
        if data is None or (scale is None and data.dtype == FP8 != own.dtype):
            raise ValueError(f"it is not quantized here, so {key} must come together with its scale")
        if scale is not None:
            is_packed = data.dtype in _FOUR_BITS
            grid = grid_of(key, scale, data.shape, [BLOCKS["mxfp4"]] if is_packed else blocks)
            data = dequantize(data.view(grid.data_dtype), grid.fitted(scale, data.shape), grid, own.dtype)
        if data.shape != (expected := own.shape if place == Place() else _shape_at(place, own.shape)):
            raise ValueError(f"{key} must have shape {list(expected)}, got {list(data.shape)}")
        writes[place] = whole(data)
    return writes


def write(parts: dict[Place, Tensor], target: Tensor) -> bool:
    """Returns whether they filled it."""
    for place, values in parts.items():
        place.of(target).copy_(values)
    return sum(values.numel() for values in parts.values()) == target.numel()


def _update_weight(module: Any, name: str, pieces: list[Piece], flipped: bool | None, assign: bool) -> dict[str, Any]:
    """Returns the parameters that the pieces filled, by what follows `name` in theirs, for torch to copy or assign."""
    storage, own = storage_for(module, name), getattr(module, name)
    owns, device = {"": own}, None if own.is_meta else own.device
    if storage is not None:
        writes = frozen_writes(module, name, pieces, flipped, device)
        owns[storage.suffix] = getattr(module, name + storage.suffix)
    else:
        if flipped is not None and flipped != is_transposed(module):
            pieces = [each._replace(data=each.data.mT) if each.data is not None else each for each in pieces]
        writes = Writes(plain_writes(own, pieces, FP8_BLOCKS), {})
    tensors, is_in_place = dict(owns), not assign and device is not None and not is_sharded(own)
    if not is_in_place:
        device = device or next(each for parts in writes for each in parts.values()).device
        tensors = {key: torch.empty(each.shape, dtype=each.dtype, device=device) for key, each in owns.items()}
    data, *scale = tensors.values()
    views = (data,) if storage is None else as_stored(data, scale[0], name, storage)
    filled = {}
    for key, parts, view in zip(tensors, writes, views, strict=False):
        if write(parts, view):
            filled[key] = tensors[key] if is_in_place else shard_like(tensors[key], owns[key])
        elif parts and not is_in_place:
            raise ValueError("a sharded, offloaded or assigned weight takes all of its experts in one call")
    return filled


def _is_own(source: Source, root: nn.Module, state: dict[str, Tensor]) -> bool:
    """Whether torch can take it as it stands."""
    target, keys = source.targets[0], source.keys
    module, name = holder(root, target)
    if (storage := storage_for(module, name)) is None:
        return keys == [target] and not source.may_flip and getattr(state[target], "dtype", None) != FP8
    owns = {target + end: getattr(module, name + end) for end in ("", storage.suffix)}
    return all(
        key in owns and (state[key].shape, state[key].dtype) == (owns[key].shape, owns[key].dtype) for key in keys
    )


@torch.no_grad()
def update(root: nn.Module, names: Names, state: dict[str, Any], prefix: str, assign: bool, errors: list[str]) -> None:
    """Runs before torch loads `state`, and leaves it the module's own keys."""
    given = {key.removeprefix(prefix): each for key, each in state.items() if key.startswith(prefix)}
    layers: dict[str, list[Source]] = defaultdict(list)
    for target, source in names.sort(given, is_state=True)[0].items():
        layers[target.rpartition(".")[0]].append(source)
    for path, sources in layers.items():
        module = root.get_submodule(path)
        flipped, storage = None, getattr(module, "fp8_storage", None)
        blocks = _blocks_for(storage.block) if storage else FP8_BLOCKS
        try:
            found = [source.pieces(given.__getitem__, root, blocks) for source in sources]
            if (storage and storage.transposed) or any(source.may_flip for source in sources):
                by_name = {key.rpartition(".")[2]: each for pieces in found for key, each in pieces.items()}
                flipped = is_flipped(module, {name: each for name, each in by_name.items() if name.endswith("_proj")})
            for source, pieces in zip(sources, found, strict=True):
                is_stacked = source.targets[0].endswith("_proj")
                if _is_own(source, root, given) and not (is_stacked and flipped and storage and storage.is_ours):
                    continue
                for key in source.keys:
                    del state[prefix + key]
                for target, each in pieces.items():
                    filled = _update_weight(*holder(root, target), each, flipped if is_stacked else None, assign)
                    state.update({prefix + target + ending: tensor for ending, tensor in filled.items()})
        except (TypeError, ValueError) as error:
            errors.append(f"the state does not fit the {type(module).__name__} {prefix}{path}: {error}")
            for key in (key for source in sources for key in source.keys):
                state.pop(prefix + key, None)
