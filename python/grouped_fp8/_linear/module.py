"""grouped_linear as a module."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._arguments import GroupList
from .._formats.recipe import FLOATS, RecipeLike, as_recipe, stored_recipe
from .._formats.storage import empty_quantized
from .._formats.table import format_of
from .._tensors.quantize import check_weight_shape, quantize_weight
from .._tensors.tensor import QuantizedTensor, check_packed_columns, copy_for_kernels, wrap
from .dense_mirror import DenseMirror, as_contiguous
from .frozen_weight import guard, unguarded
from .function import grouped_linear

_OTHER_HALF = {"weight": "weight_scale", "weight_scale": "weight"}


class GroupedLinear(nn.Module):
    """One linear layer for each group, with weight `[groups, out_features, in_features]`.

    State keys are `weight`, `weight_scale` (when frozen) and `bias`. Either state loads into either module,
    in one call or in pieces.
    `forward(x, offs=None, *, sizes=None)` takes its arguments as `grouped_linear` does.

    Args:
        groups, in_features, out_features: G, K and N.
        bias: whether to add a bias `[groups, out_features]`.
        recipe: how the weight and a plain input are quantized.
        device, dtype: of the parameters; bfloat16, float16 or float32.

    Example:
        >>> layer = g8.GroupedLinear(3, 128, 64, recipe="blockwise").freeze()
        >>> layer(torch.randn(10, 128), sizes=[4, 0, 6]).shape, layer.weight.dtype
        (torch.Size([10, 64]), torch.float8_e4m3fn)
    """

    weight: Tensor
    weight_scale: Tensor | None
    bias: Tensor | None
    # A quantized weight or its scale, under its key, while the other has yet to be loaded.
    _half: tuple[str, Tensor] | None = None

    def __init__(
        self,
        groups: int,
        in_features: int,
        out_features: int,
        bias: bool = False,
        recipe: RecipeLike = "rowwise",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_weight_shape("GroupedLinear", "the weight", (groups, out_features, in_features))
        self.groups, self.in_features, self.out_features = groups, in_features, out_features
        self.recipe = as_recipe("GroupedLinear", recipe)
        check_packed_columns("GroupedLinear", "a weight", (groups, out_features, in_features), self.recipe.name)
        # A folding module keeps its frozen weight folded, so that no call has to.
        self._frozen_recipe = stored_recipe(self.recipe, self.recipe.fold, is_weight=True)
        self.weight = nn.Parameter(torch.empty(groups, out_features, in_features, device=device, dtype=dtype))
        self.register_buffer("weight_scale", None)
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(groups, out_features)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As `torch.nn.Linear` does."""
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -(self.in_features**-0.5), self.in_features**-0.5)

    def forward(
        self, x: Tensor | QuantizedTensor, offs: GroupList | None = None, *, sizes: GroupList | None = None
    ) -> Tensor:
        return grouped_linear(x, self.operand(), offs, sizes=sizes, bias=self.bias, recipe=self.recipe)

    def operand(self) -> Tensor | QuantizedTensor:
        """The weight, trainable or frozen, as `grouped_linear` and `moe` take it."""
        if self._half is not None:
            raise RuntimeError(
                f"GroupedLinear: load_state_dict was given a quantized {self._half[0]} without its "
                f"{_OTHER_HALF[self._half[0]]}; load that too, or a whole weight"
            )
        weight, scale = self.weight, self.weight_scale
        return weight if scale is None else wrap(unguarded(weight), scale, self._frozen_recipe)

    def freeze(self) -> "GroupedLinear":
        """Swaps the weight for quantized data and scales, which later dtype casts leave alone."""
        if self.weight_scale is None:
            if getattr(self, "_is_fsdp_managed_module", False):
                raise ValueError("GroupedLinear.freeze: FSDP already manages this module; freeze before sharding")
            if self.weight.is_meta and hasattr(self, "_hf_hook"):
                raise ValueError("GroupedLinear.freeze: the weight is offloaded; freeze before offloading")
            frozen = self._quantized(self.weight)
            del self.weight
            self.register_buffer("weight", guard(frozen.data))
            self.weight_scale = frozen.scale
        return self

    def extra_repr(self) -> str:
        return (
            f"groups={self.groups}, in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, recipe={self.recipe.name}, frozen={self.weight_scale is not None}"
        )

    def _quantized(self, weight: Tensor) -> QuantizedTensor:
        quantized = quantize_weight(weight, self.recipe)
        return quantized.fold() if self.recipe.fold else quantized

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "GroupedLinear":
        if self.weight_scale is None:
            return super()._apply(fn, recurse)
        data, scale = self.weight, self.weight_scale
        self._buffers.update(weight=None, weight_scale=None)
        try:
            super()._apply(fn, recurse)
            # As integers they follow a move, but not a cast.
            is_mx = format_of(self._frozen_recipe.name, True).is_mx
            as_integers = data.view(torch.uint8), scale.view(torch.uint8 if is_mx else torch.int32)
            moved = [fn(tensor) for tensor in as_integers]
            if moved[0].device != data.device:
                frozen = copy_for_kernels(
                    wrap(moved[0].view(data.dtype), moved[1].view(scale.dtype), self._frozen_recipe), moved[0].device
                )
                data, scale = frozen.data, frozen.scale
        finally:
            self._buffers.update(weight=guard(data), weight_scale=scale)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        guard(self._buffers.get("weight"))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.weight_scale is not None and not keep_vars:
            for name in _OTHER_HALF:
                destination[prefix + name] = as_contiguous(destination[prefix + name])

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """As any module's. With `strict=False`, a quantized weight and its scale may come in separate calls."""
        if strict and "weight" in state_dict and "weight_scale" not in state_dict and _is_data(state_dict["weight"]):
            raise RuntimeError(
                "GroupedLinear.load_state_dict: an FP8 or FP4 weight needs its weight_scale; pass strict=False to "
                "load that in another call"
            )
        return super().load_state_dict(state_dict, strict, assign)

    def _checked(self, weight: Tensor | None, scale: Tensor | None) -> QuantizedTensor:
        """A state's quantized weight. Given one half, it checks that against a stand-in for the other."""
        data, own_scale = self._empty_frozen()
        if weight is not None and weight.shape != data.shape:
            raise ValueError(f"a quantized weight must have shape {list(data.shape)}, got {list(weight.shape)}")
        if weight is None or scale is None:
            weight = data if weight is None else torch.empty_like(weight, device="meta")
            scale = own_scale if scale is None else scale
        is_mx = scale.dtype not in FLOATS  # a folding module takes a state from before folding too
        scale = scale.to(weight.device, scale.dtype if is_mx else torch.float32)
        quantized = QuantizedTensor(weight, scale, self.recipe if is_mx else self._frozen_recipe)
        if self.weight_scale is not None and not quantized.has_scale_of(True):
            raise ValueError(f"its scale must have shape {list(own_scale.shape)}, got {list(scale.shape)}")
        return quantized

    def _empty_frozen(self) -> tuple[Tensor, Tensor]:
        """The shapes, dtypes and strides of the frozen data and scale."""
        shape = self.groups, self.out_features, self.in_features
        return empty_quantized(shape, format_of(self._frozen_recipe.name, True), torch.device("meta"))

    def _as_own_state(self, weight: Tensor, scale: Tensor | None, assign: bool) -> dict[str, Tensor]:
        if scale is None:
            if weight.shape != (shape := (self.groups, self.out_features, self.in_features)):
                raise ValueError(f"a plain weight must have shape {list(shape)}, got {list(weight.shape)}")
            quantized = self._quantized(weight)
        else:
            quantized = self._checked(weight, scale)
            quantized = quantized.fold() if quantized.recipe.fold else quantized
        if self.weight_scale is None:
            return {"weight": quantized.dequantize(self.weight.dtype)}
        pairs = zip((quantized.data, quantized.scale), self._empty_frozen(), strict=True)
        if assign and any(given.stride() != own.stride() or isinstance(given, DenseMirror) for given, own in pairs):
            quantized = copy_for_kernels(quantized, quantized.device)
        return {"weight": quantized.data.detach(), "weight_scale": quantized.scale}

    def _convert_state(self, state: dict[str, Any], prefix: str, assign: bool) -> str | None:
        """Rewrites `state` for torch to copy or assign. If it keeps a half back instead, it returns that one's name."""
        given = {name: state.pop(prefix + name) for name in _OTHER_HALF if prefix + name in state}
        if not given:
            return None
        if len(given) == 1 and ("weight_scale" in given or _is_data(given["weight"])):
            ((name, half),) = given.items()
            if self._half is None or self._half[0] == name:
                self._checked(given.get("weight"), given.get("weight_scale"))
                self._half = name, half.detach().clone()  # the loader may reuse its memory
                return name
            given[self._half[0]] = self._half[1]
        if len(given) == 2 or self.weight_scale is not None:
            given = self._as_own_state(given["weight"], given.get("weight_scale"), assign)
        state.update({prefix + name: value for name, value in given.items()})
        self._half = None
        return None

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        metadata, _, missing, _, errors = rest
        try:
            kept = self._convert_state(state, prefix, metadata.get("assign_to_params_buffers", False))
        except (TypeError, ValueError) as error:
            errors.append(f"{prefix}weight does not fit a {self.recipe.name} GroupedLinear: {error}")
            return
        super()._load_from_state_dict(state, prefix, *rest)
        guard(self._buffers.get("weight"))
        if kept is not None:
            halves = [prefix + name for name in _OTHER_HALF]
            missing[:] = [*(key for key in missing if key not in halves), prefix + _OTHER_HALF[kept]]


def _is_data(weight: Tensor) -> bool:
    """Whether it is FP8 or FP4, and so means nothing without scales."""
    return weight.element_size() == 1
