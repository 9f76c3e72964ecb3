"""The FP8 weights and `*_scale_inv` tensors of transformers' checkpoints, taken as they are."""

from collections.abc import Sequence

from torch import Tensor

from .._formats.recipe import BLOCK, FP8, Recipe
from .._formats.scales import e8m0_to_float
from .._formats.storage import ceil_div
from .._formats.tensor import QuantizedTensor

_RECIPES = {None: "tensorwise", (128, 128): "blockwise", (1, 32): "mxfp8"}


def checkpoint_recipe(data: Tensor, block_size: Sequence[int] | None, wanted: Recipe) -> Recipe:
    """The checkpoint fixes the scales. `wanted` supplies the options, if it names the same ones."""
    block = None if block_size is None else tuple(block_size)
    if data.dtype != FP8 or block not in _RECIPES:
        raise ValueError(
            f"hf.enable: a quantized checkpoint must be {FP8} in blocks of 128x128 or 1x32, or with one scale a "
            f"matrix; got {data.dtype} in blocks of {block}"
        )
    return wanted if wanted.name == _RECIPES[block] else Recipe(_RECIPES[block])


def held_weight(data: Tensor, scale: Tensor, recipe: Recipe) -> QuantizedTensor:
    if scale.element_size() == 1 and recipe.name != "mxfp8":
        scale = e8m0_to_float(scale)
    return QuantizedTensor(data, scale, recipe)


def held_gate_and_up(data: Tensor, scale: Tensor, recipe: Recipe) -> list[QuantizedTensor]:
    """One weight or, where the halves' own scale blocks do not line up as the whole's would, each half."""
    half, block = data.shape[1] // 2, BLOCK["blockwise"]
    if recipe.name == "blockwise":
        is_apart = half % block != 0 and scale.shape[1] == 2 * ceil_div(half, block)
    else:
        is_apart = recipe.name == "tensorwise" and scale.numel() == 2 * len(data)
    if not is_apart:
        return [held_weight(data, scale, recipe)]
    return [held_weight(*parts, recipe) for parts in zip(data.chunk(2, 1), scale.chunk(2, 1), strict=True)]
