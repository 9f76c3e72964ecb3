"""The public operators, and the private ones behind the layout functions."""

from typing import Any

import torch
from torch import Tensor

from .._backends.portable import gemm, layout, quantize
from .._formats.gates import is_gated
from .._formats.storage import empty_quantized
from .._formats.table import PER_ROW, format_of
from .definition import LIBRARY, define

_GEMM = (
    "Tensor a, Tensor b, Tensor a_scale, Tensor b_scale, Tensor? offs, str recipe, "
    "Tensor? sizes=None, Tensor? bias=None, bool fast_accum=False"
)


@define(f"grouped_gemm({_GEMM}, ScalarType? out_dtype=None, Tensor? row_weights=None) -> Tensor", gemm.grouped_gemm)
def _(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    offs: Tensor | None,
    recipe: str,
    sizes: Tensor | None = None,
    bias: Tensor | None = None,
    fast_accum: bool = False,
    out_dtype: torch.dtype | None = None,
    row_weights: Tensor | None = None,
) -> Tensor:
    return a.new_empty(*a.shape[:-1], b.shape[-2], dtype=out_dtype or torch.bfloat16)


@define(f"grouped_gemm_out(Tensor(a!) out, {_GEMM}, Tensor? row_weights=None) -> ()", gemm.grouped_gemm_out)
def _(*args: Any) -> None:
    return None


@define(
    "quantize(Tensor x, str recipe, str? activation=None, str? rounding=None, bool fold=False, "
    "float? amax_limit=None, Tensor? amax_limit_tensor=None, Tensor? offs=None, Tensor? sizes=None, "
    "str? gate=None, float alpha=1.0, float? limit=None, float up_bias=0.0) -> (Tensor, Tensor)",
    quantize.quantize,
)
def _(
    x: Tensor,
    recipe: str,
    activation: str | None = None,
    rounding: str | None = None,
    fold: bool = False,
    amax_limit: float | None = None,
    amax_limit_tensor: Tensor | None = None,
    offs: Tensor | None = None,
    sizes: Tensor | None = None,
    gate: str | None = None,
    *gate_options: float | None,
) -> tuple[Tensor, Tensor]:
    columns = x.shape[-1] // 2 if gate is not None or is_gated(activation) else x.shape[-1]
    return empty_quantized((*x.shape[:-1], columns), format_of(recipe, False, fold), x.device)


@define(
    "quantize_weight(Tensor w, str recipe, str? rounding=None, bool fold=False) -> (Tensor, Tensor)",
    quantize.quantize_weight,
)
def _(w: Tensor, recipe: str, rounding: str | None = None, fold: bool = False) -> tuple[Tensor, Tensor]:
    return empty_quantized(w.shape, format_of(recipe, True, fold), w.device)


@define("fold(Tensor data, Tensor scale) -> (Tensor, Tensor)", quantize.fold)
def _(data: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    return empty_quantized(data.shape, PER_ROW, data.device)


@define("_widen_e2m1(Tensor data) -> Tensor", quantize.widen)
def _(data: Tensor) -> Tensor:
    """The elements of mxfp4 data in e4m3. Under the same scales, that is the same weight in mxfp8."""
    return data.new_empty(*data.shape[:-1], 2 * data.shape[-1], dtype=torch.float8_e4m3fn)


@define(
    "_repad(Tensor source, Tensor offs, int alignment, SymInt rows, bool pad) -> (Tensor, Tensor)",
    layout.repad,
    differentiable=True,
)
def _(source: Tensor, offs: Tensor, alignment: int, rows: int, pad: bool) -> tuple[Tensor, Tensor]:
    return source.new_empty(rows, source.shape[1]), offs.new_empty(offs.shape)


@define(
    "_reblock(Tensor source, Tensor? offs, SymInt slabs, bool along_rows, bool to_blocked, SymInt rows, "
    "SymInt columns) -> Tensor",
    layout.reblock,
)
def _(
    source: Tensor, offs: Tensor | None, slabs: int, along_rows: bool, to_blocked: bool, rows: int, columns: int
) -> Tensor:
    return source.new_empty(rows, columns)


def _save_repad(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    source, offs, ctx.alignment, _, ctx.pad = inputs
    ctx.rows = source.shape[0]
    ctx.save_for_backward(offs)


def _repad_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    repad = torch.ops.grouped_fp8._repad.default
    return repad(grad, *ctx.saved_tensors, ctx.alignment, ctx.rows, not ctx.pad)[0], None, None, None, None


torch.library.register_autograd("grouped_fp8::_repad", _repad_backward, setup_context=_save_repad, lib=LIBRARY)
