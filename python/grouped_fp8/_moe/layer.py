"""The expert layer, as steps over the operators.

There is one forward pass. The GEMMs always read what the fused quantizers wrote. When autograd records, the plain
values that those stand for are computed as well, but only gradients are made from them.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _ops
from .._arguments import check_like
from .._formats.gates import activation_options, as_function
from .._formats.recipe import MX, Recipe, stored_recipe
from .._formats.tensor import QuantizedTensor, wrap
from .._linear.autograd import linear
from .._linear.cache import WeightCache, cached_weight
from .._linear.operands import Fp8, Operand, fp8_activation, fp8_weight
from .._ops.autograd import check_out_is_not_recorded, guard_export, is_recorded, written
from .permute import permute


@dataclass
class Layer:
    """Checked weights and options. `ups` is one weight, or gate and up; `up_biases` has an entry for each."""

    function: str
    ups: tuple[Operand, ...]
    up_biases: tuple[Tensor | None, ...]
    down: Operand
    down_bias: Tensor | None
    activation: Any
    is_fused: bool  # whether the quantizer applies the activation
    recipe: Recipe
    dtype: torch.dtype
    cache: WeightCache | None

    def on_tokens(
        self,
        x: Operand,
        expert_ids: Tensor,
        expert_weights: Tensor,
        expert_map: Tensor | None,
        weight_input: bool,
        out: Tensor | None,
    ) -> Tensor:
        """Routes each token to its experts, and sums their results."""
        recipe = self.recipe
        if weight_input and isinstance(x, QuantizedTensor):
            x = x.dequantize()
        tokens = (x, None) if isinstance(x, Tensor) else fp8_activation(x, recipe, None, None)
        inputs = (x, expert_weights, *self.ups, *self.up_biases, self.down, self.down_bias)
        if self.is_fused and len(self.ups) == 1 and not is_recorded(*inputs):
            arguments = (*tokens, expert_ids, expert_weights, expert_map, weight_input, *self._operator_arguments())
            if out is None:
                return guard_export(self.function, _ops.moe_layer(*arguments, self.dtype), *inputs)
            if recipe.name in MX and torch.compiler.is_compiling():  # see _ops/inductor.py
                return out.copy_(_ops.moe_layer(*arguments, self.dtype))
            _ops.moe_layer_out(out, *arguments)
            return written(out)

        weights_in, weights_out = (expert_weights, None) if weight_input else (None, expert_weights)
        data, scale, offs, row_of_slot, slot_of_row = _ops.dispatch(
            *tokens, expert_ids, expert_map, weights_in, self.down.shape[0], recipe.name, recipe.rounding, recipe.fold
        )
        rows: Operand = wrap(data, scale, stored_recipe(recipe if isinstance(x, Tensor) else x.recipe, recipe.fold))
        if isinstance(x, Tensor) and is_recorded(x, weights_in, *self.ups):
            rows = permute(self.function, x, weights_in, row_of_slot, slot_of_row, to_rows=True)
        hidden = self._up(rows, (data, scale), offs, None)
        del rows, data, scale
        results = self._down(hidden, offs, None, None)
        del hidden
        if out is not None:
            check_out_is_not_recorded(self.function, results)  # a callable may have parameters
            _ops.gather_sum_out(out, results, row_of_slot, weights_out)
            return written(out)
        y = permute(self.function, results, weights_out, row_of_slot, slot_of_row, to_rows=False)
        return guard_export(self.function, y, *inputs)

    def on_rows(
        self, rows: Operand, offs: Tensor | None, sizes: Tensor | None, row_weights: Tensor | None, out: Tensor | None
    ) -> Tensor:
        """Runs rows that are sorted by expert already."""
        rows_fp8 = fp8_activation(rows, self.recipe, offs, sizes) if len(self.ups) > 1 else None
        y = self._down(self._up(rows, rows_fp8, offs, sizes), offs, sizes, out)
        if row_weights is not None:
            y = self._weighted(y, row_weights, offs, sizes, in_place=out is not None)
        inputs = (rows, *self.ups, *self.up_biases, self.down, self.down_bias)
        return y if out is not None else guard_export(self.function, y, *inputs)

    def _operator_arguments(self) -> tuple[object, ...]:
        """Those of `_moe` from `w_up` to `up_bias`."""
        recipe, cache, up, down = self.recipe, self.cache, self.ups[0], self.down
        up_data, up_scale = cached_weight(cache, up, recipe) or fp8_weight(up, recipe)
        down_data, down_scale = cached_weight(cache, down, recipe) or fp8_weight(down, recipe)
        weights = (up_data, up_scale, self.up_biases[0], down_data, down_scale, self.down_bias)
        return (
            *weights,
            recipe.name,
            recipe.rounding,
            recipe.fold,
            recipe.fast_accum,
            *activation_options(self.activation),
        )

    def _up(self, rows: Operand, rows_fp8: Fp8 | None, offs: Tensor | None, sizes: Tensor | None) -> Tensor:
        def project(index: int, out: Tensor | None) -> Tensor:
            arguments = (self.ups[index], offs, sizes, self.up_biases[index], self.recipe, self.dtype, self.cache)
            return linear(self.function, rows, *arguments, out, rows_fp8)

        count, width = len(self.ups), self.ups[0].shape[1]
        if not self.is_fused or is_recorded(rows, *self.ups, *self.up_biases, self.down):
            return project(0, None) if count == 1 else torch.cat([project(0, None), project(1, None)], -1)
        # Only the quantizer reads this, so rows outside the groups need no zeros.
        hidden = torch.empty(*rows.shape[:-1], count * width, dtype=self.dtype, device=rows.device)
        for index in range(count):
            project(index, hidden if count == 1 else hidden[..., index * width : (index + 1) * width])
        return hidden

    def _down(self, hidden: Tensor, offs: Tensor | None, sizes: Tensor | None, out: Tensor | None) -> Tensor:
        recipe, fp8 = self.recipe, None
        activated: Operand
        if self.is_fused:
            name, *gate = activation_options(self.activation)
            fp8 = _ops.quantize(hidden, recipe.name, name, recipe.rounding, recipe.fold, None, None, offs, sizes, *gate)
            activated = wrap(fp8[0], fp8[1], stored_recipe(recipe, recipe.fold))
            if is_recorded(hidden, self.down):
                # The quantizer works in float32, where a product can pass float16's range.
                activated = as_function(self.activation)(hidden.float() if hidden.dtype == torch.float16 else hidden)
        else:
            shape = (*hidden.shape[:-1], self.down.shape[2])
            activated = check_like(self.function, "activation's result", self.activation(hidden), shape, hidden.device)
            if out is not None:
                check_out_is_not_recorded(self.function, activated)
        return linear(
            self.function, activated, self.down, offs, sizes, self.down_bias, recipe, self.dtype, self.cache, out, fp8
        )

    def _weighted(
        self, y: Tensor, row_weights: Tensor, offs: Tensor | None, sizes: Tensor | None, in_place: bool
    ) -> Tensor:
        """Each row of y times its weight, in float32. Weights outside the groups may hold anything."""
        position = torch.arange(y.shape[-2], device=y.device)
        if offs is not None:
            row_weights = row_weights.where(position < offs[-1], 1)
        elif sizes is not None:
            row_weights = row_weights.where(position < (sizes[:, None] if y.ndim == 3 else sizes.sum()), 1)
        if in_place:
            return y.mul_(row_weights.float()[..., None])
        own_row = torch.arange(row_weights.numel(), dtype=torch.int32, device=y.device)
        rows, weights = y.flatten(0, -2), row_weights.reshape(-1, 1)
        return permute(self.function, rows, weights, own_row[:, None], own_row, to_rows=False).view(y.shape)
