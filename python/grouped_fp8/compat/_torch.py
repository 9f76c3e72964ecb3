"""Stand-ins for torch's grouped GEMMs."""

import torch
from torch import Tensor

from .. import Recipe, RecipeName, grouped_linear
from .._arguments import as_group_tensor, check_float, check_tensor
from ._products import check_fp8, mx_over_rows, over_k_groups, row_scales, rowwise

MX_SCALE_DTYPES = (torch.float8_e8m0fnu, torch.uint8)


def grouped_mm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    recipe: Recipe | RecipeName = "rowwise",
) -> Tensor:
    """Stands in for `torch._grouped_mm`. It quantizes both operands, and is differentiable.

    Args:
        a, b: `[M, K]` or `[G, C, K]` by `[G, K, N]`; or `[G, M, K]` by `[K, N]`. Plain tensors, or both DTensors.
        offs: `[G]` integers, where each group ends along M or N of the 2-D operand.
        bias: `[G, N]`, for a plain `b` of `[G, K, N]`.
        out_dtype: as for `grouped_linear`.
        recipe: how the operands are quantized.

    Example:
        >>> g8.compat.grouped_mm(torch.randn(6, 64), torch.randn(2, 64, 32), torch.tensor([2, 6])).shape
        torch.Size([6, 32])
    """
    check_tensor("grouped_mm", "a", a)
    check_tensor("grouped_mm", "b", b)
    if (a.ndim, b.ndim) not in ((2, 3), (3, 3), (3, 2)) or a.shape[-1] != b.shape[-2]:
        remedy = "; groups along K are a weight gradient, which autograd computes" if a.ndim == b.ndim == 2 else ""
        raise ValueError(
            "grouped_mm: a by b must be [M, K] or [G, C, K] by [G, K, N], or [G, M, K] by [K, N], got shapes "
            f"{list(a.shape)} and {list(b.shape)}{remedy}"
        )
    is_sharded = hasattr(a, "device_mesh") or hasattr(b, "device_mesh")
    if bias is not None and (is_sharded or b.ndim == 2):
        raise ValueError("grouped_mm: bias needs b as a plain [G, K, N] tensor; add it to the result instead")
    if b.ndim == 2:
        return grouped_mm(b.T, a.mT, offs, None, out_dtype, recipe=recipe).T.contiguous()

    def multiply(a: Tensor, b: Tensor, offs: Tensor | None) -> Tensor:
        return grouped_linear(a, b.mT, offs, bias=bias, recipe=recipe, out_dtype=out_dtype)

    if is_sharded:
        from ._sharded import sharded_product  # here, because DTensor is slow to import and some builds lack it

        return sharded_product(multiply, a, b, offs)
    return multiply(a, b, offs)


def check_pair(function: str, names: tuple[str, str], a: Tensor, b: Tensor, offs: Tensor | None) -> None:
    check_fp8(function, names[0], a, 2, 3)
    check_fp8(function, names[1], b, 2, 3)
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"{function}: {names[0]} must be [.., M, K] and {names[1]} [.., K, N], got shapes {list(a.shape)} and "
            f"{list(b.shape)}"
        )
    if (offs is None) != (a.ndim == b.ndim == 3):
        raise ValueError(f"{function}: offsets are needed if, and only if, an operand is 2-D")


def scaled_grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """Stands in for `torch._scaled_grouped_mm`: every rowwise form, and MXFP8 with a 2-D `mat_a`.

    `offs` divides M in 2d-3d, N in 3d-2d and K in 2d-2d. Sums over groups of K, and MXFP8 ones, are always precise.
    """
    function = "scaled_grouped_mm"
    check_pair(function, ("mat_a", "mat_b"), mat_a, mat_b, offs)
    check_tensor(function, "scale_a", scale_a)
    if isinstance(scale_b, torch.nn.functional.ScalingType | list):
        raise TypeError(f"{function}: takes torch._{function}'s arguments; for these, use compat.functional.{function}")
    check_tensor(function, "scale_b", scale_b)
    if bias is not None or scale_result is not None:
        raise ValueError(f"{function}: takes no bias or scale_result, as the original takes none; use grouped_linear")
    dtype = out_dtype or torch.bfloat16
    check_float(function, "out_dtype", dtype)
    a, b, is_mx = mat_a, mat_b.mT, scale_a.dtype in MX_SCALE_DTYPES
    if is_mx and a.ndim == 3:
        raise ValueError(f"{function}: MXFP8 needs mat_a as [M, K], got shape {list(a.shape)}")
    if offs is not None and a.ndim == b.ndim == 2:
        if not is_mx:
            groups = len(as_group_tensor(function, "offs", offs, a.device, a.shape[1]))
            scale_a = row_scales(function, "scale_a", scale_a, (groups, len(a)), a.device)
            scale_b = row_scales(function, "scale_b", scale_b, (groups, len(b)), a.device)
        return over_k_groups(function, (a, b), (scale_a, scale_b), offs, "mxfp8" if is_mx else "rowwise", dtype)
    if offs is not None and is_mx:
        return mx_over_rows(a, b, scale_a, scale_b, offs, dtype)

    left, right = rowwise(function, "scale_a", a, scale_a), rowwise(function, "scale_b", b, scale_b)
    recipe = Recipe("rowwise", fast_accum=use_fast_accum)
    if b.ndim == 2:
        return grouped_linear(right, left, offs, recipe=recipe, out_dtype=dtype).T.contiguous()
    return grouped_linear(left, right, offs, recipe=recipe, out_dtype=dtype)
