"""Stand-ins for FBGEMM's and MSLK's FP8 GEMMs. The argument names are theirs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._arguments import check_like, check_tensor
from .._formats.quantize import quantize
from .._formats.recipe import Recipe
from .._formats.tensor import QuantizedTensor
from .._linear.function import grouped_linear
from ._products import by_columns, check_fp8, mx_by_rows, rowwise
from ._torch import check_pair

_BF16 = torch.bfloat16


def _operands(
    function: str, XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, weight_dims: int
) -> tuple[QuantizedTensor, QuantizedTensor]:
    check_fp8(function, "XQ", XQ)
    check_fp8(function, "WQ", WQ, weight_dims)
    return rowwise(function, "x_scale", XQ, x_scale), rowwise(function, "w_scale", WQ, w_scale)


def f8f8bf16_rowwise_grouped(
    XQ: Sequence[Tensor], WQ: Sequence[Tensor], x_scale: Sequence[Tensor], w_scale: Sequence[Tensor]
) -> list[Tensor]:
    """One `[M, K]` by `[N, K]` product for each entry of the lists, whose shapes may differ. Each is its own launch."""
    function = "f8f8bf16_rowwise_grouped"
    lengths = [len(each) for each in (XQ, WQ, x_scale, w_scale)]
    if min(lengths) != max(lengths):
        raise ValueError(
            f"{function}: XQ, WQ, x_scale and w_scale need one entry for each group, got lengths {lengths}"
        )
    groups = [_operands(function, *group, 2) for group in zip(XQ, WQ, x_scale, w_scale, strict=True)]
    return [grouped_linear(x, w, out_dtype=_BF16) for x, w in groups]


def f8f8bf16_rowwise_grouped_stacked(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, M_sizes: Tensor
) -> Tensor:
    """`[M, K]` by `[G, N, K]`, with each group's rows in `M_sizes`."""
    x, w = _operands("f8f8bf16_rowwise_grouped_stacked", XQ, WQ, x_scale, w_scale, 3)
    return grouped_linear(x, w, sizes=M_sizes, out_dtype=_BF16)


def f8f8bf16_rowwise_grouped_dynamic(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    zero_start_index_M: Tensor,
    zeroing_output_tensor: bool = True,
) -> Tensor:
    """`[G, C, K]` by `[G, N, K]`, with each slab's valid rows. The others are zero, or else uninitialized."""
    x, w = _operands("f8f8bf16_rowwise_grouped_dynamic", XQ, WQ, x_scale, w_scale, 3)
    out = None if zeroing_output_tensor else XQ.new_empty(*XQ.shape[:-1], WQ.shape[1], dtype=_BF16)
    return grouped_linear(x, w, sizes=zero_start_index_M, out_dtype=_BF16, out=out)


def mx8mx8bf16_grouped_mm(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, offsets: Tensor, output: Tensor | None = None
) -> Tensor:
    """`[M, K]` by `[G, K, N]` over groups of M, or by `[K, N]` over groups of K. Scales are blocked."""
    function = "mx8mx8bf16_grouped_mm"
    check_fp8(function, "XQ", XQ, 2)
    check_pair(function, ("XQ", "WQ"), XQ, WQ, offsets)
    if output is not None:
        check_tensor(function, "output", output)
    dtype = _BF16 if output is None else output.dtype
    if WQ.ndim == 3:
        return mx_by_rows(XQ, WQ.mT, x_scale, w_scale, offsets, dtype, output)
    if output is not None:
        check_like(function, "output", output, (len(offsets), len(XQ), WQ.shape[1]), XQ.device)
    result = by_columns(function, (XQ, WQ.mT), (x_scale, w_scale), offsets, "mxfp8", dtype)
    return result if output is None else output.copy_(result)


def matmul_fp8_row(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None = None, *, fp8_fast_accum: bool = True
) -> Tensor:
    """`[..., K]` by `[N, K]`."""
    function = "matmul_fp8_row"
    check_fp8(function, "a", a)
    check_fp8(function, "b", b, 2)
    x, w = rowwise(function, "a_scale", a, a_scale), rowwise(function, "b_scale", b, b_scale)
    with torch.no_grad():  # the original has no gradient, even for a bias that is a parameter
        return grouped_linear(x, w, bias=bias, recipe=Recipe("rowwise", fast_accum=fp8_fast_accum), out_dtype=_BF16)


def quantize_fp8_row(a: Tensor, scale_ub: Tensor | float | None = None) -> tuple[Tensor, Tensor]:
    """The data, and one scale a row. `scale_ub` caps a row's maximum."""
    result = quantize(a, "rowwise", amax_limit=scale_ub)
    return result.data.contiguous(), result.scale
