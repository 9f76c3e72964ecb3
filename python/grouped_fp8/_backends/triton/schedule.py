"""Validating the groups on the device, and cutting their rows into tiles."""

import triton
import triton.language as tl
from torch import Tensor

ENTRY_WORDS = tl.constexpr(4)
_OFFS, _SIZES, _MASKED, _EVEN = map(tl.constexpr, range(4))


@triton.jit(do_not_specialize=["listed", "listed_stride", "grouping", "groups", "rows", "tokens", "fills"])
def write_entry(
    table: tl.tensor,
    listed: tl.tensor,
    listed_stride: tl.int64,
    grouping: tl.int32,
    groups: tl.int32,
    rows: tl.int32,
    tokens: tl.int32,
    fills: tl.int32,
    MOST_GROUPS: tl.constexpr,
) -> None:
    """Each program writes one tile's group, first row, rows to multiply and rows to store.

    Stored rows past the multiplied ones are zero. If the groups are not valid, the tiles cover every row, and
    have -1 rows to multiply, which stands for NaN.
    """
    group = tl.arange(0, MOST_GROUPS)
    exists, slab = group < groups, rows // groups
    has_slabs = grouping >= _MASKED
    available = tl.where(has_slabs, slab, rows)

    entries = listed + group * listed_stride
    values = tl.load(entries, exists & (grouping != _EVEN), 0).to(tl.int64)
    counts = values - tl.load(entries - listed_stride, exists & (group > 0) & (grouping == _OFFS), 0)
    counts = tl.where(exists & (grouping == _EVEN), slab, counts)
    is_valid = tl.max(((values < 0) | (counts < 0) | (counts > available)).to(tl.int32)) == 0
    is_valid &= tl.sum(counts) <= rows
    counts = counts.to(tl.int32)

    starts = tl.where(has_slabs, group * slab, tl.cumsum(counts) - counts)
    rooms = tl.where(has_slabs, slab, tl.where(group == groups - 1, rows - starts, counts))
    stored = tl.where(exists & (fills != 0), rooms, counts)
    stored = tl.where(is_valid, stored, tl.where(group == 0, rows, 0))

    tiles = tl.where(stored > 0, (stored - 1) // tokens + 1, 0)
    nth = tl.program_id(0) - (tl.cumsum(tiles) - tiles)
    is_mine, skipped = (nth >= 0) & (nth < tiles), nth * tokens
    multiplied = tl.where(is_valid, tl.maximum(counts - skipped, 0), -1)
    entry = table + tl.program_id(0).to(tl.int64) * ENTRY_WORDS
    tl.store(entry, tl.sum(tl.where(is_mine, group, 0)))
    tl.store(entry + 1, tl.sum(tl.where(is_mine, starts + skipped, 0)))
    tl.store(entry + 2, tl.minimum(tl.sum(tl.where(is_mine, multiplied, 0)), tokens))
    tl.store(entry + 3, tl.minimum(tl.sum(tl.where(is_mine, stored - skipped, 0)), tokens))


def write_table(table: Tensor, x: Tensor, offs: Tensor | None, sizes: Tensor | None, tokens: int, fills: bool) -> None:
    """Fills `table`, which has room for the most tiles there can be. With `fills`, they cover unused rows too."""
    if offs is not None:
        listed, grouping = offs, _OFFS
    elif sizes is not None:
        listed, grouping = sizes, _MASKED if x.ndim == 3 else _SIZES
    else:
        listed, grouping = table, _EVEN
    groups = len(listed) if listed is not table else len(x) if x.ndim == 3 else 1
    most_groups, warps = (256, 1) if groups <= 256 else (triton.next_power_of_2(max(groups, 4096)), 16)
    scalars = (listed.stride(0), grouping.value, groups, x.shape[:-1].numel(), tokens, int(fills))
    write_entry[(len(table),)](table, listed, *scalars, most_groups, num_warps=warps, enable_fp_fusion=True)
