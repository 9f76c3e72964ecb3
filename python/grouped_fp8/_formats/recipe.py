"""How tensors are scaled, and the options that go with each way."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, cast

import torch

from .table import MIXED, RECIPE_FORMATS, TRANSPOSED

RecipeName = Literal["tensorwise", "rowwise", "blockwise", "mxfp8", "mxfp4"]
NAMES = cast(tuple[RecipeName, ...], tuple(RECIPE_FORMATS))
# The columns under one of an activation's scales, for the recipes that have blocks.
BLOCK = {name: formats[0].block_columns for name, formats in RECIPE_FORMATS.items() if formats[0].has_blocks}
# The recipes whose scales all apply after the sum. Their operands mix.
ROW_SCALED = tuple(name for name, formats in RECIPE_FORMATS.items() if not any(each.has_blocks for each in formats))
MX = tuple(name for name, formats in RECIPE_FORMATS.items() if all(each.is_mx for each in formats))
MX_WEIGHTS = tuple(name for name, formats in RECIPE_FORMATS.items() if formats[1].is_mx)
# The recipes for frozen weights of under a byte. Their activations and gradients are rowwise.
PACKED = tuple(name for name, formats in RECIPE_FORMATS.items() if formats[1].per_byte > 1)
FP8 = torch.float8_e4m3fn
FLOATS = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Recipe:
    """A scaling scheme and its options. A field that the scheme cannot honour raises `ValueError`.

    Wherever a recipe is taken, a name stands for `Recipe(name)`.

    Args:
        name: what shares a scale: a whole tensor, a row, 128 columns (128 x 128 of a weight), or 32 columns.
            "mxfp4" is for frozen 4-bit weights, with a scale for each 32 columns; its activations are rowwise.
        rounding: mxfp8 and mxfp4 only; how a block's scale is rounded to a power of two. None means "rceil".
        fast_accum: keeps the whole sum in the tensor cores, which is faster and less exact. For tensorwise, rowwise
            and folded mxfp8.
        fold: mxfp8 only; multiplies as if both operands had been through `QuantizedTensor.fold`.
        wgrad_bf16: computes the weight gradient from bfloat16 operands.
        alignment: the rows that the backward pass pads each group to, a multiple of 32. None picks the fastest.
        keep_weight: the forward pass saves its FP8 weights, and backward does not read the plain ones again.

    Example:
        >>> g8.quantize(torch.randn(3, 64), g8.Recipe("mxfp8", rounding="floor")).scale.shape
        torch.Size([3, 2])
    """

    name: RecipeName
    _: KW_ONLY
    rounding: Literal["rceil", "floor"] | None = None
    fast_accum: bool = False
    fold: bool = False
    wgrad_bf16: bool = False
    alignment: int | None = None
    keep_weight: bool = False

    def __post_init__(self) -> None:
        if self.name not in NAMES:
            raise ValueError(f"Recipe: name must be one of {NAMES}, got {self.name!r}")
        for field in ("fast_accum", "fold", "wgrad_bf16", "keep_weight"):
            if not isinstance(getattr(self, field), bool):
                raise TypeError(f"Recipe: {field} must be True or False, got {getattr(self, field)!r}")
        if self.rounding not in (None, "rceil", "floor"):
            raise ValueError(f"Recipe: rounding must be 'rceil' or 'floor', got {self.rounding!r}")
        if self.fold and self.name not in MX:
            raise ValueError(f"Recipe: fold applies to mxfp8 only, got recipe {self.name!r}")
        if self.rounding is not None and self.name not in MX_WEIGHTS:
            raise ValueError(f"Recipe: rounding applies to mxfp8 and mxfp4 only, got recipe {self.name!r}")
        for field in ("wgrad_bf16", "keep_weight"):
            if getattr(self, field) and self.name in PACKED:
                raise ValueError(f"Recipe: {field} needs trainable weights, got recipe {self.name!r}")
        if self.fast_accum and self.name not in ROW_SCALED and not self.fold:
            remedy = "; add fold=True" if self.name in MX else ""
            raise ValueError(f"Recipe: fast_accum needs one scale a row, got recipe {self.name!r}{remedy}")
        alignment = self.alignment
        if alignment is not None and (type(alignment) is not int or alignment <= 0 or alignment % 32):
            raise ValueError(f"Recipe: alignment must be a positive multiple of 32, got {alignment!r}")


# Saved files name the class, so that name must not follow the module.
Recipe.__module__ = "grouped_fp8"
torch.serialization.add_safe_globals([Recipe])

RecipeLike = Recipe | RecipeName
_DEFAULTS: dict[str, Recipe] = {name: Recipe(name) for name in NAMES}


def as_recipe(function: str, recipe: Recipe | str) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str):
        raise TypeError(f"{function}: recipe must be a name or a Recipe, got {type(recipe).__name__}")
    if recipe not in _DEFAULTS:
        raise ValueError(f"{function}: recipe must be one of {NAMES}, got {recipe!r}")
    return _DEFAULTS[recipe]


def gemm_recipe(name: str, fold: bool, a_has_blocks: bool = False, b_has_blocks: bool = False) -> str:
    """The scales that the GEMM sees. Its rowwise form takes tensorwise scales too."""
    if not fold and name not in ROW_SCALED:
        return name
    return MIXED if a_has_blocks else TRANSPOSED if b_has_blocks else "rowwise"


def kernel_recipe(recipe: Recipe, a_has_blocks: bool = False, b_has_blocks: bool = False) -> str:
    return gemm_recipe(recipe.name, recipe.fold, a_has_blocks, b_has_blocks)


def dgrad_recipe(recipe: Recipe) -> Recipe:
    """The recipe of the GEMM that gives x's gradient."""
    return _DEFAULTS["rowwise"] if recipe.name in PACKED else recipe


def stored_recipe(recipe: Recipe, fold: bool, is_weight: bool = False) -> Recipe:
    """The recipe whose format a tensor in `recipe` has after any folding."""
    is_rowwise = (fold and recipe.name in MX) or (recipe.name in PACKED and not is_weight)
    return _DEFAULTS["rowwise"] if is_rowwise else recipe
