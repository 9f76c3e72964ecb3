"""The expert layer as one differentiable step. docs/training.md says what its backward pass computes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _ops
from .._backends.portable.activation import GATE_BLOCK, ActivationGradients
from .._formats.gates import ActivationOptions
from .._formats.recipe import Recipe
from .._formats.table import PER_ROW, format_of
from .._linear.operands import fp8_activation, fp8_both_ways, row_count, transposed_length
from .._linear.projection import INPUTS, SAVED, Layout, Projection
from .._ops.autograd import Tensors
from .permute import weighted_rows
from .rows import Rows, find_rows, fp8_activated

_FIRST_PROJECTION = 8  # among the inputs


class _Wanted:
    """Which gradients are asked for, and which steps those need."""

    def __init__(self, wanted: Sequence[bool]) -> None:
        self.x, self.routing_weights = wanted[:2]
        self.down, *self.ups = wanted[_FIRST_PROJECTION::INPUTS]
        self.down_bias, *self.up_biases = wanted[_FIRST_PROJECTION + 1 :: INPUTS]
        self.up, self.up_bias = any(self.ups), any(self.up_biases)
        self.down_dgrad = self.x or self.up or self.up_bias or self.routing_weights
        self.hidden = self.down_dgrad or self.down


class _HiddenGradients(NamedTuple):
    """What the activation's backward leaves. Rows that carry scales come with their exponents, not yet transposed."""

    for_dgrads: Sequence[Tensors]  # dh
    for_wgrad: Tensors  # dh
    activated: Tensors  # for down's wgrad; one tensor if it is plain
    dots: Tensor  # the routing weights' gradient, without down's bias
    bias_grads: dict[int, Tensor | None]  # by up projection


def _runs(tensors: Tensors, length: int) -> list[Tensors]:
    return [tensors[first : first + length] for first in range(0, len(tensors), length)]


@dataclass
class LayerStep:
    """Its inputs are a plain x, the routing weights, any FP8 form of x that was made earlier, offs, sizes, row_of_slot,
    slot_of_row, and those of each projection: down, and then up, or gate and up.

    A plain x serves only the gradients if there is an FP8 form, and may be None if they do not need it.
    """

    name: str
    projections: Sequence[Projection]
    activation: ActivationOptions
    dtype: torch.dtype
    x_layout: Layout | None
    inner: int  # features of an expert
    shares_dgrad: bool  # gate and up have one transposed weight
    local_share: tuple[int, int]  # of the router's experts, as a fraction

    @property
    def recipe(self) -> Recipe:
        return self.projections[0].recipe

    @property
    def has_blocks(self) -> bool:
        return format_of(self.recipe.name, False, self.recipe.fold).has_blocks

    @property
    def carries_scales(self) -> bool:
        """Whether wgrad reads rows that are quantized once, each pair's scales being carried by one of the two."""
        return not self.has_blocks and not self.recipe.wgrad_bf16

    @property
    def has_one_dgrad(self) -> bool:
        return len(self.projections) == 2 or self.shares_dgrad

    @property
    def gradient_recipe(self) -> Recipe:
        """A token's gradient has a scale of its own, even under a tensorwise recipe."""
        recipe = self.recipe
        return recipe if self.has_blocks or recipe.fold else Recipe("rowwise", fast_accum=recipe.fast_accum)

    def forward(self, inputs: Tensors, wanted: Sequence[bool]) -> tuple[Tensor, Tensors]:
        x, weights, ready, ready_scale, offs, sizes, row_of_slot, slot_of_row = inputs[:_FIRST_PROJECTION]
        of_down, *of_ups = _runs(inputs[_FIRST_PROJECTION:], INPUTS)
        recipe, wants = self.recipe, _Wanted(wanted)
        tokens = (x, None) if ready is None else (ready, ready_scale)
        rows = find_rows(tokens[0], offs, sizes, row_of_slot, slot_of_row, recipe)

        # A tensorwise GEMM cannot read the rowwise copy that wgrad does.
        shares_fp8 = ready is None and (self.has_blocks or format_of(recipe.name, False, recipe.fold) is PER_ROW)
        fp8, for_wgrad = self._prepare(x, rows, shares_fp8) if wants.up else (None, (None, None))
        if wants.up and for_wgrad[1] is None:
            # A copy, since a residual connection may go on to change x.
            for_wgrad = (x.to(torch.bfloat16 if recipe.wgrad_bf16 else x.dtype, copy=True), None)
        prepared = [up.forward_weight(own, wants.x) for up, own in zip(self.projections[1:], of_ups, strict=True)]
        ups = [(*weight, own[1]) for (weight, _), own in zip(prepared, of_ups, strict=True)]
        for_dgrads = [tensor for _, saved in prepared for tensor in saved]
        hidden = rows.multiply(tokens, fp8, ups, recipe, self.dtype, self.local_share)
        del fp8, prepared, ups

        activated = fp8_activated(hidden, self.activation, recipe, offs, sizes)
        down, for_dgrad = self.projections[0].forward_weight(of_down, wants.down_dgrad)
        y = rows.multiply_back(activated, (*down, of_down[1]), recipe, self.dtype, weights)
        if row_of_slot is None and weights is not None:
            y = weighted_rows(self.name, y, weights, offs, sizes, in_place=False)
        of_rows = (offs, sizes, row_of_slot, slot_of_row, rows.token_of_row, rows.extents)
        own = (hidden if wants.hidden else None, weights, of_down[1] if wants.routing_weights else None, *for_wgrad)
        return y, (*of_rows, *own, *for_dgrad, *for_dgrads)

    def backward(self, grad: Tensor, saved: list[Any], wanted: Sequence[bool]) -> Tensors:
        rows, wants = Rows(*saved[:6]), _Wanted(wanted)
        hidden, weights, down_bias, *x = saved[6:11]
        for_dgrad, *for_dgrads = _runs(saved[11:], SAVED)
        saved.clear()
        (down, *ups), recipe, extents, count = self.projections, self.recipe, rows.extents, rows.count(grad)
        gradients: list[Any] = [None] * len(wanted)
        down_at, *ups_at = range(_FIRST_PROJECTION, len(wanted), INPUTS)
        if wants.down_bias:
            gradients[down_at + 1] = down.bias_grad(rows.gather(grad, weights), extents)
        if not wants.hidden:
            return gradients

        # The routing weights come in after this product, so that their own gradient can be made from it.
        dy_fp8, dy = self._prepare(grad, rows, wants.down_dgrad) if wants.down else (None, (None, None))
        if wants.down_dgrad:
            weight = [(*down.dgrad_weight(grad, for_dgrad), None)]
            da = rows.multiply((grad, None), dy_fp8, weight, self.gradient_recipe, torch.bfloat16, self.local_share)
            del weight, dy_fp8
        else:
            da = hidden.new_zeros(self.inner, dtype=torch.bfloat16).expand(*hidden.shape[:-1], -1)

        if self._fuses_gate(hidden, wants):
            step = self._gate_gradients(hidden, da, weights, rows, wants)
            del da, hidden
        else:
            results = self._differentiate(hidden, da, weights, (x[1], dy[1]), rows, wants)
            del da, hidden
            step = self._for_gemms(results, rows, wants)
            del results
        if wants.routing_weights:
            gradients[1] = self._finish_weights_grad(step.dots, grad, down_bias, rows).to(weights.dtype)
        for index, bias_grad in step.bias_grads.items():
            gradients[ups_at[index] + 1] = bias_grad
        dh_for_dgrads, dh_for_wgrad, activated = step.for_dgrads, step.for_wgrad, step.activated
        del step

        # Dgrad goes before the weights' gradients are allocated, which keeps the peak of memory low.
        if wants.x:
            gradients[0] = self._dgrad(grad, rows, dh_for_dgrads, for_dgrads)
        del dh_for_dgrads
        if wants.up and self.carries_scales:
            dh_for_wgrad = rows.transpose(dh_for_wgrad[0], recipe, dh_for_wgrad[1])

        if wants.down:
            activated = self._activated_for_wgrad(activated, rows)
            gradients[down_at] = down.wgrad(self._for_wgrad(dy, rows), activated, extents, count)
            del dy, activated
        x_for_wgrad = self._for_wgrad(x, rows) if wants.up else []
        for index, up in enumerate(ups):
            if wants.ups[index]:
                own = self._half_for_wgrad(dh_for_wgrad, index)
                gradients[ups_at[index]] = up.wgrad(own, x_for_wgrad, extents, count)
        return gradients

    def _fuses_gate(self, hidden: Tensor, wants: _Wanted) -> bool:
        """Whether one kernel makes all the blockwise operands. It keeps no plain dh, which a bias would need."""
        recipe = self.recipe
        is_gate_of_blocks = hidden.shape[-1] == 2 * self.inner and self.inner % GATE_BLOCK == 0
        is_built = recipe.name == "blockwise" and not recipe.wgrad_bf16 and hidden.dtype == torch.bfloat16
        return is_built and is_gate_of_blocks and self.has_one_dgrad and wants.up and wants.down and not wants.up_bias

    def _gate_gradients(
        self, hidden: Tensor, da: Tensor, weights: Tensor | None, rows: Rows, wants: _Wanted
    ) -> _HiddenGradients:
        length = transposed_length(row_count(hidden), rows.extents, self.recipe)
        *fp8, dots = _ops.gate_backward_blockwise(
            hidden, da, rows.extents, weights, rows.slot_of_row, length, wants.x, *self.activation
        )
        dots = dots if weights is None else dots.sum(0).view(weights.shape)
        return _HiddenGradients([fp8[:2]], fp8[2:4], fp8[4:], dots, {})

    def _differentiate(
        self, hidden: Tensor, da: Tensor, weights: Tensor | None, scales: Tensors, rows: Rows, wants: _Wanted
    ) -> ActivationGradients:
        """`scales` are those of x and dy."""
        carried = scales if self.carries_scales else (None, None)
        with_fp8 = carried[0] is not None or (wants.x and not self.has_blocks)
        with_plain = wants.up_bias or (wants.x and self.has_blocks) or (wants.up and not self.carries_scales)
        options = (rows.slot_of_row, rows.fp8_row_of_row, *carried, with_fp8, with_plain, wants.down, *self.activation)
        return ActivationGradients(*_ops.activation_backward(hidden, da, rows.offs, rows.sizes, weights, *options))

    def _for_gemms(self, results: ActivationGradients, rows: Rows, wants: _Wanted) -> _HiddenGradients:
        recipe, ups, dh = self.recipe, self.projections[1:], results.plain
        bias_grads = {
            index: up.bias_grad(dh.chunk(len(ups), -1)[index], rows.extents)
            for index, up in enumerate(ups)
            if wants.up_biases[index]
        }
        fp8: Tensors = results.data, results.scale
        for_wgrad: Tensors = [dh] if recipe.wgrad_bf16 else [results.data, results.exponents]
        if self.has_blocks and wants.up and not recipe.wgrad_bf16:
            fp8, for_wgrad = fp8_both_ways(dh, rows.extents, recipe, wants.x and self.has_one_dgrad)
        elif self.has_blocks and wants.x and self.has_one_dgrad:
            fp8 = fp8_activation(dh, recipe, rows.offs, rows.sizes)
        for_dgrads = [fp8] if self.has_one_dgrad else self._halves(fp8, dh, rows) if wants.x else []
        activated = [results.activated, results.activated_exponents] if self.carries_scales else [results.activated]
        return _HiddenGradients(for_dgrads, for_wgrad if wants.up else [], activated, results.weight_grads, bias_grads)

    def _prepare(self, x: Tensor, rows: Rows, for_gemm: bool) -> tuple[Tensors | None, Tensors]:
        """For x or dy: its FP8 form, if that is asked for and comes free; and what `_for_wgrad` starts from."""
        if self.carries_scales:
            fp8 = rows.quantize(x, self.gradient_recipe)
            return fp8 if for_gemm else None, fp8
        if self.recipe.wgrad_bf16 or rows.keeps_token_order:
            return None, (x, None)
        by_rows, transposed = fp8_both_ways(x, rows.extents, self.recipe, for_gemm, rows.token_of_row)
        return by_rows if for_gemm else None, transposed

    def _for_wgrad(self, prepared: Tensors, rows: Rows) -> Tensors:
        data, scale = prepared
        if self.carries_scales:
            return rows.transpose(data, self.recipe)
        if self.recipe.wgrad_bf16:
            return [rows.gather(data.bfloat16())]
        if scale is None:
            return fp8_both_ways(data, rows.extents, self.recipe, False, rows.token_of_row)[1]
        return prepared

    def _activated_for_wgrad(self, activated: Tensors, rows: Rows) -> Tensors:
        if self.carries_scales:
            return rows.transpose(activated[0], self.recipe, activated[1])
        if self.recipe.wgrad_bf16 or len(activated) > 1:
            return activated
        return fp8_both_ways(activated[0], rows.extents, self.recipe, False)[1]

    def _half_for_wgrad(self, dh: Tensors, index: int) -> Tensors:
        """Gate's part or up's, if they are apart."""
        count = len(self.projections) - 1
        if self.recipe.wgrad_bf16:
            return [dh[0].chunk(count, -1)[index]]
        scale = dh[1].chunk(count)[index] if self.has_blocks else dh[1].chunk(count, -1)[index].contiguous()
        return [dh[0].chunk(count)[index], scale]

    def _halves(self, dh_fp8: Tensors, dh: Tensor, rows: Rows) -> Sequence[Tensors]:
        """For a gate and an up that each have a dgrad. No block of scales may span the two."""
        if self.has_blocks:
            return [fp8_activation(half, self.recipe, rows.offs, rows.sizes) for half in dh.chunk(2, -1)]
        return [(half, dh_fp8[1]) for half in dh_fp8[0].chunk(2, -1)]

    def _dgrad(self, grad: Tensor, rows: Rows, operands: Sequence[Tensors], saved: Sequence[Tensors]) -> Tensor:
        layout, terms = self.x_layout, []
        assert layout is not None
        for index, a in enumerate(operands):
            weight = self.projections[1 + index].dgrad_weight(
                grad, saved[index], saved[1] if self.shares_dgrad else None
            )
            terms.append(rows.multiply_back(a, (*weight, None), self.gradient_recipe, layout.dtype))
            del weight
        return layout.applied_to(terms[0] if len(terms) == 1 else terms[0] + terms[1])

    def _finish_weights_grad(self, dots: Tensor, grad: Tensor, down_bias: Tensor | None, rows: Rows) -> Tensor:
        """A routing weight multiplies down's bias too. Only `experts` can have been given bad offsets."""
        if down_bias is not None:
            dots = dots + rows.dot_with_groups(grad, down_bias).view(dots.shape)
        return dots if rows.row_of_slot is not None else dots.where(rows.extents[0, 1] >= 0, torch.nan)
