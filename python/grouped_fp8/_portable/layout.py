"""Group padding and the blocked scale layout."""

import torch
from torch import Tensor

from .. import _core
from .._scales import E8M0_NAN
from .._storage import round_up
from .common import describe, read_spans

BLOCKED_ROWS = 128
BLOCKED_COLUMNS = 4


def repad(source: Tensor, offs: Tensor, alignment: int, rows: int, pad: bool) -> tuple[Tensor, Tensor]:
    _core.check_repad(describe(source), describe(offs), alignment, rows, pad)
    function = "pad_groups" if pad else "unpad_groups"
    plain_rows, padded_rows = (source.shape[0], rows) if pad else (rows, source.shape[0])
    spans = read_spans(function, "offs", offs, plain_rows)
    needed = sum(round_up(end - start, alignment) for start, end in spans or [])
    if needed > padded_rows and source.is_cpu:
        raise ValueError(f"{function}: these offs and alignment need {needed} padded rows, got {padded_rows}")

    result = source.new_zeros(rows, source.shape[1])
    if spans is None or needed > padded_rows:
        result.view(torch.uint8).fill_(0xFF)
        return result, offs.new_full(offs.shape, -1)
    ends = [0]
    for start, end in spans:
        plain, padded = slice(start, end), slice(ends[-1], ends[-1] + end - start)
        result[padded if pad else plain] = source[plain if pad else padded]
        ends.append(ends[-1] + round_up(end - start, alignment))
    return result, offs.new_tensor(ends[1:])


def _blocked_positions(rows: int, columns: int, device: torch.device) -> Tensor:
    row, column = torch.arange(rows, device=device)[:, None], torch.arange(columns, device=device)
    tile = row // BLOCKED_ROWS * (round_up(columns, BLOCKED_COLUMNS) // BLOCKED_COLUMNS) + column // BLOCKED_COLUMNS
    return tile * 512 + row % 32 * 16 + row % BLOCKED_ROWS // 32 * 4 + column % BLOCKED_COLUMNS


def reblock(
    source: Tensor, offs: Tensor | None, slabs: int, along_rows: bool, to_blocked: bool, rows: int, columns: int
) -> Tensor:
    _core.check_reblock(describe(source), describe(offs), slabs, rows, columns)
    function = "to_blocked" if to_blocked else "from_blocked"
    result = source.new_zeros(rows, columns)
    plain, blocked = (source, result.view(-1)) if to_blocked else (result, source.reshape(-1))
    extent = plain.shape[0 if along_rows else 1]
    even = [(slab * extent // slabs, (slab + 1) * extent // slabs) for slab in range(slabs)]
    spans = even if offs is None else read_spans(function, "offs", offs, extent)
    if spans is None:
        return result.fill_(E8M0_NAN)
    first = 0
    for start, end in spans:
        part = plain[start:end] if along_rows else plain[:, start:end]
        size = round_up(part.shape[0], BLOCKED_ROWS) * round_up(part.shape[1], BLOCKED_COLUMNS)
        if first + size > blocked.numel():
            if source.is_cpu:
                raise ValueError(f"{function}: blocked is too small for these offs, got {blocked.numel()} bytes")
            return result.fill_(E8M0_NAN)
        positions = first + _blocked_positions(part.shape[0], part.shape[1], part.device)
        if to_blocked:
            blocked[positions] = part
        else:
            part.copy_(blocked[positions])
        first += size
    return result
