"""The GEMM operators: their checks, and their tensors as the kernel reads them."""

import os
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from ... import _core
from ..._formats.recipe import ROW_SCALED
from ..._formats.storage import ceil_div, round_up
from ..._formats.table import format_of
from ..choice import capability
from ..portable.common import describe, dtype_name
from . import kernel, schedule, tiles
from .elements import VECTOR_BYTES

_VECTOR = VECTOR_BYTES.value
_BIAS_TYPES = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}
_SCALINGS = {"blockwise": "block", "mxfp8": "mxfp8", "mxfp4": "mxfp4"}
_AS_IF = os.environ.get("GROUPED_FP8_TRITON_AS")


@dataclass
class _Factors:
    """Scales or a bias, with strides between groups, rows and blocks of K."""

    values: Tensor
    strides: tuple[int, ...] = (0, 0, 0)


def _factors(values: Tensor, has_groups: bool) -> _Factors:
    """A dimension that the tensor lacks gets a stride of 0."""
    strides = (*(() if has_groups else (0,)), *values.stride(), 0, 0, 0)
    return _Factors(values.view(torch.uint8) if values.element_size() == 1 else values, strides[:3])


@cache
def _capability(device: torch.device) -> int:
    return capability(device)


def _target(device: torch.device) -> int:
    """The capability that tiles and forms are chosen for. Triton emulates the instructions that the GPU lacks."""
    if not _AS_IF:
        return _capability(device)
    if _AS_IF not in ("89", "100", "120") or _capability(device) < 89:
        raise ValueError(
            f"GROUPED_FP8_TRITON_AS must be 89, 100 or 120, and needs a GPU with FP8; got {_AS_IF!r} on "
            f"sm_{_capability(device)}. Unset it for this GPU's own kernels"
        )
    return int(_AS_IF)


def _scaling(recipe: str, fast_accum: bool, device: torch.device) -> str:
    if recipe in ROW_SCALED:
        # The tensor cores of sm_10x keep their sums in float32.
        return "row_fast" if fast_accum or _capability(device) // 10 == 10 else "row"
    if recipe not in _SCALINGS:
        raise format_of(recipe, True).unsupported("multiply, in Triton,")
    return _SCALINGS[recipe]


def _is_aligned(tensor: Tensor) -> bool:
    *outer, inner = tensor.stride()
    starts = (tensor.data_ptr(), *(stride * tensor.element_size() for stride in outer))
    return inner == 1 and not any(start % _VECTOR for start in starts)


def _with_aligned_rows(data: Tensor) -> Tensor:
    if data.element_size() == 1 and (data.dtype != torch.float8_e4m3fn or _capability(data.device) < 89):
        data = data.view(torch.uint8)
    if _is_aligned(data):
        return data
    padded = data.new_empty(*data.shape[:-1], round_up(data.shape[-1], _VECTOR))
    return padded[..., : data.shape[-1]].copy_(data)


def _launch(
    out: Tensor,
    x: Tensor,
    w: Tensor,
    factors: tuple[_Factors, _Factors, _Factors | None],
    table: Tensor,
    row_tiles: int,
    tile: tiles.Tile,
    scaling: str,
    is_wgrad: bool,
    row_weights: Tensor | None = None,
) -> None:
    """`out` and `x` are matrices, and `w` is one or a stack of them."""
    x_scale, w_scale, bias = factors
    x, w, n = _with_aligned_rows(x), _with_aligned_rows(w), out.shape[1]
    per_vector = _VECTOR // x.element_size()
    m, k = (len(out) // len(table), 0) if is_wgrad else x.shape
    programs = row_tiles * ceil_div(n, tile.features)
    stages = tile.ragged_stages if k % _VECTOR and scaling == "mxfp8" else tile.stages
    kernel.grouped_gemm[(min(programs, _core.overrides()[1] or programs),)](
        *(x, w, table, out, x_scale.values, w_scale.values),
        table if bias is None else _untyped(bias.values),
        table if row_weights is None else _untyped(row_weights),
        *(stride // per_vector for stride in (x.stride(0), w.stride(0) if w.ndim == 3 else 0, w.stride(-2))),
        out.stride(0),
        *x_scale.strides,
        *w_scale.strides,
        *((0, 0, 0) if bias is None else (*bias.strides[:2], _BIAS_TYPES[bias.values.dtype])),
        int(row_weights is not None),
        *(row_tiles, m, n, k),
        SCALING=scaling,
        IS_WGRAD=is_wgrad,
        FORM=tiles.choose_form(scaling, _target(x.device)),
        IS_K_RAGGED=bool(k % _VECTOR),
        IS_OUT_RAGGED=bool(n % 8) or not _is_aligned(out),
        TOKENS=tile.tokens,
        FEATURES=tile.features,
        STAGES=stages,
        WEIGHTS_FIRST=tile.weights_first,
        maxnreg=tile.registers,
        num_warps=tile.warps,
        num_stages=stages,
        enable_fp_fusion=True,  # newer releases of Triton would split each scaled addition in two
    )


def _untyped(tensor: Tensor) -> object:
    """Passes as the table's type does, so that the kernel is the same with any bias or none."""
    return triton.reinterpret(tensor, triton.language.int32)


def _multiply(
    out: Tensor | None,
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
    out_dtype = (out_dtype or torch.bfloat16) if out is None else out.dtype
    tensors = map(describe, (a, b, a_scale, b_scale, offs, sizes, bias, out, row_weights))
    _core.check_gemm(*tensors, recipe, fast_accum, dtype_name(out_dtype))
    rows, n, has_groups = a.shape[:-1].numel(), b.shape[-2], b.ndim == 3
    result = a.new_empty(*a.shape[:-1], n, dtype=out_dtype) if out is None else out
    if rows == 0:
        return result
    groups, scaling = len(b) if has_groups else 1, _scaling(recipe, fast_accum, a.device)
    if format_of(recipe, True).is_mx and b_scale.ndim < b.ndim:  # in the blocked layout
        blocked, blocks = b_scale.view(torch.uint8).reshape(groups, -1), ceil_div(a.shape[-1], 32)
        b_scale = torch.ops.grouped_fp8._reblock(blocked, None, groups, True, False, groups * n, blocks)
        b_scale = b_scale.view(*b.shape[:-1], blocks)
    if a.ndim == 3 and a_scale.ndim:
        a_scale = _factors(a_scale, False).values.flatten(0, 1)
    factors = (
        _factors(a_scale, False),
        _factors(b_scale, has_groups),
        None if bias is None else _factors(bias, has_groups),
    )

    tile = tiles.choose_tile(rows, groups, scaling, _target(a.device))
    table = a.new_empty(
        tiles.most_row_tiles(rows, groups, a.ndim == 3, tile), schedule.ENTRY_WORDS.value, dtype=torch.int32
    )
    matrix = result.flatten(0, -2)  # a copy, if the rows are not evenly spaced
    if matrix.stride(1) != 1 or matrix.stride(0) < n:
        matrix = matrix.clone(memory_format=torch.contiguous_format)
    with torch.cuda.device(a.get_device()):
        schedule.write_table(table, a, offs, sizes, tile.tokens, fills=out is None)
        row_weights = None if row_weights is None else row_weights.contiguous()
        _launch(matrix, a.flatten(0, -2), b, factors, table, len(table), tile, scaling, False, row_weights)
    return result if matrix.data_ptr() == result.data_ptr() else result.copy_(matrix.view(result.shape))


def grouped_gemm(*arguments: Any) -> Tensor:
    return _multiply(None, *arguments)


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
    row_weights: Tensor | None = None,
) -> None:
    _multiply(out, a, b, a_scale, b_scale, offs, recipe, sizes, bias, fast_accum, None, row_weights)


def _wgrad(
    a: Tensor, b: Tensor, scales: tuple[_Factors, _Factors], extents: Tensor, scaling: str, out: Tensor
) -> Tensor:
    groups, m, _ = out.shape
    if out.numel():
        tile = tiles.choose_tile(1 << 20, 1, scaling, _target(a.device))
        with torch.cuda.device(a.get_device()):
            row_tiles = groups * ceil_div(m, tile.tokens)
            _launch(out.flatten(0, 1), a, b, (*scales, None), extents, row_tiles, tile, scaling, True)
    return out


def wgrad_gemm(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, extents: Tensor, rows: int, recipe: str, dtype: torch.dtype
) -> Tensor:
    by_group = recipe in ROW_SCALED
    scales = _factors(a_scale, by_group), _factors(b_scale, by_group)
    out = a.new_empty(len(extents), len(a), len(b), dtype=dtype)
    return _wgrad(a, b, scales, extents, _scaling(recipe, False, a.device), out)


def wgrad_gemm_bf16(a: Tensor, b: Tensor, extents: Tensor, dtype: torch.dtype) -> Tensor:
    out = a.new_empty(len(extents), a.shape[-1], b.shape[-1], dtype=dtype)
    return _wgrad(a.flatten(0, -2), b.flatten(0, -2), (_Factors(extents),) * 2, extents, "bf16", out)
