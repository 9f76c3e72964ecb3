"""Where a layer's rows are, and the GEMMs that lead to them and back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from .. import _ops
from .._formats.recipe import Recipe, kernel_recipe
from .._linear.operands import Fp8, fp8_activation, group_alignment, row_count
from .._linear.projection import Fp8Weight, gemm
from .._ops.autograd import is_watched, written
from .._ops.moe import write_used_rows
from .._records import Record

# With more picks than this, a copy of each token for each pick is too large to save, and worth not making.
_MAX_COPIED_PICKS = 2


class Dispatched(NamedTuple):
    """Tokens in FP8, each copied to its rows."""

    data: Tensor
    scale: Tensor


# The first two have a row for each token.
Tokens = Tensor | Fp8 | Dispatched


def data_and_scale(x: Tokens) -> tuple[Tensor, Tensor | None]:
    """As the operators take tokens."""
    return (x, None) if isinstance(x, Tensor) else x


def _rows_of_other_ranks(rows: int, own_experts: int, all_experts: int) -> int:
    """If every expert is equally likely."""
    return rows * (all_experts - own_experts) // all_experts


def _multiply_used_rows(
    a: Fp8 | Dispatched,
    weights: Sequence[Fp8Weight],
    rows: "Rows",
    recipe: Recipe,
    dtype: torch.dtype,
    row_weights: Tensor | None = None,
) -> Tensor:
    # Whatever traces or replays operators must see one, and not writes into an empty tensor.
    multiply: Callable[..., Tensor] = _ops.write_used_rows if is_watched() else write_used_rows
    scaling = kernel_recipe(recipe, a.scale.ndim == a.data.ndim, weights[0].scale.ndim == weights[0].data.ndim)
    options = (rows.offs, rows.sizes, row_weights, scaling, recipe.fast_accum, dtype, rows.likely_unused)
    return multiply(*a, *options, *[tensor for weight in weights for tensor in weight])


@dataclass
class SortedRows(Record):
    """The rows of `experts`, each of which is its own token."""

    offs: Tensor | None
    sizes: Tensor | None

    slot_of_row: ClassVar[None] = None
    keeps_token_order: ClassVar[bool] = False

    @property
    def likely_unused(self) -> int:
        return 0

    def count(self, x: Tensor) -> int:
        return row_count(x)

    def extents(self, x: Tensor, recipe: Recipe) -> Tensor:
        return _ops.group_extents(x, self.offs, self.sizes, group_alignment(recipe))

    def token_of_row(self) -> None:
        return None

    def row_of_each_slot(self, x: Tensor) -> Tensor:
        return torch.arange(row_count(x), dtype=torch.int32, device=x.device)[:, None]

    def gather(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        return x if weights is None else x * weights.float()[..., None]

    def quantize(self, x: Tensor, recipe: Recipe) -> Fp8:
        return fp8_activation(x, recipe, self.offs, self.sizes)

    def multiply(self, x: Tokens, weights: Sequence[Fp8Weight], recipe: Recipe, dtype: torch.dtype) -> Tensor:
        a = self.quantize(x, recipe) if isinstance(x, Tensor) else x
        return _multiply_used_rows(a, weights, self, recipe, dtype)

    def multiply_back(
        self,
        a: Fp8,
        weight: Fp8Weight,
        recipe: Recipe,
        pick_dtype: torch.dtype,
        dtype: torch.dtype,
        routing_weights: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        row_weights = None if routing_weights is None else routing_weights.float()
        return gemm(a, weight, self.offs, self.sizes, recipe, dtype, out, row_weights)


@dataclass
class Routing(Record):
    """The rows that tokens go to. -1 stands for none."""

    row_of_slot: Tensor  # [T, k]
    slot_of_row: Tensor

    def token_of_row(self) -> Tensor:
        return self.slot_of_row // max(self.row_of_slot.shape[1], 1)

    def gather(self, x: Tensor, weights: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """Each row's token, times its slot's weight; or zeros."""
        of_rows = None if weights is None else self._weight_of_row(weights)[:, None]
        return _ops.gather_sum(x, self.token_of_row()[:, None], of_rows, dtype)

    def combine(self, picks: Tensor, weights: Tensor | None, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
        """The sum of each token's rows, times their slots' weights."""
        if out is None:
            return _ops.gather_sum(picks, self.row_of_slot, weights, None if dtype == picks.dtype else dtype)
        _ops.gather_sum_out(out, picks, self.row_of_slot, weights)
        return written(out)

    def _weight_of_row(self, weights: Tensor) -> Tensor:
        return weights.flatten()[self.slot_of_row]


@dataclass
class RoutedRows(Routing):
    """The rows of `moe`: its slots, sorted by expert. Rows past the last group may hold anything."""

    offs: Tensor
    experts: int  # that the router chose among, on all ranks together

    sizes: ClassVar[None] = None

    @property
    def keeps_token_order(self) -> bool:
        """Whether `quantize` gives a row for each token."""
        return self.row_of_slot.shape[1] > _MAX_COPIED_PICKS

    @property
    def likely_unused(self) -> int:
        return _rows_of_other_ranks(self.slot_of_row.shape[0], self.offs.shape[0], self.experts)

    def as_local_rows(self) -> "LocalRows":
        return LocalRows(self.offs, None, self.slot_of_row[:, None] < 0, self.experts)

    def count(self, x: Tensor) -> int:
        return self.slot_of_row.shape[0]

    def extents(self, x: Tensor, recipe: Recipe) -> Tensor:
        return _ops.group_extents(self.slot_of_row[:, None], self.offs, None, group_alignment(recipe))

    def row_of_each_slot(self, x: Tensor) -> Tensor:
        return self.row_of_slot

    def quantize(self, x: Tensor, recipe: Recipe) -> Fp8 | Dispatched:
        return fp8_activation(x, recipe, None, None) if self.keeps_token_order else self._dispatched(x, recipe)

    def multiply(self, x: Tokens, weights: Sequence[Fp8Weight], recipe: Recipe, dtype: torch.dtype) -> Tensor:
        """For each row, its token's products with one weight or two, side by side."""
        if isinstance(x, Dispatched):
            return _multiply_used_rows(x, weights, self, recipe, dtype)
        if len(weights) > 1:
            return _multiply_used_rows(self._dispatched(x, recipe), weights, self, recipe, dtype)
        options = (recipe.name, recipe.rounding, recipe.fold, recipe.fast_accum, self.likely_unused, dtype)
        routing = (self.offs, self.row_of_slot, self.slot_of_row)
        return _ops.multiply_tokens(*data_and_scale(x), *routing, *weights[0], *options)

    def multiply_back(
        self,
        a: Fp8,
        weight: Fp8Weight,
        recipe: Recipe,
        pick_dtype: torch.dtype,
        dtype: torch.dtype,
        routing_weights: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """For each token, the weighted sum of its rows' products."""
        row_weights = None
        if routing_weights is not None and pick_dtype == torch.float16:  # which a pick may not fit until it is weighted
            row_weights, routing_weights = self._weight_of_row(routing_weights).float(), None
        picks = _multiply_used_rows(a, [weight], self, recipe, pick_dtype, row_weights)
        return self.combine(picks, routing_weights, dtype, out)

    def _dispatched(self, x: Tensor | Fp8, recipe: Recipe) -> Dispatched:
        return Dispatched(
            *_ops.to_rows(*data_and_scale(x), self.row_of_slot, recipe.name, recipe.rounding, recipe.fold)
        )


@dataclass
class LocalRows(SortedRows):
    """One rank's routed rows, as tokens of their own. Their GEMMs are planned as those of `RoutedRows` are."""

    offs: Tensor
    is_unused: Tensor  # [M, 1]
    experts: int

    @property
    def likely_unused(self) -> int:
        return _rows_of_other_ranks(self.is_unused.shape[0], self.offs.shape[0], self.experts)

    def multiply_back(
        self,
        a: Fp8,
        weight: Fp8Weight,
        recipe: Recipe,
        pick_dtype: torch.dtype,
        dtype: torch.dtype,
        routing_weights: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        assert routing_weights is None and out is None
        # Autograd sees these rows, and its anomaly mode would find any NaN in those that nothing wrote.
        # They are not cleared in place, because torch.compile then gives the layer's inputs zero gradients.
        return _multiply_used_rows(a, [weight], self, recipe, dtype).masked_fill(self.is_unused, 0)


Rows = SortedRows | RoutedRows


class Picks(NamedTuple):
    """What the router chose."""

    ids: Tensor
    weights: Tensor
    expert_map: Tensor | None
    weight_input: bool

    @property
    def weights_before(self) -> Tensor | None:
        return self.weights if self.weight_input else None

    @property
    def weights_after(self) -> Tensor | None:
        return None if self.weight_input else self.weights

    def sliced(self, tokens: slice) -> "Picks":
        return Picks(self.ids[tokens], self.weights[tokens], self.expert_map, self.weight_input)

    def route(self, groups: int) -> RoutedRows:
        return self._rows(groups, *_ops.route(self.ids, groups, self.expert_map))

    def dispatch(self, x: Tokens, groups: int, recipe: Recipe) -> tuple[Dispatched, RoutedRows]:
        """Routes, and brings the tokens to their rows in the same kernel, times any `weights_before`."""
        options = (self.expert_map, self.weights_before, groups, recipe.name, recipe.rounding, recipe.fold)
        data, scale, *routing = _ops.dispatch(*data_and_scale(x), self.ids, *options)
        return Dispatched(data, scale), self._rows(groups, *routing)

    def _rows(self, groups: int, offs: Tensor, row_of_slot: Tensor, slot_of_row: Tensor) -> RoutedRows:
        experts = groups if self.expert_map is None else max(groups, self.expert_map.shape[0])
        return RoutedRows(row_of_slot, slot_of_row, offs, experts)


def group_of_row(extents: Tensor, rows: Tensor) -> Tensor:
    """-1 for a row outside the groups."""
    starts, ends = extents[:, 0], extents[:, 0] + extents[:, 1]
    group = torch.searchsorted(ends, rows, out_int32=True, right=True)
    is_inside = (group < ends.shape[0]) & (rows >= starts[group.clamp_max(ends.shape[0] - 1)])
    return group.where(is_inside, -1)


def are_valid(extents: Tensor) -> Tensor:
    """Whether the offsets or sizes behind them were."""
    return extents[0, 1] >= 0
