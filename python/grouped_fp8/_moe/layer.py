"""The expert layer, as steps over the operators.

With or without autograd, the same kernels multiply the same FP8 values. training.py has the layer's own backward pass,
which a callable activation cannot take.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _ops
from .._arguments import check_like
from .._formats.gates import activation_options
from .._formats.recipe import MX_WEIGHTS, PACKED, Recipe, stored_recipe
from .._linear.autograd import linear
from .._linear.cache import WeightCache, cached_weight
from .._linear.operands import Fp8, Operand, fp8_activation, fp8_transposed_weight, fp8_weight
from .._linear.projection import layout_of, projection
from .._ops.autograd import Tensors, check_out_is_not_recorded, guard_export, is_recorded, record, written
from .._tensors.tensor import QuantizedTensor, wrap
from .permute import permute, weighted_rows
from .rows import fp8_activated, multiply_used_rows
from .training import LayerStep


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
            if recipe.name in MX_WEIGHTS and torch.compiler.is_compiling():  # see _ops/inductor.py
                return out.copy_(_ops.moe_layer(*arguments, self.dtype))
            _ops.moe_layer_out(out, *arguments)
            return written(out)

        if self.is_fused and not weight_input and is_recorded(*inputs):
            groups = self.down.shape[0]
            offs, row_of_slot, slot_of_row = _ops.route(expert_ids, groups, expert_map)
            experts = groups if expert_map is None else max(groups, expert_map.shape[0])
            return self._recorded(x, None, expert_weights, (offs, None, row_of_slot, slot_of_row), experts)

        weights_in, weights_out = (expert_weights, None) if weight_input else (None, expert_weights)
        data, scale, offs, row_of_slot, slot_of_row = _ops.dispatch(
            *tokens, expert_ids, expert_map, weights_in, self.down.shape[0], recipe.name, recipe.rounding, recipe.fold
        )
        rows: Operand = wrap(data, scale, stored_recipe(recipe if isinstance(x, Tensor) else x.recipe, recipe.fold))
        if isinstance(x, Tensor) and is_recorded(x, weights_in, *self.ups):
            rows = permute(self.function, x, weights_in, row_of_slot, slot_of_row, to_rows=True)
        if self.is_fused and is_recorded(*inputs):
            results = self._recorded(rows, (data, scale), None, (offs, None, None, None))
        else:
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
        inputs = (rows, *self.ups, *self.up_biases, self.down, self.down_bias)
        if self.is_fused and is_recorded(row_weights, *inputs):
            return self._recorded(rows, None, row_weights, (offs, sizes, None, None))
        rows_fp8 = fp8_activation(rows, self.recipe, offs, sizes) if len(self.ups) > 1 else None
        y = self._down(self._up(rows, rows_fp8, offs, sizes), offs, sizes, out)
        if row_weights is not None:
            y = weighted_rows(self.function, y, row_weights, offs, sizes, in_place=out is not None)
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

    def _recorded(
        self, x: Operand, x_fp8: Fp8 | None, weights: Tensor | None, groups: Tensors, experts: int = 0
    ) -> Tensor:
        """The layer as one differentiable step. The router chose among `experts`, on all ranks together."""
        recipe, cache, ups = self.recipe, self.cache, self.ups
        plain = x if isinstance(x, Tensor) else x.dequantize() if is_recorded(*ups) else None
        if isinstance(x, QuantizedTensor):
            x_fp8 = fp8_activation(x, recipe, None, None)
        # Plain gate and up share a dgrad. The first holds their transpose.
        first, last, second = ups[0], ups[-1], None
        if len(ups) == 2 and isinstance(first, Tensor) and isinstance(last, Tensor) and recipe.name not in PACKED:
            second = last if first.dtype == last.dtype else None

        has_dx = plain is not None and plain.requires_grad
        has_down_dgrad = is_recorded(plain, weights, *ups, *self.up_biases)
        cached = [
            cached_weight(cache if is_needed else None, weight, recipe, fp8_transposed_weight, second_half)
            for weight, is_needed, second_half in [
                (self.down, has_down_dgrad, None),
                (first, has_dx, second),
                *((up, has_dx and second is None, None) for up in ups[1:]),
            ]
        ]
        described = [
            projection(weight, bias, recipe, cache, fp8)
            for weight, bias, fp8 in zip((self.down, *ups), (self.down_bias, *self.up_biases), cached, strict=True)
        ]
        step = LayerStep(
            self.function,
            [each for each, _ in described],
            activation_options(self.activation),
            self.dtype,
            x_layout=None if plain is None else layout_of(plain),
            inner=self.down.shape[2],
            shares_dgrad=second is not None,
            local_share=(self.down.shape[0], experts or self.down.shape[0]),
        )
        of_projections = [tensor for _, tensors in described for tensor in tensors]
        return record(step, plain, weights, *(x_fp8 or (None, None)), *groups, *of_projections)

    def _up(self, rows: Operand, rows_fp8: Fp8 | None, offs: Tensor | None, sizes: Tensor | None) -> Tensor:
        """A fused activation is not recorded here."""
        recipe, cache, parts = self.recipe, self.cache, list(zip(self.ups, self.up_biases, strict=True))
        if self.is_fused:
            a = rows_fp8 or fp8_activation(rows, recipe, offs, sizes)
            weights = [(*(cached_weight(cache, up, recipe) or fp8_weight(up, recipe)), bias) for up, bias in parts]
            return multiply_used_rows(a, weights, offs, sizes, recipe, self.dtype)
        halves = [
            linear(self.function, rows, up, offs, sizes, bias, recipe, self.dtype, cache, None, rows_fp8)
            for up, bias in parts
        ]
        return halves[0] if len(halves) == 1 else torch.cat(halves, -1)

    def _down(self, hidden: Tensor, offs: Tensor | None, sizes: Tensor | None, out: Tensor | None) -> Tensor:
        recipe = self.recipe
        activated: Operand
        if self.is_fused:
            data, scale = fp8_activated(hidden, activation_options(self.activation), recipe, offs, sizes)
            activated = wrap(data, scale, stored_recipe(recipe, recipe.fold))
        else:
            shape = (*hidden.shape[:-1], self.down.shape[2])
            activated = check_like(self.function, "activation's result", self.activation(hidden), shape, hidden.device)
            if out is not None:
                check_out_is_not_recorded(self.function, activated)
        return linear(
            self.function, activated, self.down, offs, sizes, self.down_bias, recipe, self.dtype, self.cache, out
        )
