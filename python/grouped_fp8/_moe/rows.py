"""Where a layer's rows are, and bringing an activation to them in FP8."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _ops
from .._formats.gates import ActivationOptions
from .._formats.recipe import Recipe, kernel_recipe
from .._linear.operands import Fp8, fp8_activation, group_alignment, row_count, transposed_length
from .._ops.autograd import Tensors
from .._ops.definition import define_in_python

# With more picks than this, a copy of each token for each pick is too large to save, and worth not making.
_MAX_COPIED_PICKS = 2


def _multiply_used_rows(a: Tensor, a_scale: Tensor, *rest: Any) -> Tensor:
    *parts, offs, sizes, recipe, fast_accum, dtype = rest
    weights = [parts[:3]] if parts[3] is None else [parts[:3], parts[3:]]
    out = a.new_empty(*a.shape[:-1], len(weights) * parts[0].shape[1], dtype=dtype)
    for columns, (b, b_scale, bias) in zip(out.chunk(len(weights), -1), weights, strict=True):
        _ops.grouped_gemm_out(columns, a, b, a_scale, b_scale, offs, recipe, sizes, bias, fast_accum)
    return out


define_in_python(
    "_multiply_used_rows(Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, Tensor? bias, Tensor? b2, "
    "Tensor? b2_scale, Tensor? bias2, Tensor? offs, Tensor? sizes, str recipe, bool fast_accum, ScalarType dtype) "
    "-> Tensor",
    _multiply_used_rows,
)


def multiply_used_rows(
    a: Tensors,
    weights: Sequence[Tensors],
    offs: Tensor | None,
    sizes: Tensor | None,
    recipe: Recipe,
    dtype: torch.dtype,
) -> Tensor:
    """The products with one or two of (data, scale, bias), side by side. Rows outside the groups are not written."""
    second = weights[1] if len(weights) > 1 else (None, None, None)
    return torch.ops.grouped_fp8._multiply_used_rows.default(
        *a, *weights[0], *second, offs, sizes, kernel_recipe(recipe), recipe.fast_accum, dtype
    )


def fp8_activated(
    hidden: Tensor, activation: ActivationOptions, recipe: Recipe, offs: Tensor | None, sizes: Tensor | None
) -> Fp8:
    name, *gate = activation
    return _ops.quantize(hidden, recipe.name, name, recipe.rounding, recipe.fold, None, None, offs, sizes, *gate)


@dataclass
class Rows:
    """The groups and, in `moe`, the routing. In `experts`, each row is its own token.

    An activation's FP8 form has a row for each token if `keeps_token_order`, and otherwise one for each row.
    """

    offs: Tensor | None
    sizes: Tensor | None
    row_of_slot: Tensor | None
    slot_of_row: Tensor | None
    token_of_row: Tensor | None
    extents: Tensor

    @property
    def keeps_token_order(self) -> bool:
        return self.row_of_slot is not None and self.row_of_slot.shape[1] > _MAX_COPIED_PICKS

    @property
    def fp8_row_of_row(self) -> Tensor | None:
        return self.token_of_row if self.keeps_token_order else None

    def count(self, x: Tensor) -> int:
        return row_count(x) if self.slot_of_row is None else self.slot_of_row.shape[0]

    def quantize(self, x: Tensor, recipe: Recipe) -> Fp8:
        if self.row_of_slot is None:
            return fp8_activation(x, recipe, self.offs, self.sizes)
        return fp8_activation(x, recipe, None, None) if self.keeps_token_order else self._to_rows((x, None), recipe)

    def _to_rows(self, tokens: Tensors, recipe: Recipe) -> Fp8:
        return _ops.to_rows(*tokens, self.row_of_slot, recipe.name, recipe.rounding, recipe.fold)

    def multiply(
        self,
        tokens: Tensors,
        fp8: Tensors | None,
        weights: Sequence[Tensors],
        recipe: Recipe,
        dtype: torch.dtype,
        share: tuple[int, int],
    ) -> Tensor:
        """`multiply_used_rows` of each row's token.

        `tokens` is a plain tensor and None, or FP8 data and scales. `fp8` is `quantize`'s result for them, if there is
        one. `share` is the fraction of the rows that is likely to be in use.
        """
        if fp8 is not None and self.keeps_token_order:
            tokens, fp8 = fp8, None
        if fp8 is None and self.row_of_slot is None:
            fp8 = self.quantize(tokens[0], recipe) if tokens[1] is None else tokens
        if fp8 is not None or len(weights) > 1:
            a = fp8 or self._to_rows(tokens, recipe)
            return multiply_used_rows(a, weights, self.offs, self.sizes, recipe, dtype)
        unused = self.count(tokens[0]) * (share[1] - share[0]) // share[1]
        options = (recipe.name, recipe.rounding, recipe.fold, recipe.fast_accum, unused, dtype)
        return _ops.multiply_tokens(*tokens, self.offs, self.row_of_slot, self.slot_of_row, *weights[0], *options)

    def multiply_back(
        self, a: Tensors, weight: Tensors, recipe: Recipe, dtype: torch.dtype, slot_weights: Tensor | None = None
    ) -> Tensor:
        """The rows' product with (data, scale, bias), summed for each token."""
        if self.row_of_slot is not None:
            products = multiply_used_rows(a, [weight], self.offs, None, recipe, dtype)
            return _ops.gather_sum(products, self.row_of_slot, slot_weights)
        (b, b_scale, bias), name = weight, kernel_recipe(recipe)
        return _ops.grouped_gemm(a[0], b, a[1], b_scale, self.offs, name, self.sizes, bias, recipe.fast_accum, dtype)

    def transpose(self, data: Tensor, recipe: Recipe, exponents: Tensor | None = None) -> Fp8:
        """For wgrad. Data with `exponents` has a row for each row, and any other is `quantize`'s."""
        index = self.fp8_row_of_row if exponents is None else None
        length = transposed_length(self.count(data), self.extents, recipe)
        return _ops.transpose_fp8(data, self.extents, group_alignment(recipe), length, exponents, index)

    def gather(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        """Each row's token, times the row's weight. Rows outside the groups may hold anything."""
        if self.token_of_row is None:
            return x if weights is None else x * weights.float()[..., None]
        of_rows = None if weights is None else weights.flatten()[self.slot_of_row, None]
        return _ops.gather_sum(x, self.token_of_row[:, None], of_rows)

    def dot_with_groups(self, x: Tensor, vectors: Tensor) -> Tensor:
        """For each slot, its token's dot product with its group's row of `vectors`, or 0."""
        tokens, rows = x.flatten(0, -2), self.row_of_slot
        if rows is None:
            rows = torch.arange(tokens.shape[0], dtype=torch.int32, device=x.device)[:, None]
        ends = self.extents[:, 0] + self.extents[:, 1]
        group = torch.searchsorted(ends, rows, out_int32=True, right=True)
        inside = (group < ends.shape[0]) & (rows >= self.extents[:, 0][group.clamp_max(ends.shape[0] - 1)])
        return _ops.gather_dot(vectors.to(x.dtype), group.where(inside, -1), tokens)


def find_rows(
    x: Tensor, offs: Tensor | None, sizes: Tensor | None, row_of_slot: Any, slot_of_row: Any, recipe: Recipe
) -> Rows:
    """The last two tensors are None if x is sorted already."""
    is_routed = row_of_slot is not None
    token_of_row = slot_of_row // max(row_of_slot.shape[1], 1) if is_routed else None
    extents = _ops.group_extents(slot_of_row[:, None] if is_routed else x, offs, sizes, group_alignment(recipe))
    return Rows(offs, sizes, row_of_slot, slot_of_row, token_of_row, extents)
