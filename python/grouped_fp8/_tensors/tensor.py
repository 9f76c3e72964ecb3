"""FP8 or FP4 data together with its scales."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree

from .. import _ops
from .._arguments import check_device, check_tensor
from .._formats.recipe import FLOATS, MX, PACKED, Recipe, RecipeLike, as_recipe
from .._formats.scales import dequantize
from .._formats.storage import copy_quantized, element_shape, scale_shape
from .._formats.table import MXFP8, Format, format_of
from .._records import Record

SAVED_FORMAT = 1
_FOLDABLE_EXPONENTS = 8
_ELEMENTS_AT_ONCE = 1 << 26  # which bounds the temporaries of `can_fold`
_RECIPE_FIELDS = tuple(field.name for field in fields(Recipe))


def check_packed_columns(function: str, name: str, shape: Sequence[int], recipe: str) -> None:
    """`shape` counts elements."""
    block = format_of(recipe, True).block_columns
    if recipe in PACKED and shape[-1] % block:
        raise ValueError(
            f"{function}: {recipe} needs K to be a multiple of {block}, got {name} of shape {list(shape)}; pad it "
            "with zeros"
        )


def _with_data_dtype(data: Tensor, recipe: str) -> Tensor:
    element = format_of(recipe, True).element
    if recipe in PACKED and data.dtype == torch.float4_e2m1fn_x2:
        return data.view(element)
    if data.dtype != element:
        wanted = f"{element} or torch.float4_e2m1fn_x2" if recipe in PACKED else element
        raise TypeError(f"QuantizedTensor: data must be {wanted}, got {data.dtype}")
    return data.detach() if data.requires_grad else data


def _with_scale_dtype(scale: Tensor, recipe: str) -> Tensor:
    format = format_of(recipe, True)
    if format.is_mx:
        if scale.dtype not in (torch.uint8, format.scale_dtype):
            raise TypeError(f"QuantizedTensor: an {recipe} scale must be float8_e8m0fnu or uint8, got {scale.dtype}")
        return scale.view(format.scale_dtype) if scale.dtype == torch.uint8 else scale
    if scale.dtype not in FLOATS:
        raise TypeError(f"QuantizedTensor: a {recipe} scale must be float32, bfloat16 or float16, got {scale.dtype}")
    return scale


def _with_scale_shape(scale: Tensor, shape: torch.Size, recipe: str) -> Tensor:
    """Drops the extra dimensions of size 1 that checkpoints give their scales."""
    formats = format_of(recipe, recipe in PACKED), format_of(recipe, len(shape) in (2, 3))
    as_activation, as_weight = scale_shape(shape, formats[0]), scale_shape(shape, formats[1])
    given = tuple(scale.shape)
    if given in (as_activation, as_weight):
        return scale
    if formats[1].granularity == "row" and given in ((*shape[:-1], 1), (*shape[:-2], 1, *shape[-2:-1])):
        return scale.reshape(as_weight)
    if formats[1].granularity == "matrix" and given in ((*as_weight, 1), (*as_weight, 1, 1)):
        return scale.reshape(as_weight)
    if formats[0].granularity == "tensor" and scale.numel() == 1:
        return scale.reshape(())
    expected = str(list(as_activation))
    if as_weight != as_activation:
        expected += f" for an activation or {list(as_weight)} for a weight"
    raise ValueError(
        f"QuantizedTensor: the {recipe} scale of data {list(shape)} must have shape {expected}, got {list(given)}"
    )


def _is_foldable(data: Tensor, exponents: Tensor) -> bool:
    """Both are bytes."""
    magnitudes = functional.pad(data & 0x7F, (0, -data.shape[-1] % MXFP8.block_columns))
    is_zero = magnitudes.unflatten(-1, (-1, MXFP8.block_columns)).amax(-1) == 0
    is_near = exponents.amax(-1, keepdim=True) - exponents <= _FOLDABLE_EXPONENTS
    return bool((is_near | is_zero).all())


class QuantizedTensor(Record):
    """FP8 or FP4 data and the scales that multiply it. It wraps existing tensors, such as a checkpoint's.

    Args:
        data: `[..., K]` in float8_e4m3fn. For mxfp4, a weight `[G, N, K / 2]` or `[N, K / 2]` in uint8 or
            float4_e2m1fn_x2, with the even element in each byte's low half; it is kept as uint8. It is not copied.
        scale: in the recipe's shape for an activation or for a weight; rowwise also takes `[..., N, 1]` and
            `[G, 1, N]`. Float32, bfloat16 or float16; for mxfp8 and mxfp4, float8_e8m0fnu or uint8. It is not
            copied, so a later write in place is seen.
        recipe: how the data is scaled.

    Example:
        >>> data = torch.ones(2, 4, 8).to(torch.float8_e4m3fn)
        >>> g8.QuantizedTensor(data, torch.full((2, 4), 0.5), "rowwise").dequantize().sum()
        tensor(32.)
    """

    data: Tensor
    scale: Tensor
    recipe: Recipe

    __match_args__ = ("data", "scale", "recipe")

    def __init__(self, data: Tensor, scale: Tensor, recipe: RecipeLike) -> None:
        self.recipe = as_recipe("QuantizedTensor", recipe)
        check_tensor("QuantizedTensor", "data", data)
        check_tensor("QuantizedTensor", "scale", scale)
        name = self.recipe.name
        self.data = _with_data_dtype(data, name)
        if data.ndim == 0 or data.shape[-1] == 0:
            raise ValueError(f"QuantizedTensor: data must be [..., K] with K positive, got shape {list(data.shape)}")
        if name in PACKED and data.ndim not in (2, 3):
            raise ValueError(
                f"QuantizedTensor: {name} data must be a weight, [G, N, K / 2] or [N, K / 2], got shape "
                f"{list(data.shape)}; flatten a checkpoint's [G, N, K / 32, 16] with flatten(-2)"
            )
        check_packed_columns("QuantizedTensor", "elements", self.shape, name)
        check_device("QuantizedTensor", "scale", scale, data.device)
        scale = scale.detach() if scale.requires_grad else scale
        self.scale = _with_scale_shape(_with_scale_dtype(scale, name), self.shape, name)

    @property
    def shape(self) -> torch.Size:
        """Counts elements, two of which share a byte of mxfp4 data."""
        name = self.recipe.name
        return element_shape(self.data, format_of(name, True)) if name in PACKED else self.data.shape

    @property
    def device(self) -> torch.device:
        return self.data.device

    def has_scale_of(self, is_weight: bool) -> bool:
        """Whether the scale's shape is that of a weight, or of an activation. It may be both."""
        return self.scale.shape == scale_shape(self.shape, format_of(self.recipe.name, is_weight))

    def to(self, device: torch.device | str | int) -> "QuantizedTensor":
        """Moves to `device`, into the strides that the kernels read fastest."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"QuantizedTensor.to: takes a device, got {device}; use dequantize({device})")
        device = torch.empty(0, device=device).device  # which gives "cuda" its index
        return self if device == self.device else copy_for_kernels(self, device)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Data times scale, of `shape`, in `dtype`."""
        format = stored_format(self)
        if format.is_mx and torch.compiler.is_compiling():
            return _ops.dequantize(self.data, self.scale, format.name, dtype)
        return dequantize(self.data, self.scale, format, dtype)

    def can_fold(self) -> bool:
        """Whether `fold()` is harmless: each block that is not all zeros has a scale within 2^8 of its row's largest.

        It waits for the GPU, so call it when loading.
        """
        self._check_is_mxfp8("can_fold")
        data, exponents = (torch.atleast_2d(each.view(torch.uint8)) for each in (self.data, self.scale))
        step = max(1, _ELEMENTS_AT_ONCE // data.shape[1:].numel()) if data.numel() else 1
        return all(map(_is_foldable, data.split(step), exponents.split(step)))

    def fold(self) -> "QuantizedTensor":
        """Turns mxfp8 into rowwise, under each row's largest block scale. Far smaller blocks lose bits."""
        self._check_is_mxfp8("fold")
        data, scale = _ops.fold(self.data, self.scale)
        return wrap(data, scale, replace(self.recipe, name="rowwise", rounding=None, fold=False))

    def _check_is_mxfp8(self, method: str) -> None:
        if self.recipe.name not in MX:
            raise ValueError(f"QuantizedTensor.{method}: needs an mxfp8 tensor, got {self.recipe.name}")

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


def sliced(tensor: QuantizedTensor, part: slice) -> QuantizedTensor:
    """Some of an activation's rows or slabs, or some of a weight's groups."""
    return wrap(tensor.data[part], tensor.scale[part] if tensor.scale.ndim else tensor.scale, tensor.recipe)


def stored_format(tensor: QuantizedTensor) -> Format:
    """Its recipe's format for activations, or for weights, as the shape of its scale says."""
    return format_of(tensor.recipe.name, not tensor.has_scale_of(False))


def copy_for_kernels(tensor: QuantizedTensor, device: torch.device) -> QuantizedTensor:
    """A copy on `device`, in the quantizers' strides."""
    copy = _ops.copy_quantized if torch.compiler.is_compiling() else copy_quantized
    data, scale = copy(tensor.data, tensor.scale, stored_format(tensor).name, device)
    return wrap(data, scale, tensor.recipe)


# Saved files name the class, so that name must not follow the module.
QuantizedTensor.__module__ = "grouped_fp8"
torch.serialization.add_safe_globals([QuantizedTensor])


def _flatten(tensor: QuantizedTensor) -> tuple[list[Any], tuple[Any, ...]]:
    return [tensor.data, tensor.scale], tuple(getattr(tensor.recipe, field) for field in _RECIPE_FIELDS)


def _flatten_with_keys(tensor: QuantizedTensor) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
    (data, scale), recipe = _flatten(tensor)
    return [(_pytree.GetAttrKey("data"), data), (_pytree.GetAttrKey("scale"), scale)], recipe


def _unflatten(leaves: Iterable[Any], recipe: Sequence[Any]) -> QuantizedTensor:
    data, scale = leaves
    return wrap(data, scale, Recipe(**dict(zip(_RECIPE_FIELDS, recipe, strict=True))))


# As a pytree it can be an input or an output of torch.export.
_pytree.register_pytree_node(
    QuantizedTensor,
    _flatten,
    _unflatten,
    serialized_type_name="grouped_fp8.QuantizedTensor",
    to_dumpable_context=list,
    from_dumpable_context=tuple,
    flatten_with_keys_fn=_flatten_with_keys,
)
