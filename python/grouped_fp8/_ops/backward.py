"""The private operators behind the backward pass."""

from typing import Any

import torch
from torch import Tensor

from .._backends.portable import activation, backward, prescale
from .._formats.storage import empty_quantized, empty_transposed
from .._formats.table import PER_ROW
from .definition import declare, define, implement_in_steps


@define("_group_extents(Tensor x, Tensor? offs, Tensor? sizes, int alignment) -> Tensor", backward.group_extents)
def _(x: Tensor, offs: Tensor | None, sizes: Tensor | None, alignment: int) -> Tensor:
    """A row for each group, laid out as GroupExtent in csrc/core/schedule.h."""
    listed = offs if offs is not None else sizes
    return x.new_empty(listed.shape[0] if listed is not None else x.shape[0], 4, dtype=torch.int32)


@define(
    "_quantize_transposed(Tensor x, Tensor extents, str recipe, str? rounding, bool fold, int alignment, "
    "SymInt padded_rows, bool is_weight, bool with_rows, Tensor? x_scale=None, str? x_recipe=None, "
    "Tensor? column_amax=None, Tensor? x_row_of_row=None, Tensor? second_half=None) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    backward.quantize_transposed,
)
def _(
    x: Tensor,
    extents: Tensor,
    recipe: str,
    rounding: str | None,
    fold: bool,
    alignment: int,
    padded_rows: int,
    is_weight: bool,
    with_rows: bool,
    x_scale: Tensor | None = None,
    x_recipe: str | None = None,
    column_amax: Tensor | None = None,
    x_row_of_row: Tensor | None = None,
    second_half: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Quantizes each group along its rows and along its columns.

    With `x_scale`, x is a weight in `x_recipe`. With `x_row_of_row`, the groups' rows are gathered from x. With
    `second_half`, x is a plain weight, and each group is its rows and then those; there is no `with_rows`.
    """
    shape = x.shape if x_row_of_row is None else (x_row_of_row.shape[0], x.shape[1])
    return empty_transposed(shape, x.device, extents.shape[0], recipe, fold, padded_rows, with_rows)


@define(
    "_activation_backward(Tensor hidden, Tensor grad, Tensor? offs, Tensor? sizes, Tensor? weights, "
    "Tensor? slot_of_row, Tensor? token_of_row, Tensor? x_scale, Tensor? dy_scale, bool with_fp8, bool with_plain, "
    "bool with_activated, str activation, str? gate, float alpha, float? limit, float up_bias, "
    "Tensor? prescales, Tensor? extents) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    activation.backward,
)
def _(
    hidden: Tensor,
    grad: Tensor,
    offs: Tensor | None,
    sizes: Tensor | None,
    weights: Tensor | None,
    slot_of_row: Tensor | None,
    token_of_row: Tensor | None,
    *rest: Any,
) -> tuple[Tensor, ...]:
    """Takes the bfloat16 gradient of an activation's result, and gives ActivationGradients.

    Row r is multiplied by `weights[slot_of_row[r]]`, and carries `x_scale[token_of_row[r]]` or `dy_scale`'s entry,
    as CarryingRows in csrc/kernels/backward/backward.h defines it. An index that is None stands for r itself. Rows
    outside the groups are not written, and their weights' gradients are zero. `prescales` needs `extents`.
    """
    wanted: tuple[Any, ...] = (*rest[:5], rest[-2] is not None)
    return tuple(activation.empty_gradients(hidden, grad, weights, *wanted))


@define("_prescales(Tensor w, Tensor scale) -> Tensor", prescale.prescales)
def _(w: Tensor, scale: Tensor) -> Tensor:
    """A rowwise weight's scales, but 0 for a row of zeros, whose own may be large enough to drown the others."""
    return scale.new_empty(scale.shape)


@define(
    "_quantize_prescaled(Tensor x, Tensor prescales, Tensor extents, Tensor? x_row_of_row) -> (Tensor, Tensor)",
    prescale.quantize_prescaled,
)
def _(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """Quantizes each group's rows, times its row of `prescales`, with a scale a row. They may be gathered from x."""
    return prescale.empty_prescaled(x, rest[-1])


@define(
    "_gate_backward_blockwise(Tensor hidden, Tensor grad, Tensor extents, Tensor? weights, Tensor? slot_of_row, "
    "SymInt padded_rows, bool with_rows, str activation, str? gate, float alpha, float? limit, float up_bias) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    backward.gate_backward_blockwise,
)
def _(
    hidden: Tensor,
    grad: Tensor,
    extents: Tensor,
    weights: Tensor | None,
    slot_of_row: Tensor | None,
    padded_rows: int,
    with_rows: bool,
    *rest: Any,
) -> tuple[Tensor, ...]:
    """`_activation_backward` and `_quantize_transposed` in one, for a bfloat16 gate whose width is whole blocks.

    It gives data and scales of hidden's gradient, of that transposed, and of the activation's result transposed.
    Last come the weights' gradients, in parts to add up along the first dimension.
    """
    options = (hidden.device, extents.shape[0], "blockwise", False, padded_rows)
    return (
        *empty_transposed(hidden.shape, *options, with_rows),
        *empty_transposed(grad.shape, *options, False)[2:],
        activation.empty_dots(grad, weights),
    )


@define(
    "_transpose_fp8(Tensor x, Tensor extents, int alignment, SymInt padded_rows, Tensor exponents, "
    "bool carries, Tensor? x_row_of_row) -> (Tensor, Tensor)",
    backward.transpose_fp8,
)
def _(x: Tensor, extents: Tensor, alignment: int, padded_rows: int, *rest: Any) -> tuple[Tensor, Tensor]:
    """A wgrad's operand and its scales, from the rows that `exponents` belong to if `carries`, or else the others."""
    return empty_transposed(x.shape, x.device, extents.shape[0], "rowwise", False, padded_rows, False)[2:]


@define(
    "_quantize_trainable(Tensor w, str recipe, str? rounding, bool fold) -> (Tensor, Tensor, Tensor)",
    backward.quantize_trainable,
)
def _(w: Tensor, recipe: str, rounding: str | None, fold: bool) -> tuple[Tensor, Tensor, Tensor]:
    """A weight with one scale a row, and the `column_amax` that quantizing its transpose can start from."""
    return *empty_quantized(w.shape, PER_ROW, w.device), w.new_empty(w.shape[0], w.shape[2], dtype=torch.float32)


@define(
    "_wgrad_gemm(Tensor a, Tensor b, Tensor a_scale, Tensor b_scale, Tensor extents, SymInt rows, str recipe, "
    "ScalarType out_dtype) -> Tensor",
    backward.wgrad_gemm,
)
def _(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    extents: Tensor,
    rows: int,
    recipe: str,
    out_dtype: torch.dtype,
) -> Tensor:
    """a @ b^T over each group's columns of two transposed copies, which `rows` rows went into."""
    return a.new_empty(extents.shape[0], a.shape[0], b.shape[0], dtype=out_dtype)


@define(
    "_add_wgrad_gemm(Tensor(a!) total, Tensor a, Tensor b, Tensor a_scale, Tensor b_scale, Tensor extents, "
    "SymInt rows, str recipe) -> ()"
)
def _(*args: Any) -> None:
    """`_wgrad_gemm` in the total's dtype, added to it. Hopper's GEMM adds as it stores, if the total's rows suit it."""


def _add_wgrad_gemm(total: Tensor, *product: Any) -> None:
    total.add_(torch.ops.grouped_fp8._wgrad_gemm(*product, total.dtype))


implement_in_steps("_add_wgrad_gemm", _add_wgrad_gemm)


@define(
    "_wgrad_gemm_bf16(Tensor a, Tensor b, Tensor extents, ScalarType out_dtype) -> Tensor",
    backward.wgrad_gemm_bf16,
)
def _(a: Tensor, b: Tensor, extents: Tensor, out_dtype: torch.dtype) -> Tensor:
    """a^T @ b over each group's rows of two bfloat16 tensors."""
    return a.new_empty(extents.shape[0], a.shape[-1], b.shape[-1], dtype=out_dtype)


@define("_pad_columns(Tensor source, Tensor extents, int alignment, SymInt columns) -> Tensor", backward.pad_columns)
def _(source: Tensor, extents: Tensor, alignment: int, columns: int) -> Tensor:
    """Lays out the groups of a matrix of bytes, which run along its columns, as in a transposed copy."""
    return source.new_empty(source.shape[0], columns)


@define("_group_sums(Tensor x, Tensor extents) -> Tensor", backward.group_sums)
def _(x: Tensor, extents: Tensor) -> Tensor:
    return x.new_empty(extents.shape[0], x.shape[-1], dtype=torch.float32)


# A weight's transpose in FP8, which _linear/operands.py makes. It takes `grad` only to stay in the backward pass: the
# compiler would otherwise make it in forward and save it, as it is smaller than the weight.
declare(
    "_dgrad_weight(Tensor grad, Tensor data, Tensor? scale, Tensor? column_amax, Tensor? second_half, "
    "str? own_recipe, str recipe, str? rounding, bool fold) -> (Tensor, Tensor)"
)
