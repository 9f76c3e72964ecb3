"""The private operators behind the expert layer.

A slot is one of a token's k picks, numbered `token * k + pick`. Sorted by expert, the slots become the GEMMs' rows.
"""

from typing import Any

import torch
from torch import Tensor

from .._backends.portable import moe, quantize
from .._formats.recipe import gemm_recipe
from .._formats.storage import empty_dispatched, empty_quantized
from .._formats.table import PER_BLOCK
from .definition import define, define_in_python, implement_in_steps


def _empty_routing(expert_ids: Tensor, groups: int) -> tuple[Tensor, ...]:
    shapes = ((groups,), expert_ids.shape, (expert_ids.numel(),))
    return tuple(expert_ids.new_empty(shape, dtype=torch.int32) for shape in shapes)


@define("_route(Tensor expert_ids, SymInt groups, Tensor? expert_map=None) -> (Tensor, Tensor, Tensor)", moe.route)
def _(expert_ids: Tensor, groups: int, expert_map: Tensor | None = None) -> tuple[Tensor, ...]:
    """The groups' offsets, each slot's row and each row's slot. -1 stands for none.

    A slot gets no row if its id is outside the map, or if its mapped id is outside [0, groups).
    """
    return _empty_routing(expert_ids, groups)


@define(
    "_dispatch(Tensor x, Tensor? x_scale, Tensor expert_ids, Tensor? expert_map, Tensor? input_weights, "
    "SymInt groups, str recipe, str? rounding, bool fold) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    moe.dispatch,
)
def _(
    x: Tensor,
    x_scale: Tensor | None,
    expert_ids: Tensor,
    expert_map: Tensor | None,
    input_weights: Tensor | None,
    groups: int,
    recipe: str,
    rounding: str | None,
    fold: bool,
) -> tuple[Tensor, ...]:
    """Each row's token in FP8, its scales, and `_route`'s results. Rows past the last group are not written.

    With `x_scale`, x is FP8 already and is only moved. Otherwise it is quantized, times `input_weights` if given.
    """
    return *empty_dispatched(x, x_scale, expert_ids.numel(), recipe, fold), *_empty_routing(expert_ids, groups)


@define(
    "_to_rows(Tensor x, Tensor? x_scale, Tensor row_of_slot, str recipe, str? rounding, bool fold) -> (Tensor, Tensor)",
    moe.to_rows,
)
def _(
    x: Tensor, x_scale: Tensor | None, row_of_slot: Tensor, recipe: str, rounding: str | None, fold: bool
) -> tuple[Tensor, Tensor]:
    """`_dispatch` for tokens that are routed already."""
    return empty_dispatched(x, x_scale, row_of_slot.numel(), recipe, fold)


@define(
    "_multiply_tokens(Tensor x, Tensor? x_scale, Tensor offs, Tensor row_of_slot, Tensor slot_of_row, Tensor w, "
    "Tensor w_scale, Tensor? bias, str recipe, str? rounding, bool fold, bool fast_accum, SymInt likely_unused_rows, "
    "ScalarType dtype) -> Tensor",
)
def _(
    x: Tensor, x_scale: Tensor | None, offs: Tensor, row_of_slot: Tensor, slot_of_row: Tensor, w: Tensor, *rest: Any
) -> Tensor:
    """`_to_rows` and a GEMM, which may gather and so spare the copies. Rows past the last group are not written."""
    return x.new_empty(slot_of_row.shape[0], w.shape[1], dtype=rest[-1])


def _multiply_tokens(
    x: Tensor,
    x_scale: Tensor | None,
    offs: Tensor,
    row_of_slot: Tensor,
    slot_of_row: Tensor,
    w: Tensor,
    w_scale: Tensor,
    bias: Tensor | None,
    recipe: str,
    rounding: str | None,
    fold: bool,
    fast_accum: bool,
    likely_unused_rows: int,
    dtype: torch.dtype,
) -> Tensor:
    ops = torch.ops.grouped_fp8
    data, scale = ops._to_rows(x, x_scale, row_of_slot, recipe, rounding, fold)
    scaling = gemm_recipe(recipe, fold, b_has_blocks=w_scale.ndim == w.ndim)
    return ops.grouped_gemm(data, w, scale, w_scale, offs, scaling, None, bias, fast_accum, dtype)


implement_in_steps("_multiply_tokens", _multiply_tokens)


@define(
    "_sparse_gemm_out(Tensor(a!) out, Tensor a, Tensor b, Tensor a_scale, Tensor b_scale, Tensor? offs, str recipe, "
    "Tensor? sizes, Tensor? bias, bool fast_accum, Tensor? row_weights, SymInt likely_unused_rows) -> ()"
)
def _(*args: Any) -> None:
    """`grouped_gemm_out`, planned for fewer rows as `_moe` is. Under exact MXFP8 another plan gives other bits."""


implement_in_steps("_sparse_gemm_out", lambda *args: torch.ops.grouped_fp8.grouped_gemm_out(*args[:-1]))


def write_used_rows(
    a: Tensor,
    a_scale: Tensor,
    offs: Tensor | None,
    sizes: Tensor | None,
    row_weights: Tensor | None,
    recipe: str,
    fast_accum: bool,
    dtype: torch.dtype,
    likely_unused_rows: int,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None = None,
    b2: Tensor | None = None,
    b2_scale: Tensor | None = None,
    bias2: Tensor | None = None,
) -> Tensor:
    """The products with one weight or two, side by side. Rows outside the groups are not written."""
    gemm, features = torch.ops.grouped_fp8._sparse_gemm_out.default, b.shape[1]
    out = a.new_empty(*a.shape[:-1], features if b2 is None else 2 * features, dtype=dtype)
    halves = (out,) if b2 is None else out.chunk(2, -1)
    gemm(halves[0], a, b, a_scale, b_scale, offs, recipe, sizes, bias, fast_accum, row_weights, likely_unused_rows)
    if b2 is not None:
        gemm(
            halves[1], a, b2, a_scale, b2_scale, offs, recipe, sizes, bias2, fast_accum, row_weights, likely_unused_rows
        )
    return out


define_in_python(
    "_write_used_rows(Tensor a, Tensor a_scale, Tensor? offs, Tensor? sizes, Tensor? row_weights, str recipe, "
    "bool fast_accum, ScalarType dtype, SymInt likely_unused_rows, Tensor b, Tensor b_scale, Tensor? bias=None, "
    "Tensor? b2=None, Tensor? b2_scale=None, Tensor? bias2=None) -> Tensor",
    write_used_rows,
)


_GROUPS_AND_GATE = "Tensor? offs, Tensor? sizes, str activation, str? gate, float alpha, float? limit, float up_bias"


@define(f"_quantize_gated(Tensor hidden, {_GROUPS_AND_GATE}) -> (Tensor, Tensor)", quantize.quantize_gated)
def _(hidden: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """`quantize` into blockwise activations, with the gate's result rounded to bfloat16 first."""
    return empty_quantized((*hidden.shape[:-1], hidden.shape[-1] // 2), PER_BLOCK, hidden.device)


@define(
    "_gated_gemm(Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, Tensor? bias, str recipe, bool fast_accum, "
    f"ScalarType dtype, {_GROUPS_AND_GATE}) -> (Tensor, Tensor)"
)
def _(a: Tensor, a_scale: Tensor, b: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """`_quantize_gated` of a GEMM's result in `dtype`, which may never be written."""
    return empty_quantized((*a.shape[:-1], b.shape[1] // 2), PER_BLOCK, a.device)


def _gated_gemm(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, *rest: Any) -> Any:
    recipe, fast_accum, dtype, offs, sizes, *gate = rest
    hidden = write_used_rows(a, a_scale, offs, sizes, None, recipe, fast_accum, dtype, 0, b, b_scale, bias)
    return torch.ops.grouped_fp8._quantize_gated(hidden, offs, sizes, *gate)


implement_in_steps("_gated_gemm", _gated_gemm)


@define("_gather_sum(Tensor rows, Tensor index, Tensor? weights, ScalarType? dtype=None) -> Tensor", moe.gather_sum)
def _(rows: Tensor, index: Tensor, weights: Tensor | None, dtype: torch.dtype | None = None) -> Tensor:
    """The sum over j of weights[i, j] * rows[index[i, j]], where a negative index adds nothing."""
    return rows.new_empty(index.shape[0], rows.shape[1], dtype=dtype)


@define("_gather_sum_out(Tensor(a!) out, Tensor rows, Tensor index, Tensor? weights) -> ()", moe.gather_sum_out)
def _(*args: Any) -> None:
    return None


@define("_gather_dot(Tensor rows, Tensor index, Tensor others) -> Tensor", moe.gather_dot)
def _(rows: Tensor, index: Tensor, others: Tensor) -> Tensor:
    """The dot product of rows[index[i, j]] and others[i], or 0."""
    return rows.new_empty(index.shape, dtype=torch.float32)


_LAYER = (
    "Tensor x, Tensor? x_scale, Tensor expert_ids, Tensor expert_weights, Tensor? expert_map, bool weight_input, "
    "Tensor w_up, Tensor up_scale, Tensor? bias_up, Tensor w_down, Tensor down_scale, Tensor? bias_down, "
    "str recipe, str? rounding, bool fold, bool fast_accum, "
    "str activation, str? gate, float alpha, float? limit, float up_bias"
)
_OPTIONS = "ScalarType? gemm_dtype=None, int most_scratch_bytes=0"


@define(f"_moe({_LAYER}, ScalarType dtype, {_OPTIONS}) -> Tensor")
def _(x: Tensor, *rest: Any) -> Tensor:
    """The whole layer, with the bits of the sequence in _moe/forward.py, which is also its twin.

    For a few tokens, five calls from Python would take several times as long as their kernels. Both GEMMs round to
    `gemm_dtype`, or else to the result's. It runs in chunks that need at most `most_scratch_bytes`, unless that is 0.
    """
    return x.new_empty(x.shape, dtype=next(each for each in rest if isinstance(each, torch.dtype)))


@define(f"_moe_out(Tensor(a!) out, {_LAYER}, {_OPTIONS}, SymInt most_rows=0, Tensor? condition=None) -> ()")
def _(*args: Any) -> None:
    """`most_rows`, unless it is 0, promises that no more picks than that have an expert here.

    A `condition` that is false promises that none has, and leaves `out` as it is.
    """
