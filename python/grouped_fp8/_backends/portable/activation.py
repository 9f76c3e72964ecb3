"""The gradient of an expert layer's activation, with what the GEMMs on either side of it need."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._formats.gates import ACTIVATIONS, Gate, gate_and_up
from ..._formats.storage import empty_quantized
from ..._formats.table import PER_ROW
from .groups import row_groups
from .prescale import store_prescaled
from .quantize import float_scale, store

NAN_EXPONENT = 1 << 20
GATE_BLOCK = 128  # the columns that `_gate_backward_blockwise` takes at a time


class ActivationGradients(NamedTuple):
    """`_activation_backward`'s results. One that was not asked for has no rows."""

    data: Tensor  # the gradient of `hidden`, `with_fp8`
    scale: Tensor
    exponents: Tensor  # if that carries `x_scale`
    plain: Tensor  # the same gradient in bfloat16, `with_plain`
    activated: Tensor  # in FP8 if it carries `dy_scale`; else in bfloat16, `with_activated`
    activated_exponents: Tensor
    weight_grads: Tensor
    prescaled: Tensor  # the gradient of `hidden` times `prescales`, in FP8
    prescaled_scale: Tensor


def empty_gradients(
    hidden: Tensor,
    grad: Tensor,
    weights: Tensor | None,
    x_scale: Tensor | None,
    dy_scale: Tensor | None,
    with_fp8: bool,
    with_plain: bool,
    with_activated: bool,
    with_prescaled: bool,
) -> ActivationGradients:
    def rows(wanted: bool) -> tuple[int, ...]:
        return tuple(hidden.shape[:-1]) if wanted else (0,)

    return ActivationGradients(
        *empty_quantized((*rows(with_fp8), hidden.shape[-1]), PER_ROW, hidden.device),
        hidden.new_empty(rows(x_scale is not None), dtype=torch.int32),
        hidden.new_empty((*rows(with_plain), hidden.shape[-1]), dtype=torch.bfloat16),
        grad.new_empty((*rows(with_activated), grad.shape[-1]))
        if dy_scale is None
        else empty_quantized(grad.shape, PER_ROW, grad.device)[0],
        hidden.new_empty(rows(dy_scale is not None), dtype=torch.int32),
        hidden.new_empty((0,) if weights is None else weights.shape, dtype=torch.float32),
        *empty_quantized((*rows(with_prescaled), hidden.shape[-1]), PER_ROW, hidden.device),
    )


def empty_dots(grad: Tensor, weights: Tensor | None) -> Tensor:
    """For `_gate_backward_blockwise`'s last result."""
    return grad.new_empty(grad.shape[-1] // GATE_BLOCK, 0 if weights is None else weights.numel(), dtype=torch.float32)


def power_of_two(exponent: Tensor) -> Tensor:
    """Exact, in float32."""
    return (exponent.long().clamp(-1000, 1000) + 1023 << 52).view(torch.float64).float()


def ceiling_power(amax: Tensor) -> Tensor:
    """The exponent of the least power of two under which a float32 `amax` fits FP8, as in MX's rceil."""
    return ((amax.view(torch.int32) + 0x1FFFFF >> 23) - 8).clamp_min(0) - 127


def _value_and_slope(x: Tensor, function: str, alpha: float) -> tuple[Tensor, Tensor]:
    if function in ("relu", "relu2"):
        value = x.relu()
        return (value, value.where(~(x > 0), 1)) if function == "relu" else (value.square(), 2 * value)
    if function == "gelu":
        share = torch.special.ndtr(x)
        return x * share, share + x * (-x.square() / 2).exp() / math.sqrt(2 * math.pi)
    linear, cubic = (alpha, 0.0) if function == "silu" else (math.sqrt(8 / math.pi), 0.044715 * x.square())
    share = (x * linear * (1 + cubic)).sigmoid()
    return x * share, share + x * share * (1 - share) * linear * (1 + 3 * cubic)


def _differentiate(hidden: Tensor, grad: Tensor, activation: str | Gate) -> tuple[Tensor, Tensor]:
    """The activation's result, and the gradient of its input."""
    if isinstance(activation, str):
        value, slope = _value_and_slope(hidden, activation, 1.0)
        return value, grad * slope
    gate, up = gate_and_up(hidden, activation.interleaved)
    limit = activation.limit or math.inf
    value, slope = _value_and_slope(gate.clamp(max=limit), activation.function, activation.alpha)
    factor = up.clamp(-limit, limit) + activation.up_bias
    halves = (grad * factor * slope).masked_fill(gate > limit, 0), (grad * value).masked_fill(up.abs() > limit, 0)
    return value * factor, torch.stack(halves, -1 if activation.interleaved else -2).flatten(-2)


def _store_carrying(data: Tensor, exponents: Tensor, rows: Tensor, other_scale: Tensor) -> Tensor:
    """Gives the factor that each row was multiplied by."""
    fraction, exponent = other_scale.frexp()
    amax = rows.abs().amax(-1) * (2 * fraction)
    power = ceiling_power(amax)
    factor = (2 * fraction * power_of_two(-power)).where(amax.isfinite(), torch.nan)
    store((data, exponents), rows * factor[..., None], (exponent - 1 + power).where(amax.isfinite(), NAN_EXPONENT))
    return factor


def _of_rows(values: Tensor, index: Tensor | None, used: Tensor) -> Tensor:
    return (values if index is None else values.flatten()[index]).float().where(used, 1)


def weighted_gradients(
    hidden: Tensor,
    grad: Tensor,
    used: Tensor,
    weights: Tensor | None,
    slot_of_row: Tensor | None,
    weight_grads: Tensor,
    options: tuple[Any, ...],
) -> tuple[Tensor, Tensor]:
    """The activation's result and its input's gradient, each times the row's weight. It fills `weight_grads`."""
    name, gate, alpha, limit, up_bias = options
    function = ACTIVATIONS.get(name)
    if gate is not None:
        function = Gate(name, alpha=alpha, limit=limit, up_bias=up_bias, interleaved=gate == "interleaved")
    hidden, grad = (each.float().where(used[..., None], 0) for each in (hidden, grad))
    activated, hidden_grad = _differentiate(hidden, grad, function if isinstance(function, Gate) else name)
    if weights is None:
        return activated, hidden_grad
    dots = (activated * grad).sum(-1).flatten()
    if slot_of_row is None:
        weight_grads.view(-1).copy_(dots)
    else:
        weight_grads.zero_().view(-1).index_add_(0, slot_of_row.clamp_min(0), dots)  # unused rows add 0
    weight = _of_rows(weights, slot_of_row, used)[..., None]
    return activated * weight, hidden_grad * weight


def backward(
    hidden: Tensor,
    grad: Tensor,
    offs: Tensor | None,
    sizes: Tensor | None,
    weights: Tensor | None,
    slot_of_row: Tensor | None,
    token_of_row: Tensor | None,
    x_scale: Tensor | None,
    dy_scale: Tensor | None,
    with_fp8: bool,
    with_plain: bool,
    with_activated: bool,
    activation: str,
    gate: str | None,
    alpha: float,
    limit: float | None,
    up_bias: float,
    prescales: Tensor | None,
    extents: Tensor | None,
) -> tuple[Tensor, ...]:
    wanted = (with_fp8, with_plain, with_activated, prescales is not None)
    results = empty_gradients(hidden, grad, weights, x_scale, dy_scale, *wanted)
    rows = hidden.shape[:-1]
    used = row_groups("experts", hidden, offs, sizes).locate(math.prod(rows))[2].view(rows)

    options = (activation, gate, alpha, limit, up_bias)
    activated, hidden_grad = weighted_gradients(hidden, grad, used, weights, slot_of_row, results.weight_grads, options)
    if x_scale is not None:
        factor = _store_carrying(results.data, results.exponents, hidden_grad, _of_rows(x_scale, token_of_row, used))
        results.scale.copy_(factor.reciprocal())
    elif with_fp8:
        scale = float_scale(hidden_grad.abs().amax(-1))
        store((results.data, results.scale), hidden_grad * scale.reciprocal()[..., None], scale)
    if prescales is not None and extents is not None:
        store_prescaled((results.prescaled, results.prescaled_scale), hidden_grad, prescales, extents)
    if with_plain:
        results.plain.copy_(hidden_grad)
    if dy_scale is not None:
        _store_carrying(
            results.activated, results.activated_exponents, activated, _of_rows(dy_scale, token_of_row, used)
        )
    elif with_activated:
        results.activated.copy_(activated)
    return tuple(results)
