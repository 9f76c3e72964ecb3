"""Turns whatever `load_state_dict` is given for an FP8 weight into that module's own data and scale."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from .. import QuantizedTensor
from ._layers import Storage, as_stored, plain_shape, recipe_of
from ._scales import Grid, in_dtype, quantize, recipe_for
from ._shards import is_sharded, shard_like, whole

# One expert's matrix, as most checkpoints name it.
_PIECE = re.compile(r"(\d+)\.(gate_proj|w1|up_proj|w3|down_proj|w2)\.weight(?:_packed|(_scale|_scale_inv))?")
_ROLES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def _quantized(module: Any, weight: Tensor, grid: Grid, device: torch.device) -> tuple[Tensor, Tensor]:
    return quantize(weight, recipe_for(grid.block, recipe_of(module)), grid, None if device.type == "meta" else device)


def _own_scale(scale: Tensor, shape: torch.Size, grid: Grid) -> Tensor:
    """Takes a scale for gate and up together, too, where that says the same."""
    for source in (grid, Grid(grid.block)):
        if (fitted := source.fit(scale, shape)) is not None:
            return fitted if source == grid else grid.by_block(source.by_row(fitted, shape[-2]))
    raise ValueError(f"a {grid.name} scale must have shape {list(grid.shape(shape))}, got {list(scale.shape)}")


def _convert_whole(module: Any, name: str, storage: Storage, state: dict[str, Any], key: str) -> None:
    """Rewrites `state`, for torch to copy in place or assign."""
    scale_key, grid = key + storage.suffix, storage.grid(name)
    own_data, own_scale = getattr(module, name), getattr(module, name + storage.suffix)
    for old, new in ((key + ".weight", key), (key + ".weight_scale", scale_key)):  # the keys of 0.1.0
        if old in state:
            value = state.pop(old)
            is_plain = new == key and value.element_size() > 1
            state[new] = value.mT if is_plain and storage.transposed else value
    data, scale = state.get(key), state.get(scale_key)
    shape = own_data.mT.shape if storage.holds_transposed else own_data.shape

    if data is not None and data.dtype != grid.data_dtype:
        if not data.is_floating_point() or data.element_size() == 1 or scale is not None:
            raise ValueError(f"it must be {grid.data_dtype}, or plain and with no scale; got {data.dtype}")
        if data.shape != (expected := plain_shape(module, name, storage)):
            raise ValueError(f"a plain weight must have shape {list(expected)}, got {list(data.shape)}")
        data, scale = _quantized(module, whole(data).mT if storage.transposed else whole(data), grid, own_data.device)
        if storage.holds_transposed:
            data, scale = data.mT, scale.mT
        scale = scale.reshape(own_scale.shape)
    elif scale is not None and storage.is_ours and not is_sharded(scale):
        if data is not None and recipe_of(module).fold and scale.element_size() == 1:
            folded = QuantizedTensor(data, scale, "mxfp8").fold()
            data, scale = folded.data, folded.scale
        scale = _own_scale(scale, shape, grid)

    if scale is not None and not is_sharded(scale):
        state[scale_key] = shard_like(in_dtype(scale, own_scale.dtype).contiguous(), own_scale)
    if data is not None and not is_sharded(data):
        state[key] = shard_like(data if storage.holds_transposed else data.contiguous(), own_data)


def _write_pieces(module: Any, name: str, storage: Storage, expert: int, pieces: dict[str, Tensor]) -> None:
    """Writes one expert's matrices, or their scales, straight into the module."""
    data, scale = as_stored(getattr(module, name), getattr(module, name + storage.suffix), name, storage)
    if is_sharded(data) or data.is_meta:
        raise ValueError("a sharded, offloaded or unloaded weight takes only whole tensors, not single experts")
    if expert >= len(data):
        raise ValueError(f"it has {len(data)} experts, got number {expert}")
    data, scale, grid = data[expert], scale[expert], storage.grid(name)
    roles = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
    if len(roles) == 2 and Grid(grid.block).split_at(len(data) // 2) != grid:
        if sorted(pieces) != list(roles) or pieces["gate_proj"].dtype == grid.data_dtype:
            raise ValueError("gate and up share scales here, so send both unquantized in one call")
        roles, pieces = (name,), {name: torch.cat([pieces[role] for role in roles])}
    for role, data_part, scale_part in zip(roles, data.chunk(len(roles)), scale.chunk(len(roles)), strict=True):
        weight, given = pieces.get(role), pieces.get(role + "_scale")
        is_plain = weight is not None and weight.dtype != grid.data_dtype
        shape = grid.value_shape(data_part.shape) if is_plain else data_part.shape
        if weight is not None and weight.shape != shape:
            raise ValueError(f"{role} must have shape {list(shape)}, got {list(weight.shape)}")
        if weight is not None and is_plain:
            weight, given = _quantized(module, weight, Grid(grid.block), data.device)
        if given is not None:
            scale_part.copy_(in_dtype(_own_scale(given, data_part.shape, Grid(grid.block)), scale.dtype))
        if weight is not None:
            data_part.copy_(weight)


@torch.no_grad()
def convert_state(module: Any, name: str, storage: Storage, state: dict[str, Any], prefix: str) -> None:
    experts: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key in [key for key in state if key.startswith(prefix)]:
        if match := _PIECE.fullmatch(key[len(prefix) :]):
            role = _ROLES.get(match[2], match[2])
            if role == name or (name == "gate_up_proj" and role != "down_proj"):
                experts[int(match[1])][role + ("_scale" if match[3] else "")] = state.pop(key)
    _convert_whole(module, name, storage, state, prefix + name)
    for expert, pieces in experts.items():
        _write_pieces(module, name, storage, expert, pieces)
    roles = 2 if name == "gate_up_proj" else 1
    sent = sum(not role.endswith("_scale") for pieces in experts.values() for role in pieces)
    if sent == roles * len(getattr(module, name)):  # all of them came, so a strict load misses nothing
        for own in (name, name + storage.suffix):
            state.setdefault(prefix + own, getattr(module, own))
