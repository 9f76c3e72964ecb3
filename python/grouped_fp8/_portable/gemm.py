"""The grouped GEMM, one group at a time."""

import torch
from torch import Tensor

from .. import _core
from .._recipe import BLOCK
from .._scales import dequantize
from .common import describe, dtype_name, row_spans


def _product(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, recipe: str) -> Tensor:
    if recipe in BLOCK:
        return dequantize(a, a_scale, recipe) @ dequantize(b, b_scale, recipe).T
    return a.float() @ b.float().T * b_scale * a_scale[..., None]


def _multiply(
    out: Tensor | None,
    out_dtype: torch.dtype,
    operands: tuple[Tensor, Tensor, Tensor, Tensor],
    offs: Tensor | None,
    sizes: Tensor | None,
    bias: Tensor | None,
    recipe: str,
    fast_accum: bool,
) -> Tensor:
    _core.check_gemm(*map(describe, (*operands, offs, sizes, bias, out)), recipe, fast_accum, dtype_name(out_dtype))
    a, b, a_scale, b_scale = operands
    spans = row_spans("grouped_gemm", a, offs, sizes)
    if out is None:
        out = torch.zeros(*a.shape[:-1], b.shape[-2], dtype=out_dtype, device=a.device)
    if spans is None:
        return out.fill_(torch.nan)
    for group, (start, end) in enumerate(spans):
        if start == end:
            continue
        rows = (group, slice(0, end - start)) if a.ndim == 3 else (slice(start, end),)
        expert = (group,) if b.ndim == 3 else ()
        result = _product(a[rows], b[expert], a_scale[rows] if a_scale.ndim else a_scale, b_scale[expert], recipe)
        out[rows] = result if bias is None else result + bias[expert].float()
    return out


def grouped_gemm(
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
) -> Tensor:
    dtype = out_dtype or torch.bfloat16
    return _multiply(None, dtype, (a, b, a_scale, b_scale), offs, sizes, bias, recipe, fast_accum)


def grouped_gemm_out(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    offs: Tensor | None,
    recipe: str,
    sizes: Tensor | None = None,
    bias: Tensor | None = None,
    fast_accum: bool = False,
) -> None:
    _multiply(out, out.dtype, (a, b, a_scale, b_scale), offs, sizes, bias, recipe, fast_accum)
