"""The schemes by which a layer's x, dy, dh and activation become operands of its two weight gradients.

A scheme makes each operand in two stages, so that the large transposed copies are made last. docs/training.md says what
each scheme rounds.
"""

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from .. import _ops
from .._backends.portable.activation import GATE_BLOCK, ActivationGradients
from .._formats.recipe import Recipe
from .._formats.table import PER_ROW, format_of
from .._linear.operands import Fp8, fp8_activation, fp8_both_ways, group_alignment, row_count, transposed_length
from .._linear.projection import WgradOperand
from .._records import Record
from .forward import Options
from .rows import Dispatched, Rows, Tokens
from .wanted import Wanted

OfTokens = TypeVar("OfTokens")  # x or dy, in its first stage
OfRows = TypeVar("OfRows")  # dh or the weighted activation, likewise

_ROWWISE, _FAST_ROWWISE = Recipe("rowwise"), Recipe("rowwise", fast_accum=True)


def _has_blocks(recipe: Recipe) -> bool:
    return format_of(recipe.name, False, recipe.fold).has_blocks


def gradient_recipe(recipe: Recipe) -> Recipe:
    """A token's gradient has a scale of its own, even under a tensorwise recipe."""
    if recipe.fold or _has_blocks(recipe):
        return recipe
    return _FAST_ROWWISE if recipe.fast_accum else _ROWWISE


def backward_recipe(recipe: Recipe, reads_forward_weights: bool) -> Recipe:
    """Dgrad on the forward pass's weights needs a scale for each row of the gradient. Wgrad shares those rows."""
    if reads_forward_weights and _has_blocks(recipe):
        return Recipe("rowwise", wgrad_bf16=recipe.wgrad_bf16, alignment=recipe.alignment)
    return recipe


def parts(tensor: Tensor, count: int, dim: int = -1) -> tuple[Tensor, ...]:
    """Gate's and up's, if they are apart."""
    return (tensor,) if count == 1 else tensor.chunk(count, dim)


class RowsOperand(NamedTuple):
    """dh or the weighted activation, as wgrad reads it."""

    operand: WgradOperand
    exponents: Tensor | None = None  # of `Carrying` rows, which the other operand depends on too


@dataclass
class HiddenGradients(Generic[OfRows]):
    """What the activation's backward leaves. Anything that is not needed is None."""

    fp8: Fp8 | None  # dh, for dgrad
    plain: Tensor | None  # dh in bfloat16
    dh: OfRows | None  # for up's wgrad
    activated: OfRows | None  # for down's
    dots: Tensor  # the routing weights' gradient, without down's bias


@dataclass
class Scheme(Record, Generic[OfTokens, OfRows]):
    options: Options
    wanted: Wanted
    dgrads: int  # of the up projection: none, one, or one each for gate and up
    rows: Rows
    extents: Tensor
    token_of_row: Tensor | None
    prescales: Tensor | None = None  # of up's weights, which dh must have for its dgrad. Backward sets them

    def prepare(self, x: Tensor, for_gemm: bool) -> tuple[Tokens, OfTokens]:
        """x or dy for a GEMM, in FP8 if `for_gemm` and that comes free; and its first stage."""
        raise NotImplementedError

    def save(self, x: Tensor, for_gemm: bool) -> tuple[Tokens, OfTokens]:
        """`prepare`, for an x that a residual connection may go on to change."""
        return self.prepare(x, for_gemm)

    def differentiate(
        self, hidden: Tensor, da: Tensor, weights: Tensor | None, x: OfTokens | None, dy: OfTokens | None
    ) -> HiddenGradients[OfRows]:
        raise NotImplementedError

    def finish(self, gradients: HiddenGradients[OfRows]) -> None:
        """The rest of `differentiate`, which runs once `hidden` and `da` have been freed."""

    def from_tokens(self, prepared: OfTokens, other: RowsOperand) -> WgradOperand:
        raise NotImplementedError

    def from_rows(self, prepared: OfRows) -> RowsOperand:
        raise NotImplementedError

    def split(self, dh: Any, count: int) -> list[WgradOperand]:
        """An operand of `from_rows`, as gate's part and up's."""
        raise NotImplementedError

    def for_dgrads(self, gradients: HiddenGradients[OfRows]) -> list[Fp8]:
        """dh, for each of up's dgrads."""
        if gradients.fp8 is not None and self.dgrads:
            return [Fp8(part, gradients.fp8.scale) for part in parts(gradients.fp8.data, self.dgrads)]
        if gradients.plain is not None and self.dgrads:  # no block of scales may span gate and up
            groups = (self.rows.offs, self.rows.sizes)
            return [fp8_activation(part, self.options.recipe, *groups) for part in parts(gradients.plain, self.dgrads)]
        return []

    def _fp8_row_of_row(self) -> Tensor | None:
        return self.token_of_row if self.rows.keeps_token_order else None

    def _activation_backward(
        self,
        hidden: Tensor,
        da: Tensor,
        weights: Tensor | None,
        with_fp8: bool,
        with_plain: bool,
        x_scale: Tensor | None = None,
        dy_scale: Tensor | None = None,
    ) -> ActivationGradients:
        rows = self.rows
        return ActivationGradients(
            *_ops.activation_backward(
                *(hidden, da, rows.offs, rows.sizes, weights, rows.slot_of_row, self._fp8_row_of_row()),
                *(x_scale, dy_scale, with_fp8, with_plain, self.wanted.down_wgrad, *self.options.activation),
                *((None, None) if self.prescales is None else (self.prescales, self.extents)),
            )
        )

    def _for_dgrad(self, results: ActivationGradients) -> Fp8 | None:
        if self.prescales is not None:
            return Fp8(results.prescaled, results.prescaled_scale)
        return Fp8(results.data, results.scale) if self._dgrad_reads_rows else None

    @property
    def _dgrad_reads_rows(self) -> bool:
        """Whether it takes dh with a scale a row, and as it is."""
        return self.wanted.up_dgrad and self.prescales is None and not _has_blocks(self.options.recipe)

    def _plain_gradients(self, hidden: Tensor, da: Tensor, weights: Tensor | None) -> HiddenGradients[Any]:
        """With dh and the activation in bfloat16."""
        wanted, has_blocks = self.wanted, _has_blocks(self.options.recipe)
        with_plain = wanted.up_bias or wanted.up_wgrad or (wanted.up_dgrad and has_blocks)
        results = self._activation_backward(hidden, da, weights, self._dgrad_reads_rows, with_plain)
        return HiddenGradients(
            self._for_dgrad(results),
            results.plain if with_plain else None,
            results.plain if wanted.up_wgrad else None,
            results.activated if wanted.down_wgrad else None,
            results.weight_grads,
        )


class Carrying(NamedTuple):
    """FP8 rows, each of which is short of a power of two."""

    data: Tensor
    exponents: Tensor


@dataclass
class CarriedScales(Scheme[Fp8 | Dispatched, Carrying]):
    """Every row is quantized once. dh carries the scale of its token's x, and the activation that of its dy."""

    def prepare(self, x: Tensor, for_gemm: bool) -> tuple[Tokens, Fp8 | Dispatched]:
        fp8 = self.rows.quantize(x, gradient_recipe(self.options.recipe))
        return fp8 if for_gemm else x, fp8

    def save(self, x: Tensor, for_gemm: bool) -> tuple[Tokens, Fp8 | Dispatched]:
        # A tensorwise GEMM cannot read the rowwise copy that wgrad does.
        recipe = self.options.recipe
        return self.prepare(x, for_gemm and format_of(recipe.name, False, recipe.fold) is PER_ROW)

    def differentiate(
        self,
        hidden: Tensor,
        da: Tensor,
        weights: Tensor | None,
        x: Fp8 | Dispatched | None,
        dy: Fp8 | Dispatched | None,
    ) -> HiddenGradients[Carrying]:
        wanted, scales = self.wanted, (None if x is None else x.scale, None if dy is None else dy.scale)
        results = self._activation_backward(
            hidden, da, weights, self._dgrad_reads_rows or wanted.up_wgrad, wanted.up_bias, *scales
        )
        return HiddenGradients(
            self._for_dgrad(results),
            results.plain if wanted.up_bias else None,
            Carrying(results.data, results.exponents) if wanted.up_wgrad else None,
            Carrying(results.activated, results.activated_exponents) if wanted.down_wgrad else None,
            results.weight_grads,
        )

    def from_tokens(self, prepared: Fp8 | Dispatched, other: RowsOperand) -> Fp8:
        return self._transposed(prepared.data, other.exponents, False, self._fp8_row_of_row())

    def from_rows(self, prepared: Carrying) -> RowsOperand:
        return RowsOperand(self._transposed(prepared.data, prepared.exponents, True, None), prepared.exponents)

    def split(self, dh: Fp8, count: int) -> list[WgradOperand]:
        halves = zip(parts(dh.data, count, 0), parts(dh.scale, count), strict=True)
        return [Fp8(data, scale.contiguous()) for data, scale in halves]

    def _transposed(self, data: Tensor, exponents: Tensor | None, carries: bool, index: Tensor | None) -> Fp8:
        recipe = self.options.recipe
        length = transposed_length(self.rows.count(data), self.extents, recipe)
        return Fp8(*_ops.transpose_fp8(data, self.extents, group_alignment(recipe), length, exponents, carries, index))


@dataclass
class Blocks(Scheme[Tensor | Fp8, Tensor | Fp8]):
    """Each operand is quantized anew along its group's rows. A first stage is plain, or else the operand already."""

    def prepare(self, x: Tensor, for_gemm: bool) -> tuple[Tokens, Tensor | Fp8]:
        if self.rows.keeps_token_order:
            return x, x
        by_rows, transposed = fp8_both_ways(x, self.extents, self.options.recipe, for_gemm, self.token_of_row)
        return Dispatched(*by_rows) if for_gemm else x, transposed

    def save(self, x: Tensor, for_gemm: bool) -> tuple[Tokens, Tensor | Fp8]:
        return (x, x.clone()) if self.rows.keeps_token_order else self.prepare(x, for_gemm)

    def differentiate(
        self, hidden: Tensor, da: Tensor, weights: Tensor | None, x: Tensor | Fp8 | None, dy: Tensor | Fp8 | None
    ) -> HiddenGradients[Tensor | Fp8]:
        if not self._fuses_gate(hidden, da):
            return self._plain_gradients(hidden, da, weights)
        length = transposed_length(row_count(hidden), self.extents, self.options.recipe)
        data, scale, dh, dh_scale, activated, activated_scale, dots = _ops.gate_backward_blockwise(
            hidden, da, self.extents, weights, self.rows.slot_of_row, length, self.dgrads > 0, *self.options.activation
        )
        dots = dots if weights is None else dots.sum(0).view(weights.shape)
        return HiddenGradients(Fp8(data, scale), None, Fp8(dh, dh_scale), Fp8(activated, activated_scale), dots)

    def finish(self, gradients: HiddenGradients[Tensor | Fp8]) -> None:
        """One pass over dh quantizes it for both GEMMs."""
        if isinstance(gradients.dh, Tensor):
            by_rows, gradients.dh = fp8_both_ways(gradients.dh, self.extents, self.options.recipe, self.dgrads == 1)
            gradients.fp8 = by_rows if self.dgrads == 1 else None

    def from_tokens(self, prepared: Tensor | Fp8, other: RowsOperand) -> Fp8:
        return self._transposed(prepared, self.token_of_row)

    def from_rows(self, prepared: Tensor | Fp8) -> RowsOperand:
        return RowsOperand(self._transposed(prepared, None))

    def split(self, dh: Fp8, count: int) -> list[WgradOperand]:
        return [Fp8(*half) for half in zip(parts(dh.data, count, 0), parts(dh.scale, count, 0), strict=True)]

    def _transposed(self, x: Tensor | Fp8, index: Tensor | None) -> Fp8:
        return x if isinstance(x, Fp8) else fp8_both_ways(x, self.extents, self.options.recipe, False, index)[1]

    def _fuses_gate(self, hidden: Tensor, da: Tensor) -> bool:
        """Whether one kernel makes all the operands. It keeps no plain dh, which a bias would need."""
        wanted, inner = self.wanted, da.shape[-1]
        is_gate_of_blocks = hidden.shape[-1] == 2 * inner and inner % GATE_BLOCK == 0
        is_built = self.options.recipe.name == "blockwise" and hidden.dtype == torch.bfloat16
        makes_all = wanted.up_wgrad and wanted.down_wgrad and not wanted.up_bias
        return is_built and is_gate_of_blocks and makes_all and self.dgrads < 2


@dataclass
class Bfloat16(Scheme[Tensor, Tensor]):
    """Nothing is quantized or transposed."""

    def prepare(self, x: Tensor, for_gemm: bool) -> tuple[Tokens, Tensor]:
        return x, x

    def save(self, x: Tensor, for_gemm: bool) -> tuple[Tokens, Tensor]:
        return x, x.to(torch.bfloat16, copy=True)

    def differentiate(
        self, hidden: Tensor, da: Tensor, weights: Tensor | None, x: Tensor | None, dy: Tensor | None
    ) -> HiddenGradients[Tensor]:
        return self._plain_gradients(hidden, da, weights)

    def from_tokens(self, prepared: Tensor, other: RowsOperand) -> Tensor:
        return self.rows.gather(prepared.bfloat16())

    def from_rows(self, prepared: Tensor) -> RowsOperand:
        return RowsOperand(prepared)

    def split(self, dh: Tensor, count: int) -> list[WgradOperand]:
        return list(parts(dh, count))


def scheme_for(recipe: Recipe) -> type[Scheme[Any, Any]]:
    return Bfloat16 if recipe.wgrad_bf16 else Blocks if _has_blocks(recipe) else CarriedScales
