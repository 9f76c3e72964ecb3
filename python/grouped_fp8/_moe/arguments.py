"""The argument rules of `moe` and `experts`. They run on every call, so they read each attribute once."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._arguments import autocast_dtype, check_device, check_group_count, check_integers, check_like
from .._formats.gates import ACTIVATIONS, ActivationName, Gate, as_function, gate_and_up, is_fusable, is_gated
from .._formats.recipe import Recipe, RecipeLike
from .._linear.accumulate import accumulating, check_accumulate
from .._linear.cache import WeightCache, check_cache
from .._linear.operands import Operand, check_recipe, choose_recipe, data_of
from .._ops.autograd import check_out_is_not_recorded

Activation = ActivationName | Gate | Callable[[Tensor], Tensor]
UpWeight = Operand | tuple[Operand, Operand]
UpBias = Tensor | tuple[Tensor, Tensor]


@dataclass(slots=True)
class Layer:
    """Checked weights and options. `ups` is one weight, or gate and up; `up_biases` has an entry for each."""

    function: str
    ups: tuple[Operand, ...]
    up_biases: tuple[Tensor | None, ...]
    down: Operand
    down_bias: Tensor | None
    activation: Any
    is_fused: bool  # whether the quantizer applies the activation
    recipe: Recipe
    dtype: torch.dtype  # of the result
    gemm_dtype: torch.dtype  # of what lies between the steps
    cache: WeightCache | None
    groups: int
    hidden: int  # the features of a token
    inner: int  # of an expert


def check_routing(x: Tensor, expert_ids: Tensor, expert_weights: Tensor, expert_map: Tensor | None) -> None:
    shape, device = x.shape, x.device
    if len(shape) != 2:
        raise ValueError(f"moe: x must be [T, H], got shape {list(shape)}; flatten its leading dimensions")
    check_integers("moe", "expert_ids", expert_ids, device)
    ids_shape = expert_ids.shape
    if len(ids_shape) != 2 or ids_shape[0] != shape[0]:
        raise ValueError(f"moe: expert_ids must be [T, k] with T = {shape[0]}, got shape {list(ids_shape)}")
    check_like("moe", "expert_weights", expert_weights, ids_shape, device)
    if expert_map is not None:
        check_integers("moe", "expert_map", expert_map, device)
        if expert_map.ndim != 1:
            raise ValueError(f"moe: expert_map must be 1-D, one entry a global id, got shape {list(expert_map.shape)}")


def _weight_shape(function: str, name: str, weight: Operand, device: torch.device) -> torch.Size:
    check_device(function, name, data_of(function, name, weight), device)
    shape = weight.shape
    if len(shape) != 3 or shape[1] == 0 or shape[2] == 0:
        raise ValueError(f"{function}: {name} must be [G, N, K], N and K positive, got shape {list(shape)}")
    return shape


def _as_pair(function: str, name: str, values: tuple[Operand, ...] | list[Operand]) -> tuple[Operand, Operand]:
    if len(values) != 2:
        raise ValueError(f"{function}: {name} must be one tensor or a pair (gate, up), got {len(values)} entries")
    return values[0], values[1]


def _up_biases(
    function: str, bias: UpBias | None, shape: torch.Size, is_pair: bool, activation: Activation, device: torch.device
) -> tuple[Tensor | None, ...]:
    """One for each of the up weights, whose shape is `shape`."""
    if bias is None:
        return (None, None) if is_pair else (None,)
    if is_pair and isinstance(bias, (tuple, list)):
        for index, half in enumerate(_as_pair(function, "bias_up", bias)):
            check_like(function, f"bias_up[{index}]", half, shape[:2], device)
        return tuple(bias)
    joined = check_like(function, "bias_up", bias, (shape[0], shape[1] * (1 + is_pair)), device)
    gate = as_function(activation)
    return gate_and_up(joined, isinstance(gate, Gate) and gate.interleaved) if is_pair else (joined,)


def checked_layer(
    function: str,
    x_name: str,
    x: Operand,
    x_data: Tensor,
    w_up: UpWeight,
    w_down: Operand,
    bias_up: UpBias | None,
    bias_down: Tensor | None,
    activation: Activation,
    recipe: RecipeLike | None,
    out: Tensor | None,
    cache: WeightCache | None,
) -> Layer:
    """Checks all but the routing or the groups. `x_data` is x's data, and has at least one dimension."""
    device, hidden = x_data.device, x_data.shape[-1]
    is_fused = is_fusable(activation)
    if not is_fused and not callable(activation):
        raise ValueError(
            f"{function}: activation must be a callable or one of {tuple(ACTIVATIONS)}, got {activation!r}"
        )
    ups = _as_pair(function, "w_up", w_up) if isinstance(w_up, (tuple, list)) else (w_up,)
    is_pair = len(ups) == 2
    up_shape = _weight_shape(function, "w_up", ups[0], device)
    if is_pair and (other := _weight_shape(function, "w_up[1]", ups[-1], device)) != up_shape:
        raise ValueError(f"{function}: w_up's gate and up must have one shape, got {list(up_shape)} and {list(other)}")
    down_shape = _weight_shape(function, "w_down", w_down, device)
    groups, width, inner = up_shape[0], up_shape[1], down_shape[2]
    if up_shape[2] != hidden or down_shape[0] != groups or down_shape[1] != hidden:
        raise ValueError(
            f"{function}: with H = {hidden}, w_up must be [G, width, H] and w_down [G, H, I], got shapes "
            f"{list(up_shape)} and {list(down_shape)}"
        )
    check_group_count(function, "w_up", groups)
    if is_fused:
        has_gate = is_gated(activation)
        if is_pair and not has_gate:
            raise ValueError(f"{function}: w_up as a pair (gate, up) needs a gated activation, got {activation!r}")
        if width != (needed := 2 * inner if has_gate and not is_pair else inner):
            raise ValueError(
                f"{function}: under {activation} with I = {inner}, {'each of ' if is_pair else ''}w_up needs {needed} "
                f"rows a group, got {width}"
            )

    recipe = choose_recipe(function, recipe, *ups, w_down, x)
    if not isinstance(x, Tensor):
        check_recipe(function, x_name, x, recipe, False)
    for up in ups:
        check_recipe(function, "w_up", up, recipe, True)
    check_recipe(function, "w_down", w_down, recipe, True)
    up_biases = _up_biases(function, bias_up, up_shape, is_pair, activation, device)
    if bias_down is not None:
        check_like(function, "bias_down", bias_down, (groups, hidden), device)
    if cache is not None:
        check_cache(function, cache)
    dtype = x.dtype if isinstance(x, Tensor) else torch.bfloat16
    if out is not None:
        dtype = check_like(function, "out", out, x_data.shape, device).dtype
        check_out_is_not_recorded(function, out, x, *ups, *up_biases, w_down, bias_down)
    if is_pair and is_fused and isinstance(gate := as_function(activation), Gate) and gate.interleaved:
        activation = replace(gate, interleaved=False)  # a pair's products are written as two halves
    gemm_dtype = (autocast_dtype(device) or dtype) if dtype == torch.float32 else dtype
    return Layer(
        function,
        ups,
        up_biases,
        w_down,
        bias_down,
        activation,
        is_fused,
        recipe,
        dtype,
        gemm_dtype,
        cache,
        groups,
        hidden,
        inner,
    )


def accumulating_layer(layer: Layer, accumulate: object) -> Layer:
    """For `accumulate=True`."""
    function, names = layer.function, ("w_up",) if len(layer.ups) == 1 else ("w_up[0]", "w_up[1]")
    check_accumulate(function, accumulate)
    ups = tuple(accumulating(function, name, up) for name, up in zip(names, layer.ups, strict=True))
    return replace(layer, ups=ups, down=accumulating(function, "w_down", layer.down))
