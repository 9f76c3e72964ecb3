"""The scales of a quantized weight `[..., N, K]`, as a grid `[..., rows, columns]` with one entry for each block.

Shapes and blocks count stored bytes. So an MXFP4 weight is `[..., N, K / 2]`, in blocks of 16 columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from .. import QuantizedTensor, Recipe, RecipeName, quantize_weight
from .._formats.recipe import NAMES
from .._formats.table import format_of

Block = tuple[int, int]  # rows and columns under one scale, where 0 means all of them
_WEIGHTS = {name: format_of(name, is_weight=True) for name in NAMES}
BLOCKS = {name: (each.block_rows, each.block_columns // each.per_byte) for name, each in _WEIGHTS.items()}
MXFP4 = BLOCKS["mxfp4"]
RECIPE_NAMES: dict[Block, RecipeName] = {block: name for name, block in BLOCKS.items()} | {(32, 32): "mxfp8"}
FP8_BLOCKS = [block for block in RECIPE_NAMES if block != MXFP4]


def _count(size: int, block: int) -> int:
    return -(-size // block) if block else 1


@dataclass(frozen=True)
class Grid:
    """`parts` is 2 where gate and up were quantized apart, so that no block holds rows of both."""

    block: Block
    parts: int = 1

    @property
    def name(self) -> RecipeName:
        return RECIPE_NAMES[self.block]

    @property
    def is_mx(self) -> bool:
        return _WEIGHTS[self.name].is_mx

    @property
    def is_packed(self) -> bool:
        """Whether each byte of the data holds two weights."""
        return self.block == MXFP4

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.is_mx else torch.float32  # every format and collective takes bytes

    @property
    def data_dtype(self) -> torch.dtype:
        return _WEIGHTS[self.name].element

    def data_shape(self, values: Sequence[int]) -> torch.Size:
        """Of the data that holds weights of shape `values`."""
        if self.is_packed and values[-1] % 32:
            raise ValueError(
                f"grouped_fp8.hf: mxfp4 needs a multiple of 32 input features, got a weight {list(values)}; use an "
                "FP8 recipe, or leave the layer out with skip="
            )
        return torch.Size((*values[:-1], values[-1] // (1 + self.is_packed)))

    def value_shape(self, data: Sequence[int]) -> torch.Size:
        """Undoes `data_shape`."""
        return torch.Size((*data[:-1], data[-1] * (1 + self.is_packed)))

    def shape(self, weight: Sequence[int]) -> tuple[int, ...]:
        rows = self.parts * _count(weight[-2] // self.parts, self.block[0])
        return (*weight[:-2], rows, _count(weight[-1], self.block[1]))

    def split_at(self, half: int) -> "Grid":
        """The grid of a gate and an up of `half` rows each, quantized apart."""
        return Grid(self.block, 1 if self.block[0] and half % self.block[0] == 0 else 2)

    def by_row(self, scale: Tensor, rows: int) -> Tensor:
        """Repeats each scale for every row under it. Rows can then be split and joined as the weight's are."""
        if self.block[0] == 1:
            return scale
        part = rows // self.parts
        repeated = scale.unflatten(-2, (self.parts, -1)).repeat_interleave(self.block[0] or part, -2)
        return repeated[..., :part, :].flatten(-3, -2)

    def by_block(self, row_scales: Tensor) -> Tensor:
        """Undoes `by_row`."""
        rows = row_scales.shape[-2]
        scale = row_scales.unflatten(-2, (self.parts, -1))[..., :: self.block[0] or rows, :].flatten(-3, -2)
        if not scale.is_meta and not self.by_row(scale, rows).float().allclose(row_scales.float(), 0, 0, True):
            raise ValueError(f"rows that share a {self.name} scale here have different scales there")
        return scale.contiguous()

    def fits(self, scale: Tensor, weight: Sequence[int], flipped: bool = False) -> bool:
        """Exporters add and drop dimensions of size 1 freely."""
        *groups, rows, columns = self.shape(weight)
        stored = (*groups, columns, rows) if flipped else (*groups, rows, columns)
        is_shared = scale.numel() == 1 and self == Grid((0, 0))
        return is_shared or [size for size in scale.shape if size != 1] == [size for size in stored if size != 1]

    def fitted(self, scale: Tensor, weight: Sequence[int], flipped: bool = False) -> Tensor:
        """A scale that fits, in this grid's shape."""
        *groups, rows, columns = shape = self.shape(weight)
        if scale.numel() == 1:
            return scale.reshape(()).expand(shape)
        return scale.reshape(*groups, columns, rows).mT if flipped else scale.reshape(shape)


def grid_of(
    name: str,
    scale: Tensor,
    weight: Sequence[int],
    blocks: Sequence[Block],
    is_joined: bool = False,
    flipped: bool = False,
    is_apart: bool = False,
) -> Grid:
    """The first that the scale fits. A joined weight's gate and up may be apart, and `is_apart` settles a tie."""
    for block in blocks:
        grids = [Grid(block), Grid(block).split_at(weight[-2] // 2)][: 1 + is_joined]
        for grid in grids[::-1] if is_apart else grids:
            if grid.fits(scale, weight, flipped):
                return grid
    rules = " and ".join(
        f"a {RECIPE_NAMES[each]} scale must have shape {list(Grid(each).shape(weight))}" for each in blocks
    )
    raise ValueError(f"{name} {list(weight)} has a scale of shape {list(scale.shape)}, but {rules}")


def as_float(scale: Tensor) -> Tensor:
    if scale.element_size() > 1:
        return scale.float()
    # From the bits, because not every device can cast e8m0.
    exponent = scale.view(torch.uint8).int()
    return (exponent << 23).clamp_min(1 << 22).view(torch.float32).masked_fill(exponent == 255, torch.nan)


def in_dtype(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """The same values as floats or as e8m0, never rounded."""
    if dtype.itemsize == scale.element_size() == 1:
        return scale.view(dtype)
    values = as_float(scale)
    result = (values.view(torch.int32) >> 23).to(torch.uint8).view(dtype) if dtype.itemsize == 1 else values.to(dtype)
    if dtype != torch.float32 and not scale.is_meta and not as_float(result).equal(values):
        raise ValueError(f"these scales cannot be stored exactly as {'e8m0' if dtype.itemsize == 1 else dtype}")
    return result


def wrap(data: Tensor, scale: Tensor, grid: Grid) -> list[QuantizedTensor]:
    """One operand for each part."""
    if grid.block == (32, 32):
        scale, grid = grid.by_row(scale.view(torch.uint8), data.shape[-2]), Grid(BLOCKS["mxfp8"])
    elif scale.element_size() == 1 and not grid.is_mx:
        scale = as_float(scale)
    if grid.parts == 1:
        return [QuantizedTensor(data, scale, grid.name)]
    return [QuantizedTensor(*part, grid.name) for part in zip(data.chunk(2, -2), scale.chunk(2, -2), strict=True)]


def spread(scale: Tensor, shape: Sequence[int], grid: Grid) -> Tensor:
    """Float32 scales that broadcast against a weight."""
    scale = grid.by_row(as_float(scale), shape[-2])
    return scale.repeat_interleave(grid.block[1], -1)[..., : shape[-1]] if grid.block[1] else scale


def dequantize(data: Tensor, scale: Tensor, grid: Grid, dtype: torch.dtype) -> Tensor:
    if data.ndim == 2 or data.is_meta:
        if grid.is_packed:
            return QuantizedTensor(data, scale, "mxfp4").dequantize(dtype)
        return (data.float() * spread(scale, data.shape, grid)).to(dtype)
    values = data.new_empty(grid.value_shape(data.shape), dtype=dtype)
    for expert in range(len(data)):  # so that no float32 copy of the whole is made
        values[expert] = dequantize(data[expert], scale[expert], grid, dtype)
    return values


def quantize(
    weight: Tensor, recipe: Recipe, grid: Grid, device: torch.device | None = None, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Contiguous data and scales, as safetensors and FSDP need them. The weight first goes to `device` and `dtype`."""
    if grid.block not in BLOCKS.values():
        raise ValueError(f"weights cannot be quantized in blocks of {grid.block}; load with hf.from_pretrained")
    data = torch.empty(grid.data_shape(weight.shape), dtype=grid.data_dtype, device=device or weight.device)
    scale = torch.empty(grid.shape(data.shape), dtype=grid.dtype, device=data.device)
    if data.is_meta or not data.numel():
        return data, scale
    experts, data_rows, scale_rows = (each if each.ndim == 3 else each[None] for each in (weight.detach(), data, scale))
    step = max(1, 2**24 // prod(weight.shape[-2:]))  # a few experts at a time, to bound the temporaries
    for first in range(0, len(experts), step):
        parts = (each[first : first + step].chunk(grid.parts, 1) for each in (experts, data_rows, scale_rows))
        for values, data_part, scale_part in zip(*parts, strict=True):
            quantized = quantize_weight(values.to(data.device, dtype), recipe)
            if quantized.recipe.name != grid.name:
                quantized = quantized.fold()
            data_part.copy_(quantized.data)
            scale_part.copy_(quantized.scale.view(grid.dtype).reshape(scale_part.shape))
    return data, scale


def stored_block(recipe: Recipe) -> Block:
    """A folding recipe keeps its weights folded, so that no call has to fold them."""
    return BLOCKS["rowwise" if recipe.fold else recipe.name]


def recipe_for(block: Block, wanted: Recipe) -> Recipe:
    """The stored scales decide. `wanted` supplies the options, if it can run on those scales."""
    name = RECIPE_NAMES[block]
    return wanted if wanted.name == name or stored_block(wanted) == block else Recipe(name)
