"""The expert layer's public functions."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from .._arguments import GroupList, check_groups, check_like
from .._formats.recipe import RecipeLike
from .._linear.cache import WeightCache
from .._linear.operands import Operand, data_of
from .._ops.autograd import check_out_is_not_recorded
from . import steps
from .arguments import Activation, UpBias, UpWeight, accumulating_layer, check_routing, checked_layer
from .chunks import is_over
from .paths import on_rows, on_tokens
from .rows import Picks, SortedRows

# Hopper has kernels for so few, which are faster than `fast_accum`.
MAX_FEW_TOKENS = 4


def moe(
    x: Operand,
    w_up: UpWeight,
    w_down: Operand,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: Activation = "swiglu",
    recipe: RecipeLike | None = None,
    bias_up: UpBias | None = None,
    bias_down: Tensor | None = None,
    weight_input: bool = False,
    expert_map: Tensor | None = None,
    out: Tensor | None = None,
    cache: WeightCache | None = None,
    accumulate: bool = False,
) -> Tensor:
    """Runs each token through its experts, and returns their weighted sum.

    There are T tokens of H features, G experts of I features, and k picks for each token. A plain tensor is bfloat16,
    float16 or float32. The result is differentiable in every plain tensor, and has the same bits whether or not
    autograd records.

    Args:
        x: `[T, H]`, plain or quantized.
        w_up: `[G, 2I, H]`; `[G, I, H]` if the activation has no gate; or a pair (gate, up), each `[G, I, H]`. Plain or
            quantized.
        w_down: `[G, H, I]`, plain or quantized.
        expert_ids: `[T, k]`, int32 or int64. An id that names no expert here contributes nothing.
        expert_weights: `[T, k]`, plain.
        activation: a name or a `Gate`, which runs inside the quantizer; or a callable on `[T * k, width]`.
        recipe: defaults to that of a quantized weight, else a quantized `x`'s, else rowwise.
        bias_up: `[G, width]`, plain, in the column order that the activation reads. With a pair of weights it may
            be a pair too.
        bias_down: `[G, H]`, plain.
        weight_input: applies the routing weight before the expert and not after it, as Llama4 does.
        expert_map: `[E]`, int32 or int64, from the global ids in `expert_ids` to local ones; -1 for an expert that
            another rank holds.
        out: `[T, H]`, plain, written in place. It may be `x`. It does not support autograd.
        cache: keeps the FP8 forms of plain weights between calls.
        accumulate: backward adds each weight's gradient straight into its `main_grad`, if it has one, and else into its
            `grad`. The weights must be leaves.

    Returns:
        `[T, H]` in `out`'s dtype, else a plain `x`'s, else bfloat16.

    Example:
        >>> x, w_up, w_down = torch.randn(5, 128), torch.randn(4, 2 * 64, 128), torch.randn(4, 128, 64)
        >>> weights, ids = torch.randn(5, 4).softmax(-1).topk(2)
        >>> g8.moe(x, w_up, w_down, ids, weights, recipe="blockwise").shape
        torch.Size([5, 128])
    """
    data = data_of("moe", "x", x)
    check_routing(data, expert_ids, expert_weights, expert_map)
    layer = checked_layer("moe", "x", x, data, w_up, w_down, bias_up, bias_down, activation, recipe, out, cache)
    if out is not None:
        check_out_is_not_recorded("moe", expert_weights)
    if layer.recipe.fast_accum and is_over(MAX_FEW_TOKENS + 1, data.shape[0]):
        layer = replace(layer, recipe=replace(layer.recipe, fast_accum=False))
    if accumulate is not False:
        layer = accumulating_layer(layer, accumulate)
    return on_tokens(layer, x, Picks(expert_ids, expert_weights, expert_map, weight_input), out)


def experts(
    rows: Operand,
    w_up: UpWeight,
    w_down: Operand,
    offs: GroupList | None = None,
    *,
    sizes: GroupList | None = None,
    row_weights: Tensor | None = None,
    activation: Activation = "swiglu",
    recipe: RecipeLike | None = None,
    bias_up: UpBias | None = None,
    bias_down: Tensor | None = None,
    out: Tensor | None = None,
    cache: WeightCache | None = None,
    accumulate: bool = False,
) -> Tensor:
    """Runs rows that are already sorted by expert through their experts.

    The weights, biases, `activation`, `recipe`, `cache` and `accumulate` are as in `moe`, and so are the gradients.

    Args:
        rows: `[M, H]` or `[G, C, H]`, plain or quantized.
        offs: `[G]`, int32 or int64, where each expert's rows end in `[M, H]`.
        sizes: `[G]`, int32 or int64, each expert's number of rows in `[M, H]`, or the rows in use in its slab of
            `[G, C, H]`. With neither `offs` nor `sizes`, every slab is full.
        row_weights: `[M]` or `[G, C]`, plain. Each row of the result is multiplied by its entry.
        out: of `rows`' shape, plain, written in place. It may be `rows`. It does not support autograd.

    Returns:
        `rows`' shape, in `out`'s dtype, else plain `rows`', else bfloat16. Rows outside every group are zero or, in
        `out`, left as they were.

    Example:
        >>> rows, w_up, w_down = torch.randn(10, 128), torch.randn(3, 2 * 64, 128), torch.randn(3, 128, 64)
        >>> g8.experts(rows, w_up, w_down, sizes=[4, 0, 6], row_weights=torch.rand(10)).shape
        torch.Size([10, 128])
    """
    data = data_of("experts", "rows", rows)
    if data.ndim not in (2, 3):
        raise ValueError(f"experts: rows must be [M, H] or [G, C, H], got shape {list(data.shape)}")
    layer = checked_layer(
        "experts", "rows", rows, data, w_up, w_down, bias_up, bias_down, activation, recipe, out, cache
    )
    offs, sizes = check_groups("experts", "rows", data, offs, sizes, layer.groups)
    if row_weights is not None:
        check_like("experts", "row_weights", row_weights, data.shape[:-1], data.device)
        if out is not None:
            check_out_is_not_recorded("experts", row_weights)
    if accumulate is not False:
        layer = accumulating_layer(layer, accumulate)
    return on_rows(layer, rows, SortedRows(offs, sizes), row_weights, out)


def adapted_moe(
    adapters: Sequence[steps.Adapter],
    x: Tensor,
    w_up: UpWeight,
    w_down: Operand,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: Activation,
    recipe: RecipeLike,
    bias_up: UpBias | None,
    bias_down: Tensor | None,
) -> Tensor:
    """`moe` with low-rank adapters beside its weights, for `grouped_fp8.hf`."""
    check_routing(x, expert_ids, expert_weights, None)
    layer = checked_layer("moe", "x", x, x, w_up, w_down, bias_up, bias_down, activation, recipe, None, None)
    return steps.on_tokens(layer, x, Picks(expert_ids, expert_weights, None, False), None, adapters)
