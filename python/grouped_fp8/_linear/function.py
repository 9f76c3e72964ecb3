"""grouped_linear: checks its arguments, quantizes what is plain, and runs one grouped GEMM."""

import torch
from torch import Tensor

from .._arguments import GroupList, autocast_dtype, check_device, check_float, check_groups, check_like
from .._formats.recipe import RecipeLike
from .._formats.table import format_of
from .._ops.autograd import check_out_is_not_recorded
from .._tensors.quantize import check_weight_shape
from .._tensors.tensor import QuantizedTensor, wrap
from .accumulate import accumulating, check_accumulate
from .autograd import linear
from .cache import WeightCache, check_cache
from .operands import Operand, check_recipe, choose_recipe, data_of

_NAME = "grouped_linear"


def _check_layout(
    x: Tensor, weight: Operand, offs: GroupList | None, sizes: GroupList | None
) -> tuple[Tensor | None, Tensor | None]:
    """Checks that the shapes and groups form one of the four layouts."""
    shape, weight_shape = x.shape, weight.shape
    check_weight_shape(_NAME, "weight", weight_shape)
    if len(shape) == 0 or shape[-1] != weight_shape[-1]:
        raise ValueError(
            f"{_NAME}: x and weight must end in the same K, got shapes {list(shape)} and {list(weight_shape)}; "
            "weights are [G, N, K]"
        )
    if len(weight_shape) == 3:
        return check_groups(_NAME, "x", x, offs, sizes, weight_shape[0])
    if offs is not None or sizes is not None:
        name = "offs" if offs is not None else "sizes"
        raise ValueError(f"{_NAME}: {name} needs weight as [G, N, K], got shape {list(weight_shape)}")
    return None, None


def _choose_dtype(out_dtype: torch.dtype | None, out: Tensor | None, x: Operand, device: torch.device) -> torch.dtype:
    if out_dtype is not None:
        check_float(_NAME, "out_dtype", out_dtype)
        if out is not None and out.dtype != out_dtype:
            raise ValueError(f"{_NAME}: out_dtype must be out's dtype ({out.dtype}), got {out_dtype}")
        return out_dtype
    if out is not None:
        return out.dtype
    return autocast_dtype(device) or (torch.bfloat16 if isinstance(x, QuantizedTensor) else x.dtype)


def _as_rows(x: Operand) -> Operand:
    if not isinstance(x, QuantizedTensor):
        return x.reshape(-1, x.shape[-1])
    format, scale = format_of(x.recipe.name, False), x.scale
    if format.granularity != "tensor":
        scale = scale.reshape(-1, scale.shape[-1]) if format.has_blocks else scale.reshape(-1)
    return wrap(x.data.reshape(-1, x.shape[-1]), scale, x.recipe)


def grouped_linear(
    x: Operand,
    weight: Operand,
    offs: GroupList | None = None,
    *,
    sizes: GroupList | None = None,
    bias: Tensor | None = None,
    recipe: RecipeLike | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    cache: WeightCache | None = None,
    accumulate: bool = False,
) -> Tensor:
    """Multiplies each group of `x`'s rows by the transpose of that group's weight, in FP8.

    | layout  | x         | weight    | groups                           | result    |
    | stacked | [M, K]    | [G, N, K] | offs (cumulative ends) or sizes  | [M, N]    |
    | masked  | [G, C, K] | [G, N, K] | sizes (valid rows of each slab)  | [G, C, N] |
    | batched | [G, C, K] | [G, N, K] | neither                          | [G, C, N] |
    | dense   | [..., K]  | [N, K]    | neither                          | [..., N]  |

    A plain tensor is bfloat16, float16 or float32. The result is differentiable in every plain tensor.

    Args:
        x, weight: plain, and then quantized on every call; or quantized.
        offs, sizes: `[G]`, int32 or int64, or a list. Bad values raise on the host; in a GPU tensor they make the
            whole result NaN.
        bias: `[G, N]`, or `[N]` when dense; plain.
        recipe: defaults to the weight's, else `x`'s, else rowwise.
        out_dtype: defaults to `out`'s, else the autocast dtype, else a plain `x`'s, else bfloat16.
        out: of the result's shape, plain, written in place. It does not support autograd.
        cache: keeps the FP8 forms of a plain weight between calls.
        accumulate: backward adds the weight's gradient straight into its `main_grad`, if it has one, and else into its
            `grad`. The weight must be a leaf.

    Returns:
        The product. Rows outside every group are zero or, in `out`, left as they were.

    Example:
        >>> weight = g8.quantize_weight(torch.randn(3, 64, 128), "rowwise")
        >>> g8.grouped_linear(torch.randn(10, 128), weight, torch.tensor([4, 4, 10])).shape
        torch.Size([10, 64])
    """
    x_data, weight_data = data_of(_NAME, "x", x), data_of(_NAME, "weight", weight)
    device = x_data.device
    check_device(_NAME, "weight", weight_data, device)
    recipe = choose_recipe(_NAME, recipe, weight, x)
    check_recipe(_NAME, "x", x, recipe, False)
    check_recipe(_NAME, "weight", weight, recipe, True)
    offs, sizes = _check_layout(x_data, weight, offs, sizes)
    if bias is not None:
        check_like(_NAME, "bias", bias, weight_data.shape[:-1], device)
    if out is not None:
        check_like(_NAME, "out", out, (*x_data.shape[:-1], weight_data.shape[-2]), device)
    out_dtype = _choose_dtype(out_dtype, out, x, device)
    if cache is not None:
        check_cache(_NAME, cache)
    if out is not None:
        check_out_is_not_recorded(_NAME, x, weight, bias, out)
    if accumulate is not False:
        check_accumulate(_NAME, accumulate)
        weight = accumulating(_NAME, "weight", weight)

    if weight_data.ndim == 2 and x_data.ndim != 2:
        shape = (*x_data.shape[:-1], weight_data.shape[0])
        rows_out = out.view(-1, shape[-1]) if out is not None and out.is_contiguous() else None
        result = linear(_NAME, _as_rows(x), weight, None, None, bias, recipe, out_dtype, cache, rows_out)
        if out is None:
            return result.view(shape)
        return out if rows_out is not None else out.copy_(result.view(shape))
    return linear(_NAME, x, weight, offs, sizes, bias, recipe, out_dtype, cache, out)
