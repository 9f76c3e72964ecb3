"""Groups as tensors, so that a GPU's are never read by the host."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._arguments import group_bounds
from ..._formats.storage import ceil_div


def starts_of(counts: Tensor) -> Tensor:
    return counts.cumsum(0) - counts


def take(source: Tensor, index: Tensor, inside: Tensor | None = None) -> Tensor:
    """Rows of any dtype. Where `inside` is false, their bytes are zero."""
    if source.is_floating_point() and source.element_size() == 1:
        return take(source.view(torch.uint8), index, inside).view(source.dtype)
    if inside is None:
        return source.index_select(0, index)
    if not len(source):
        return source.new_zeros(len(index), *source.shape[1:])
    rows = source.index_select(0, index.where(inside, 0))
    return rows.masked_fill(~inside.view(-1, *[1] * (source.ndim - 1)), 0)


@dataclass
class Groups:
    """Runs of positions, in order. If they are not valid, each is empty, and the result must be NaN."""

    starts: Tensor
    counts: Tensor
    valid: Tensor
    is_even: bool = False  # they share all the positions equally

    def locate(self, length: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each position's group, its offset from that group's start, and whether it is inside."""
        positions = torch.arange(length, device=self.starts.device)
        group = torch.searchsorted(self.starts.contiguous(), positions, right=True) - 1
        offset = positions - self.starts[group]
        return group, offset, offset < self.counts[group]

    def pieces(self, total: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Covers groups of at most `total` positions in all: a one-element group, positions, and which count.

        On a GPU the pieces' number and size must not depend on the groups, so up to half are wasted.
        """
        device, groups = self.starts.device, len(self.starts)
        if device.type == "cpu":
            for number, (start, count) in enumerate(zip(self.starts.tolist(), self.counts.tolist(), strict=True)):
                if count > 0:
                    yield (
                        torch.tensor([number]),
                        torch.arange(start, start + count),
                        torch.ones(count, dtype=torch.bool),
                    )
        elif total:
            size = ceil_div(total, groups)
            most = groups if self.is_even or groups == 1 else min(min(groups, total) + total // size, total)
            counts = (self.counts + size - 1) // size
            group, nth, exists = Groups(starts_of(counts), counts, self.valid).locate(most)
            offsets = nth[:, None] * size + torch.arange(size, device=device)
            inside = exists[:, None] & (offsets < self.counts[group, None])
            yield from zip(group[:, None], self.starts[group, None] + offsets, inside, strict=True)

    def or_nan(self, result: Tensor) -> Tensor:
        return result.masked_fill_(~self.valid, torch.nan)


def even_groups(groups: int, rows: int, device: torch.device) -> Groups:
    counts = torch.full((groups,), rows // groups, device=device)
    return Groups(starts_of(counts), counts, counts.new_ones((), dtype=torch.bool), is_even=True)


def read_groups(function: str, name: str, values: Tensor, rows: int, masked: bool = False) -> Groups:
    """From offs or sizes. Bad values raise on the CPU."""
    if values.is_cpu:
        group_bounds(function, name, values.tolist(), rows, masked)
    available = rows // len(values) if masked else rows
    values = values.long().clamp(-1, available + 1)
    counts = values.diff(prepend=values.new_zeros(1)) if name == "offs" else values
    valid = (counts >= 0).all() & ((counts.max() if masked else counts.sum()) <= available)
    counts = counts * valid
    return Groups(starts_of(torch.full_like(counts, available) if masked else counts), counts, valid)


def row_groups(function: str, x: Tensor, offs: Tensor | None, sizes: Tensor | None) -> Groups:
    """The groups of `x`, with its leading dimensions taken as one run of rows."""
    rows = math.prod(x.shape[:-1])
    if offs is not None:
        return read_groups(function, "offs", offs, rows)
    if sizes is not None:
        return read_groups(function, "sizes", sizes, rows, masked=x.ndim == 3)
    return even_groups(max(x.shape[0], 1) if x.ndim == 3 else 1, rows, x.device)
