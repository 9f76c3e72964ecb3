"""Cutting a long call into chunks, so that its scratch memory stays within a bound."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._formats.recipe import MX, Recipe
from .._formats.storage import ceil_div
from .._linear.cache import WeightCache
from .._linear.operands import Operand
from .._tensors.tensor import sliced
from .arguments import Layer
from .rows import SortedRows, are_valid

MAX_SCRATCH_BYTES = 2 << 30
MAX_CHUNKS_AT_ONCE = 6  # see twin.py
_ROW_OVERHEAD = 64 + 32 * MAX_CHUNKS_AT_ONCE  # bytes of padding, and of routing
_DEQUANTIZING_BYTES = 12  # for each element: its value, its scale and their product


def row_bytes(recipe: Recipe, hidden: int, inner: int, gemm_dtype: torch.dtype) -> int:
    """The most that a row holds at one time, which is a step's input and its output."""
    element = gemm_dtype.itemsize
    # In 32nds of a byte. An FP8 element has a share of a scale, and exact MXFP8 also has a copy in bfloat16.
    fp8 = 97 if recipe.name in MX and not recipe.fold else 33
    up_step = hidden * fp8 // 32 + 2 * inner * element
    down_step = inner * fp8 // 32 + hidden * element
    return max(up_step, down_step, inner * (2 * element + 2)) + _ROW_OVERHEAD


def most_tokens(layer: Layer, picks: int, dequantizes: bool = False) -> int:
    """Of a chunk. `dequantizes` says that x is turned back into plain values first."""
    token_bytes = picks * row_bytes(layer.recipe, layer.hidden, layer.inner, layer.gemm_dtype)
    return max(MAX_SCRATCH_BYTES // (token_bytes + (_DEQUANTIZING_BYTES * layer.hidden if dequantizes else 1)), 1)


def is_over(count: int, most: int) -> bool:
    """A graph that is traced for any size must not depend on it."""
    if not torch.compiler.is_compiling():
        return count > most
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # which is slow to import

    return statically_known_true(count > most)


def even_parts(count: int, most: int) -> list[slice]:
    size = ceil_div(count, ceil_div(count, most))
    return [slice(first, min(first + size, count)) for first in range(0, count, size)]


def part_of(x: Operand, part: slice) -> Operand:
    return x[part] if isinstance(x, Tensor) else sliced(x, part)


def optional_part_of(x: Tensor | None, part: slice) -> Tensor | None:
    return None if x is None else x[part]


def quantizing_once(layer: Layer) -> Layer:
    """So that the chunks share the FP8 forms of plain weights. A compiler finds that by itself."""
    return layer if layer.cache or torch.compiler.is_compiling() else replace(layer, cache=WeightCache())


class RowChunk(NamedTuple):
    part: slice  # of the rows, or of the slabs
    layer: Layer
    rows: SortedRows


def row_chunks(layer: Layer, data: Tensor, rows: SortedRows, most: int) -> Iterator[RowChunk]:
    """For `experts`. If the groups are not valid, neither are any chunk's."""
    extents = rows.extents(data, layer.recipe)
    starts, sizes = extents[:, 0], extents[:, 1]
    if data.ndim == 3:
        for part in even_parts(data.shape[0], max(most // data.shape[1], 1)):
            yield RowChunk(
                part, _some_experts(layer, part), SortedRows(None, None if rows.sizes is None else sizes[part])
            )
        return
    layer, ends, is_valid = quantizing_once(layer), starts + sizes, are_valid(extents)
    for part in even_parts(data.shape[0], most):
        offs = ends.clamp(part.start, part.stop) - part.start
        yield RowChunk(part, layer, SortedRows(offs.where(is_valid, -1), None))


def _some_experts(layer: Layer, part: slice) -> Layer:
    return replace(
        layer,
        ups=tuple(part_of(up, part) for up in layer.ups),
        up_biases=tuple(optional_part_of(bias, part) for bias in layer.up_biases),
        down=part_of(layer.down, part),
        down_bias=optional_part_of(layer.down_bias, part),
        groups=part.stop - part.start,
    )
