"""grouped_linear: checks its arguments, quantizes what is plain, and runs one grouped GEMM."""

import torch
from torch import Tensor

from .. import _ops
from .._arguments import GroupList, check_beside, check_device, check_float, check_groups
from .._formats.quantize import check_weight_shape
from .._formats.recipe import BLOCK, Recipe, kernel_recipe
from .._formats.tensor import QuantizedTensor, wrap
from .autograd import differentiable_linear
from .operands import Operand, check_recipe, choose_recipe, data_of, fp8_activation, fp8_weight, needs_grad

_NAME = "grouped_linear"


def _check_layout(
    x: Tensor, weight: Tensor, offs: GroupList | None, sizes: GroupList | None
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


def _choose_dtype(out_dtype: torch.dtype | None, out: Tensor | None, x: Operand, device_type: str) -> torch.dtype:
    if out_dtype is not None:
        check_float(_NAME, "out_dtype", out_dtype)
        if out is not None and out.dtype != out_dtype:
            raise ValueError(f"{_NAME}: out_dtype must be out's dtype ({out.dtype}), got {out_dtype}")
        return out_dtype
    if out is not None:
        return out.dtype
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return torch.bfloat16 if isinstance(x, QuantizedTensor) else x.dtype


def _as_rows(x: Operand) -> Operand:
    if not isinstance(x, QuantizedTensor):
        return x.reshape(-1, x.shape[-1])
    scale = x.scale
    if x.recipe.name != "tensorwise":
        scale = scale.reshape(-1, scale.shape[-1]) if x.recipe.name in BLOCK else scale.reshape(-1)
    return wrap(x.data.reshape(-1, x.shape[-1]), scale, x.recipe)


def grouped_linear(
    x: Operand,
    weight: Operand,
    offs: GroupList | None = None,
    *,
    sizes: GroupList | None = None,
    bias: Tensor | None = None,
    recipe: Recipe | str | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Multiplies each group of `x`'s rows by the transpose of that group's weight, in FP8.

    | layout  | x         | weight    | groups                           | result    |
    | stacked | [M, K]    | [G, N, K] | offs (cumulative ends) or sizes  | [M, N]    |
    | masked  | [G, C, K] | [G, N, K] | sizes (valid rows of each slab)  | [G, C, N] |
    | batched | [G, C, K] | [G, N, K] | neither                          | [G, C, N] |
    | dense   | [..., K]  | [N, K]    | neither                          | [..., N]  |

    Plain operands are quantized by `recipe`, which defaults to the weight's, else `x`'s, else rowwise.
    Rows outside every group come out as zero or, with `out`, are left untouched. Bad offsets or sizes raise
    on the host; in a GPU tensor they make the whole result NaN. Differentiable in a plain `x`, a plain `weight`
    and `bias`.
    """
    x_data, weight_data = data_of(_NAME, "x", x), data_of(_NAME, "weight", weight)
    device = x_data.device
    check_device(_NAME, "weight", weight_data, device)
    recipe = choose_recipe(_NAME, recipe, weight, x)
    check_recipe(_NAME, "x", x, recipe, False)
    check_recipe(_NAME, "weight", weight, recipe, True)
    offs, sizes = _check_layout(x_data, weight_data, offs, sizes)
    if bias is not None:
        check_beside(_NAME, "bias", bias, weight_data.shape[:-1], device)
    if out is not None:
        check_beside(_NAME, "out", out, (*x_data.shape[:-1], weight_data.shape[-2]), device)
    out_dtype = _choose_dtype(out_dtype, out, x, device.type)
    is_recorded = needs_grad(x, weight, bias, out)
    if is_recorded and out is not None:
        raise ValueError(f"{_NAME}: out= does not support autograd, but an argument requires grad; use torch.no_grad()")

    if weight_data.ndim == 2 and x_data.ndim != 2:
        shape = (*x_data.shape[:-1], weight_data.shape[0])
        rows_out = out.view(-1, shape[-1]) if out is not None and out.is_contiguous() else None
        result = grouped_linear(_as_rows(x), weight, bias=bias, recipe=recipe, out_dtype=out_dtype, out=rows_out)
        if out is None:
            return result.view(shape)
        return out if rows_out is not None else out.copy_(result.view(shape))

    if is_recorded:
        return differentiable_linear(x, weight, offs, sizes, bias, recipe, out_dtype)
    a, a_scale = fp8_activation(x, recipe, offs, sizes)
    b, b_scale = fp8_weight(weight, recipe)
    arguments = (a, b, a_scale, b_scale, offs, kernel_recipe(recipe), sizes, bias, recipe.fast_accum)
    if out is None:
        return _ops.grouped_gemm(*arguments, out_dtype)
    _ops.grouped_gemm_out(out, *arguments)
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(out)  # so that a graph which saved `out` notices the write
    return out
