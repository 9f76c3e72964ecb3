"""FP8 data together with its scales."""

from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from .. import _ops
from .._arguments import check_device, check_tensor
from .recipe import FLOATS, FP8, Recipe, as_recipe
from .scales import dequantize
from .storage import empty_data, empty_scale, scale_shape

SAVED_FORMAT = 1


def _with_scale_dtype(scale: Tensor, recipe: str) -> Tensor:
    if recipe == "mxfp8":
        if scale.dtype not in (torch.uint8, torch.float8_e8m0fnu):
            raise TypeError(f"QuantizedTensor: an mxfp8 scale must be float8_e8m0fnu or uint8, got {scale.dtype}")
        return scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale
    if scale.dtype not in FLOATS:
        raise TypeError(f"QuantizedTensor: a {recipe} scale must be float32, bfloat16 or float16, got {scale.dtype}")
    return scale.float()


def _with_scale_shape(scale: Tensor, shape: torch.Size, recipe: str) -> Tensor:
    as_activation = scale_shape(shape, recipe, False)
    as_weight = scale_shape(shape, recipe, len(shape) in (2, 3))
    held = tuple(scale.shape)
    if held in (as_activation, as_weight):
        return scale
    if recipe == "rowwise" and held in ((*shape[:-1], 1), (*shape[:-2], 1, *shape[-2:-1])):
        return scale.reshape(as_activation)
    if recipe == "tensorwise" and held in ((*as_weight, 1), (*as_weight, 1, 1)):
        return scale.reshape(as_weight)
    if recipe == "tensorwise" and scale.numel() == 1:
        return scale.reshape(())
    expected = str(list(as_activation))
    if as_weight != as_activation:
        expected += f" for an activation or {list(as_weight)} for a weight"
    raise ValueError(
        f"QuantizedTensor: the {recipe} scale of data {list(shape)} must have shape {expected}, got {list(held)}"
    )


class QuantizedTensor:
    """Wraps FP8 data, without copying it, and the scales that multiply it.

    Scales may be bfloat16 or float16 for float32, uint8 for e8m0, and `[.., N, 1]` or `[G, 1, N]` for rowwise.
    """

    data: Tensor
    scale: Tensor
    recipe: Recipe

    def __init__(self, data: Tensor, scale: Tensor, recipe: Recipe | str) -> None:
        self.recipe = as_recipe("QuantizedTensor", recipe)
        check_tensor("QuantizedTensor", "data", data)
        check_tensor("QuantizedTensor", "scale", scale)
        if data.dtype != FP8:
            raise TypeError(f"QuantizedTensor: data must be {FP8}, got {data.dtype}")
        if data.ndim == 0 or data.shape[-1] == 0:
            raise ValueError(f"QuantizedTensor: data must be [..., K] with K positive, got shape {list(data.shape)}")
        check_device("QuantizedTensor", "scale", scale, data.device)
        name = self.recipe.name
        self.data = data.detach() if data.requires_grad else data
        scale = scale.detach() if scale.requires_grad else scale
        self.scale = _with_scale_shape(_with_scale_dtype(scale, name), data.shape, name)

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def device(self) -> torch.device:
        return self.data.device

    def has_scale_of(self, is_weight: bool) -> bool:
        """Whether the scale's shape is that of a weight, or of an activation. It may be both."""
        return tuple(self.scale.shape) == scale_shape(self.shape, self.recipe.name, is_weight)

    def to(self, device: torch.device | str | int) -> "QuantizedTensor":
        """Moves to `device`, into the strides that the kernels read fastest."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"QuantizedTensor.to: takes a device, got {device}; use dequantize({device})")
        device = torch.empty(0, device=device).device
        return self if device == self.device else relaid(self, device)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return dequantize(self.data, self.scale, self.recipe.name, dtype)

    def fold(self) -> "QuantizedTensor":
        """Turns mxfp8 into rowwise, under each row's largest block scale. Far smaller blocks lose bits."""
        if self.recipe.name != "mxfp8":
            raise ValueError(f"QuantizedTensor.fold: needs an mxfp8 tensor, got {self.recipe.name}")
        data, scale = _ops.fold(self.data, self.scale)
        return wrap(data, scale, replace(self.recipe, name="rowwise", rounding=None, fold=False))

    def __repr__(self) -> str:
        return f"QuantizedTensor(shape={list(self.shape)}, device='{self.device}', recipe={self.recipe})"

    def __getstate__(self) -> dict[str, Any]:
        return {"format": SAVED_FORMAT, "data": self.data, "scale": self.scale, "recipe": asdict(self.recipe)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] != SAVED_FORMAT:
            raise ValueError(
                f"QuantizedTensor: this release reads saved format {SAVED_FORMAT}, got {state['format']}; "
                "upgrade grouped-fp8"
            )
        QuantizedTensor.__init__(self, state["data"], state["scale"], Recipe(**state["recipe"]))


def wrap(data: Tensor, scale: Tensor, recipe: Recipe) -> QuantizedTensor:
    """For a quantizer's own results, which need no checks."""
    tensor = object.__new__(QuantizedTensor)
    tensor.data, tensor.scale, tensor.recipe = data, scale, recipe
    return tensor


def relaid(tensor: QuantizedTensor, device: torch.device) -> QuantizedTensor:
    """A copy on `device`, in the quantizers' strides."""
    scale = empty_scale(tensor.shape, tensor.recipe.name, not tensor.has_scale_of(False), device)
    return wrap(empty_data(tensor.shape, device).copy_(tensor.data), scale.copy_(tensor.scale), tensor.recipe)


# Saved files name the class, so that name must not follow the module.
QuantizedTensor.__module__ = "grouped_fp8"
torch.serialization.add_safe_globals([QuantizedTensor])
