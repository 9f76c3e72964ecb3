"""How tensors are scaled, and the options that go with each way."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch

RecipeName = Literal["tensorwise", "rowwise", "blockwise", "mxfp8"]
NAMES = ("tensorwise", "rowwise", "blockwise", "mxfp8")
BLOCK = {"blockwise": 128, "mxfp8": 32}
FP8 = torch.float8_e4m3fn
FLOATS = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Recipe:
    """A scaling scheme and its options. A field that the scheme cannot honour raises `ValueError`.

    rounding: mxfp8 only; "rceil" (what None means) or "floor".
    fast_accum: keep the whole sum in the tensor cores; tensorwise, rowwise and folded mxfp8.
    fold: mxfp8 only; multiply as if both operands had been through `QuantizedTensor.fold`.
    wgrad_bf16: compute the weight gradient from the unquantized operands.
    alignment: rows that the backward pass pads each group to, a multiple of 32; None picks the fastest.
    """

    name: str
    _: KW_ONLY
    rounding: str | None = None
    fast_accum: bool = False
    fold: bool = False
    wgrad_bf16: bool = False
    alignment: int | None = None

    def __post_init__(self) -> None:
        if self.name not in NAMES:
            raise ValueError(f"Recipe: name must be one of {NAMES}, got {self.name!r}")
        for field in ("fast_accum", "fold", "wgrad_bf16"):
            if not isinstance(getattr(self, field), bool):
                raise TypeError(f"Recipe: {field} must be True or False, got {getattr(self, field)!r}")
        if self.rounding not in (None, "rceil", "floor"):
            raise ValueError(f"Recipe: rounding must be 'rceil' or 'floor', got {self.rounding!r}")
        if self.name != "mxfp8" and (self.rounding is not None or self.fold):
            field = "fold" if self.fold else "rounding"
            raise ValueError(f"Recipe: {field} applies to mxfp8 only, got recipe {self.name!r}")
        if self.fast_accum and self.name in BLOCK and not self.fold:
            remedy = "; add fold=True" if self.name == "mxfp8" else ""
            raise ValueError(f"Recipe: fast_accum needs one scale a row, got recipe {self.name!r}{remedy}")
        alignment = self.alignment
        if alignment is not None and (type(alignment) is not int or alignment <= 0 or alignment % 32):
            raise ValueError(f"Recipe: alignment must be a positive multiple of 32, got {alignment!r}")


# Saved files name the class, so that name must not follow the module.
Recipe.__module__ = "grouped_fp8"
torch.serialization.add_safe_globals([Recipe])

RecipeLike = Recipe | str
_DEFAULTS = {name: Recipe(name) for name in NAMES}


def as_recipe(function: str, recipe: Recipe | str) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str):
        raise TypeError(f"{function}: recipe must be a name or a Recipe, got {type(recipe).__name__}")
    if recipe not in _DEFAULTS:
        raise ValueError(f"{function}: recipe must be one of {NAMES}, got {recipe!r}")
    return _DEFAULTS[recipe]


def kernel_recipe(recipe: Recipe) -> str:
    """The scales that the GEMM sees. Its rowwise form takes tensorwise scales too."""
    return recipe.name if recipe.name in BLOCK and not recipe.fold else "rowwise"


def stored_recipe(recipe: Recipe, fold: bool) -> Recipe:
    """The recipe whose format a tensor in `recipe` has after any folding."""
    return _DEFAULTS["rowwise"] if fold and recipe.name == "mxfp8" else recipe
