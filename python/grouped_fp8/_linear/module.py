"""grouped_linear as a module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._arguments import GroupList
from .._formats.recipe import FLOATS, RecipeLike, as_recipe, stored_recipe
from .._formats.table import format_of
from .._tensors.quantize import check_weight_shape, quantize_weight
from .._tensors.tensor import QuantizedTensor, check_packed_columns, copy_for_kernels, wrap
from .function import grouped_linear


class GroupedLinear(nn.Module):
    """One linear layer for each group, with weight `[groups, out_features, in_features]`.

    State keys are `weight`, `weight_scale` (when frozen) and `bias`. Either state loads into either module.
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
        return self.weight if self.weight_scale is None else wrap(self.weight, self.weight_scale, self._frozen_recipe)

    def freeze(self) -> "GroupedLinear":
        """Swaps the weight for quantized data and scales, which later dtype casts leave alone."""
        if self.weight_scale is None:
            frozen = self._quantized(self.weight)
            del self.weight
            self.register_buffer("weight", frozen.data)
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
            self._buffers.update(weight=data, weight_scale=scale)
        return self

    def _as_own_state(self, weight: Tensor, scale: Tensor | None) -> dict[str, Tensor]:
        if scale is None and weight.element_size() == 1:
            raise ValueError("an FP8 or FP4 weight needs its weight_scale")
        if scale is None and self.weight_scale is None:
            return {"weight": weight}
        if scale is None:
            quantized = self._quantized(weight)
        else:
            is_mx = scale.dtype not in FLOATS  # a folding module takes a state from before folding too
            quantized = QuantizedTensor(weight, scale, self.recipe if is_mx else self._frozen_recipe)
            quantized = quantized.fold() if is_mx and self.recipe.fold else quantized
        if self.weight_scale is None:
            return {"weight": quantized.dequantize(self.weight.dtype)}
        return {"weight": quantized.data, "weight_scale": quantized.scale}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if prefix + "weight" in state:
            try:
                own = self._as_own_state(state[prefix + "weight"], state.pop(prefix + "weight_scale", None))
            except (TypeError, ValueError) as error:
                rest[-1].append(f"{prefix}weight does not fit a {self.recipe.name} GroupedLinear: {error}")
                return
            state.update({prefix + key: value for key, value in own.items()})
        super()._load_from_state_dict(state, prefix, *rest)
