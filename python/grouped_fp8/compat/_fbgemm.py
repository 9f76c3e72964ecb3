"""Stand-ins for FBGEMM's and MSLK's FP8 GEMMs. The argument names are theirs."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import QuantizedTensor, Recipe, grouped_linear, quantize
from .._arguments import check_device, check_float, check_like, check_tensor
from ._products import check_fp8, mx_over_rows, over_k_groups, rowwise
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


def f8f8bf16_rowwise_grouped_cat(
    XQ: Sequence[Tensor], WQ: Sequence[Tensor], x_scale: Sequence[Tensor], w_scale: Sequence[Tensor]
) -> Tensor:
    """The results of `f8f8bf16_rowwise_grouped`, which must share N, one under another."""
    return torch.cat(f8f8bf16_rowwise_grouped(XQ, WQ, x_scale, w_scale))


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
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    offsets: Tensor,
    output: Tensor | None = None,
    actual_num_tokens: int | None = None,
) -> Tensor:
    """`[M, K]` by `[G, K, N]` over groups of M, or by `[K, N]` over groups of K. Scales are blocked.

    `actual_num_tokens` changes nothing, because the kernel reads the rows in use from `offsets`.
    """
    function = "mx8mx8bf16_grouped_mm"
    check_fp8(function, "XQ", XQ, 2)
    check_pair(function, ("XQ", "WQ"), XQ, WQ, offsets)
    if output is not None:
        check_tensor(function, "output", output)
    dtype = _BF16 if output is None else output.dtype
    if WQ.ndim == 3:
        return mx_over_rows(XQ, WQ.mT, x_scale, w_scale, offsets, dtype, output)
    if output is not None:
        check_like(function, "output", output, (len(offsets), len(XQ), WQ.shape[1]), XQ.device)
    result = over_k_groups(function, (XQ, WQ.mT), (x_scale, w_scale), offsets, "mxfp8", dtype)
    return result if output is None else output.copy_(result)


def matmul_fp8_row(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None,
    b_scale: Tensor,
    bias: Tensor | None = None,
    dot_out_dtype: torch.dtype | None = None,
    allow_tf32: bool = True,
    fp8_fast_accum: bool = True,
    imprecise_acc: bool = False,
    tma_persistent: bool = True,
    no_use_persistent: bool | None = None,
    use_warp_specialization: bool = False,
) -> Tensor:
    """`[..., K]` by `[N, K]`, in `dot_out_dtype` or bfloat16. With no `a_scale`, `a` is taken as it is.

    `allow_tf32` and the flags after `fp8_fast_accum` choose among the original's Triton kernels, and change nothing.
    """
    function, dtype = "matmul_fp8_row", dot_out_dtype or _BF16
    check_fp8(function, "a", a)
    check_fp8(function, "b", b, 2)
    check_float(function, "dot_out_dtype", dtype)
    a_scale = a.new_ones(a.shape[:-1], dtype=torch.float32) if a_scale is None else a_scale
    x, w = rowwise(function, "a_scale", a, a_scale), rowwise(function, "b_scale", b, b_scale)
    with torch.no_grad():  # the original has no gradient, even for a bias that is a parameter
        return grouped_linear(x, w, bias=bias, recipe=Recipe("rowwise", fast_accum=fp8_fast_accum), out_dtype=dtype)


def _quantize_used_rows(a: Tensor, scale_ub: Tensor | float | None, sizes: Tensor) -> tuple[Tensor, Tensor]:
    function = "quantize_fp8_row"
    check_tensor(function, "zero_start_index_M", sizes)
    check_device(function, "zero_start_index_M", sizes, a.device)
    if a.ndim < 2 or sizes.numel() != a.shape[:-2].numel():
        raise ValueError(
            f"{function}: zero_start_index_M needs one count for each matrix of a, got shapes {list(sizes.shape)} "
            f"and {list(a.shape)}"
        )
    slabs, sizes = a.reshape(sizes.numel(), *a.shape[-2:]), sizes.flatten().clamp(0, a.shape[-2])
    result = quantize(slabs, "rowwise", amax_limit=scale_ub, sizes=sizes)
    is_used = torch.arange(a.shape[-2], device=a.device) < sizes[:, None]
    data = result.data.view(torch.uint8).where(is_used[..., None], 0).view(result.data.dtype)
    return data.reshape(a.shape), result.scale.where(is_used, 1.0).reshape(a.shape[:-1])


def quantize_fp8_row(
    a: Tensor,
    scale_ub: Tensor | float | None = None,
    zero_start_index_M: Tensor | None = None,
    use_triton: bool = True,
    output_device: torch.device | None = None,
    align_rows_to: int | None = None,
    eps_opt: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantizes `[..., K]`, and returns the data and one scale a row.

    Args:
        scale_ub: a cap on a row's maximum.
        zero_start_index_M: how many rows of each matrix in `a` are in use. The others are not read, and become zero.
        use_triton: changes nothing.
        output_device: where the results go.
        align_rows_to: pads K with zeros to a multiple of this.
        eps_opt: a floor under a row's maximum, which costs a copy of `a`. The original's default is 1 / 512.
    """
    check_tensor("quantize_fp8_row", "a", a)
    check_float("quantize_fp8_row", "a", a.dtype)
    if align_rows_to is not None and align_rows_to < 1:
        raise ValueError(f"quantize_fp8_row: align_rows_to must be positive, got {align_rows_to}")
    # A column that holds the floor takes part in each row's maximum, and is then dropped.
    values = pad(a.float(), (0, 1), value=eps_opt) if eps_opt else a
    if zero_start_index_M is None:
        result = quantize(values, "rowwise", amax_limit=scale_ub)
        data, scale = result.data, result.scale
    else:
        data, scale = _quantize_used_rows(values, scale_ub, zero_start_index_M)
    data = data[..., : a.shape[-1]]
    if padding := -a.shape[-1] % (align_rows_to or 1):
        data = pad(data.view(torch.uint8), (0, padding)).view(data.dtype)
    return data.contiguous().to(output_device), scale.to(output_device)
