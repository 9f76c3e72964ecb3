"""When a gate's result is quantized in blocks, which lets the up GEMM do that in its epilogue."""

import torch

from .._backends.choice import has_other_gemms
from .._formats.gates import ActivationOptions, is_gated
from .._formats.recipe import Recipe

BLOCK_RECIPES = ("rowwise", "blockwise")


def gates_into_blocks(recipe: Recipe, activation: ActivationOptions, device: torch.device) -> bool:
    """Other GPUs have no such epilogue, and blocks would only slow their down GEMM."""
    if recipe.name not in BLOCK_RECIPES or (activation[1] is None and not is_gated(activation[0])):
        return False
    return not has_other_gemms(device)
