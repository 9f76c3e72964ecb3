"""A whole layer of experts: route, activate, multiply and combine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _ops
from .._arguments import check_beside, check_device, check_float, check_tensor
from .._formats.gates import ACTIVATIONS, is_gated
from .._formats.quantize import check_weight_shape
from .._formats.recipe import Recipe
from .._linear.function import grouped_linear
from .._linear.operands import Operand, check_recipe, choose_recipe, data_of, fp8_weight, needs_grad
from .._portable.moe import token_of_row

_NAME = "moe"
Activation = str | Callable[[Tensor], Tensor]


def _carry(source: Tensor, weights: Tensor | None, row_of_slot: Tensor, slot_of_row: Tensor, to_rows: bool) -> Tensor:
    if to_rows:
        return _ops.gather_sum(source, *token_of_row(slot_of_row, row_of_slot.shape[1], weights))
    return _ops.gather_sum(source, row_of_slot, weights)


class _Carry(torch.autograd.Function):
    """Copies tokens to their rows, or sums rows into their tokens. Each is the other's gradient."""

    @staticmethod
    def forward(
        ctx: Any, source: Tensor, weights: Tensor | None, row_of_slot: Tensor, slot_of_row: Tensor, to_rows: bool
    ) -> Tensor:
        ctx.to_rows = to_rows
        ctx.save_for_backward(source if ctx.needs_input_grad[1] else None, weights, row_of_slot, slot_of_row)
        return _carry(source, weights, row_of_slot, slot_of_row, to_rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("moe: has no second derivative, so create_graph=True is not supported")
        source, weights, row_of_slot, slot_of_row = ctx.saved_tensors
        source_grad = weights_grad = None
        if ctx.needs_input_grad[0]:
            source_grad = _carry(grad, weights, row_of_slot, slot_of_row, not ctx.to_rows)
        if source is not None:
            rows, tokens = (grad, source) if ctx.to_rows else (source, grad)
            weights_grad = _ops.gather_dot(rows, row_of_slot, tokens).to(weights.dtype)
        return source_grad, weights_grad, None, None, None


def _carried(source: Tensor, weights: Tensor | None, row_of_slot: Tensor, slot_of_row: Tensor, to_rows: bool) -> Tensor:
    carry = _Carry.apply if needs_grad(source, weights) else _carry
    return carry(source, weights, row_of_slot, slot_of_row, to_rows)


@dataclass
class Experts:
    """Checked weights. A checkpoint that scales gate and up apart may give two `ups`, with no bias."""

    ups: Sequence[Operand]
    down: Operand
    bias_up: Tensor | None
    bias_down: Tensor | None
    activation: Activation
    recipe: Recipe

    def __call__(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor, weight_input: bool) -> Tensor:
        recipe, activation = self.recipe, self.activation
        is_recorded = needs_grad(x, expert_weights, self.down, self.bias_up, self.bias_down, *self.ups)
        if is_recorded or len(self.ups) > 1 or not isinstance(activation, str):
            return self._step_by_step(x, expert_ids, expert_weights, weight_input)
        up, down = (*fp8_weight(self.ups[0], recipe), self.bias_up), (*fp8_weight(self.down, recipe), self.bias_down)
        options = (recipe.name, recipe.rounding, recipe.fold, recipe.fast_accum, activation, None, 1.0, None, 0.0)
        return _ops.moe_layer(x, None, expert_ids, expert_weights, None, weight_input, *up, *down, *options, x.dtype)

    def _step_by_step(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor, weight_input: bool) -> Tensor:
        offs, row_of_slot, slot_of_row = _ops.route(expert_ids, self.down.shape[0])
        weights_in, weights_out = (expert_weights, None) if weight_input else (None, expert_weights)

        def linear(rows: Tensor, weight: Operand, bias: Tensor | None) -> Tensor:
            return grouped_linear(rows, weight, offs, bias=bias, recipe=self.recipe, out_dtype=x.dtype)

        rows = _carried(x, weights_in, row_of_slot, slot_of_row, True)
        if len(self.ups) == 1:
            rows = linear(rows, self.ups[0], self.bias_up)
        else:
            rows = torch.cat([linear(rows, half, None) for half in self.ups], 1)
        rows = ACTIVATIONS[self.activation](rows) if isinstance(self.activation, str) else self.activation(rows)
        check_beside(_NAME, "activation's result", rows, (slot_of_row.shape[0], self.down.shape[2]), x.device)
        return _carried(linear(rows, self.down, self.bias_down), weights_out, row_of_slot, slot_of_row, False)


def check_routing(x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> None:
    check_tensor(_NAME, "x", x)
    check_float(_NAME, "x", x.dtype)
    if x.ndim != 2:
        raise ValueError(f"{_NAME}: x must be [T, H], got shape {list(x.shape)}; flatten its leading dimensions")
    check_tensor(_NAME, "expert_ids", expert_ids)
    check_device(_NAME, "expert_ids", expert_ids, x.device)
    if expert_ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{_NAME}: expert_ids must be int32 or int64, got {expert_ids.dtype}")
    if expert_ids.ndim != 2 or expert_ids.shape[0] != x.shape[0]:
        raise ValueError(
            f"{_NAME}: expert_ids must be [T, k] with T = {x.shape[0]}, got shape {list(expert_ids.shape)}"
        )
    check_beside(_NAME, "expert_weights", expert_weights, expert_ids.shape, x.device)


def _check_weights(x: Tensor, w_up: Operand, w_down: Operand, activation: Activation) -> None:
    if not callable(activation) and (not isinstance(activation, str) or activation not in ACTIVATIONS):
        raise ValueError(f"{_NAME}: activation must be a callable or one of {tuple(ACTIVATIONS)}, got {activation!r}")
    for name, weight in (("w_up", w_up), ("w_down", w_down)):
        data = data_of(_NAME, name, weight)
        check_device(_NAME, name, data, x.device)
        if data.ndim != 3:
            raise ValueError(f"{_NAME}: {name} must be [G, N, K], got shape {list(data.shape)}")
        check_weight_shape(_NAME, name, data.shape)
    (groups, width, hidden), inner = w_up.shape, w_down.shape[2]
    if hidden != x.shape[1] or w_down.shape[:2] != (groups, hidden):
        raise ValueError(
            f"{_NAME}: with H = {x.shape[1]}, w_up must be [G, width, H] and w_down [G, H, I], got shapes "
            f"{list(w_up.shape)} and {list(w_down.shape)}"
        )
    if isinstance(activation, str) and width != (needed := 2 * inner if is_gated(activation) else inner):
        raise ValueError(f"{_NAME}: under {activation} with I = {inner}, w_up needs {needed} rows a group, got {width}")


def moe(
    x: Tensor,
    w_up: Operand,
    w_down: Operand,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: Activation = "swiglu",
    recipe: Recipe | str | None = None,
    bias_up: Tensor | None = None,
    bias_down: Tensor | None = None,
    weight_input: bool = False,
) -> Tensor:
    """The weighted sum of each token's experts, `[T, H]` in `x`'s dtype.

    `x` is `[T, H]`, `w_up` `[G, 2I, H]` (`[G, I, H]` if the activation has no gate), `w_down` `[G, H, I]`, and
    ids and weights `[T, k]`. An id outside `[0, G)` contributes nothing. `activation` is one of `quantize`'s, or a
    callable on `[T * k, width]`. `weight_input` applies the routing weight before the expert, as Llama4 does.
    Differentiable in `x`, plain weights, the biases and `expert_weights`.
    """
    check_routing(x, expert_ids, expert_weights)
    _check_weights(x, w_up, w_down, activation)
    recipe = choose_recipe(_NAME, recipe, w_up, w_down)
    for name, weight, bias in (("up", w_up, bias_up), ("down", w_down, bias_down)):
        check_recipe(_NAME, f"w_{name}", weight, recipe, True)
        if bias is not None:
            check_beside(_NAME, f"bias_{name}", bias, weight.shape[:2], x.device)
    return Experts((w_up,), w_down, bias_up, bias_down, activation, recipe)(x, expert_ids, expert_weights, weight_input)
