"""The operand formats and the recipes, as csrc/core/formats.def lists them."""

from dataclasses import dataclass

import torch

from .. import _core


@dataclass(frozen=True)
class Format:
    """How an operand's elements and scales are stored."""

    name: str
    element: torch.dtype  # as stored: a byte of e2m1 holds two, with the even one in its low half
    bits: int  # of an element
    scale_dtype: torch.dtype
    granularity: str  # what shares one scale: the "tensor", each "matrix", each "row" or each "block"
    block_rows: int
    block_columns: int

    @property
    def has_blocks(self) -> bool:
        return self.granularity == "block"

    @property
    def per_byte(self) -> int:
        return 8 // self.bits

    @property
    def is_mx(self) -> bool:
        """Whether the scales are powers of two, one byte each."""
        return self.scale_dtype == torch.float8_e8m0fnu

    def unsupported(self, action: str) -> NotImplementedError:
        """For the end of a branch on a format's fields, so that a new format never falls into another's code."""
        return NotImplementedError(f"grouped_fp8 cannot {action} the format {self.name!r}")


FORMATS = {
    name: Format(name, getattr(torch, element), bits, getattr(torch, scale), granularity, rows, columns)
    for name, (element, bits, scale, granularity, rows, columns) in _core.FORMATS.items()
}
# Each recipe's formats, of activations and of weights.
RECIPE_FORMATS = {name: (FORMATS[pair[0]], FORMATS[pair[1]]) for name, pair in _core.RECIPES.items()}

PER_TENSOR, PER_ROW, MXFP8, MXFP4 = FORMATS["fp8_tensor"], FORMATS["fp8_row"], FORMATS["mxfp8"], FORMATS["mxfp4"]
PER_BLOCK, PER_SQUARE = FORMATS["fp8_1x128"], FORMATS["fp8_128x128"]
# What the GEMM operators call blockwise activations on rowwise weights, which only an expert layer multiplies.
MIXED = _core.MIXED_RECIPE
# And rowwise activations on blockwise weights, which only a dgrad does. Hopper reads those weights with N innermost.
TRANSPOSED = _core.TRANSPOSED_RECIPE


def format_of(recipe: str, is_weight: bool, fold: bool = False) -> Format:
    """What a quantizer writes."""
    if recipe not in RECIPE_FORMATS:
        raise ValueError(f"recipe must be one of {tuple(RECIPE_FORMATS)}, got {recipe!r}")
    return PER_ROW if fold else RECIPE_FORMATS[recipe][1 if is_weight else 0]
