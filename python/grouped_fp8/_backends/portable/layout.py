"""Group padding and the blocked scale layout."""

import torch
from torch import Tensor

from ... import _core
from ..._formats.scales import E8M0_NAN
from ..._formats.storage import ceil_div
from .common import describe
from .groups import Groups, even_groups, read_groups, starts_of, take

BLOCKED_ROWS = 128
BLOCKED_COLUMNS = 4
_TILE_BYTES = BLOCKED_ROWS * BLOCKED_COLUMNS


def repad(source: Tensor, offs: Tensor, alignment: int, rows: int, pad: bool) -> tuple[Tensor, Tensor]:
    _core.check_repad(describe(source), describe(offs), alignment, rows, pad)
    function = "pad_groups" if pad else "unpad_groups"
    plain_rows, padded_rows = (len(source), rows) if pad else (rows, len(source))
    plain = read_groups(function, "offs", offs, plain_rows)
    sizes = (plain.counts + alignment - 1) // alignment * alignment
    valid = plain.valid & (sizes.sum() <= padded_rows)
    if source.is_cpu and not valid:
        raise ValueError(f"{function}: these offs and alignment need {sizes.sum()} padded rows, got {padded_rows}")

    padded = Groups(starts_of(sizes), plain.counts, valid)
    group, offset, inside = (padded if pad else plain).locate(rows)
    result = take(source, (plain if pad else padded).starts[group] + offset, inside & valid).contiguous()
    result.view(-1).view(torch.uint8).masked_fill_(~valid, 0xFF)
    return result, sizes.cumsum(0).where(valid, -1).to(offs.dtype)


def _blocked_positions(groups: Groups, shape: torch.Size, along_rows: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Each scale's byte, whether it is in a group, and the bytes that all the groups take."""
    group, offset, inside = groups.locate(shape[0 if along_rows else 1])
    other = torch.arange(shape[1 if along_rows else 0], device=offset.device)
    tile, other_tile = (BLOCKED_ROWS, BLOCKED_COLUMNS) if along_rows else (BLOCKED_COLUMNS, BLOCKED_ROWS)
    along, across = (groups.counts + tile - 1) // tile, ceil_div(len(other), other_tile)
    first = starts_of(along)[group] * across
    if along_rows:
        row, column, inside = offset[:, None], other, inside[:, None]
        tiles = first[:, None] + row // BLOCKED_ROWS * across
    else:
        row, column = other[:, None], offset
        tiles = first + row // BLOCKED_ROWS * along[group]
    in_tile = row % 32 * 16 + row % BLOCKED_ROWS // 32 * 4 + column % BLOCKED_COLUMNS
    return (tiles + column // BLOCKED_COLUMNS) * _TILE_BYTES + in_tile, inside, along.sum() * across * _TILE_BYTES


def reblock(
    source: Tensor, offs: Tensor | None, slabs: int, along_rows: bool, to_blocked: bool, rows: int, columns: int
) -> Tensor:
    _core.check_reblock(describe(source), describe(offs), slabs, rows, columns)
    function = "to_blocked" if to_blocked else "from_blocked"
    shape, size = (source.shape, rows * columns) if to_blocked else (torch.Size((rows, columns)), source.numel())
    extent = shape[0 if along_rows else 1]
    groups = even_groups(slabs, extent, source.device) if offs is None else read_groups(function, "offs", offs, extent)
    positions, inside, needed = _blocked_positions(groups, shape, along_rows)
    valid = groups.valid & (needed <= size)
    if source.is_cpu and not valid:
        raise ValueError(f"{function}: blocked is too small for these offs, got {size} bytes")

    positions, inside = positions.flatten(), (inside & valid).expand(shape).flatten()
    if to_blocked:
        result = source.new_zeros(size + 1).scatter_(0, positions.where(inside, size), source.flatten())[:size]
    else:
        result = take(source.flatten(), positions, inside)
    return result.view(rows, columns).masked_fill(~valid, E8M0_NAN)
