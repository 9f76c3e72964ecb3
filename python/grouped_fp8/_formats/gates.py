"""The activations that the quantizers can apply, and the same functions in plain PyTorch."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from math import inf
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

GateFunction = Literal["silu", "gelu", "gelu_tanh", "relu"]
ActivationName = Literal["relu", "relu2", "gelu", "silu", "swiglu", "geglu", "gpt_oss"]
# The operators' arguments activation, gate, alpha, limit and up_bias.
ActivationOptions = tuple[str | None, str | None, float, float | None, float]

GPT_OSS_ALPHA, GPT_OSS_LIMIT = 1.702, 7.0


def _relu2(x: Tensor) -> Tensor:
    return functional.relu(x).square()


def _gelu_tanh(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


_GATE_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": _gelu_tanh,
    "relu": functional.relu,
}


@dataclass(frozen=True)
class Gate:
    """A gated activation: `function(min(gate, limit)) * (clamp(up, -limit, limit) + up_bias)`.

    It is taken wherever an activation's name is, and runs inside the quantizer as a name does. Calling it on a
    tensor `[..., 2I]` computes the same in plain PyTorch, and gives `[..., I]`.

    Args:
        function: "silu", "gelu" (the erf form), "gelu_tanh" or "relu".
        alpha: for "silu" only, which is `g * sigmoid(alpha * g)`.
        limit: a positive number, or None for no clamp.
        up_bias: added to `up` after its clamp.
        interleaved: whether gate and up are the even and odd columns. Otherwise they are the two halves.

    Example:
        >>> g8.Gate("relu", limit=2)(torch.tensor([3.0, -1.0, 0.5, 9.0]))
        tensor([1., 0.])
    """

    function: GateFunction = "silu"
    _: KW_ONLY
    alpha: float = 1.0
    limit: float | None = None
    up_bias: float = 0.0
    interleaved: bool = False

    def __post_init__(self) -> None:
        if self.function not in tuple(_GATE_FUNCTIONS):
            raise ValueError(f"Gate: function must be one of {tuple(_GATE_FUNCTIONS)}, got {self.function!r}")
        limit = inf if self.limit is None else self.limit
        for field, value in (("alpha", self.alpha), ("limit", limit), ("up_bias", self.up_bias)):
            if not isinstance(value, (int, float)) or isinstance(value, bool):
                raise TypeError(f"Gate: {field} must be a number, got {value!r}")
            if field != "limit" and not -inf < value < inf:
                raise ValueError(f"Gate: {field} must be finite, got {value}")
        if not limit > 0:
            raise ValueError(f"Gate: limit must be positive, got {limit}; pass None for no clamp")
        if self.alpha != 1 and self.function != "silu":
            raise ValueError(f"Gate: alpha applies to 'silu' only, got function {self.function!r}")
        if not isinstance(self.interleaved, bool):
            raise TypeError(f"Gate: interleaved must be True or False, got {self.interleaved!r}")

    def __call__(self, x: Tensor) -> Tensor:
        check_gated_width("Gate", self, x.shape[-1])
        gate, up = gate_and_up(x, self.interleaved)
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        gate = _GATE_FUNCTIONS[self.function](gate) if self.alpha == 1 else gate * (self.alpha * gate).sigmoid()
        return gate * (up + self.up_bias if self.up_bias != 0 else up)


# Saved files name the class, so that name must not follow the module.
Gate.__module__ = "grouped_fp8"
torch.serialization.add_safe_globals([Gate])

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "relu2": _relu2,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "swiglu": Gate(),
    "geglu": Gate("gelu"),
    "gpt_oss": Gate(alpha=GPT_OSS_ALPHA, limit=GPT_OSS_LIMIT, up_bias=1.0, interleaved=True),
}


def gate_and_up(x: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)


def is_fusable(activation: object) -> bool:
    """Whether a quantizer can apply it. A subclass of Gate may compute anything, so it counts as a callable."""
    return activation in ACTIVATIONS if isinstance(activation, str) else type(activation) is Gate


def as_function(activation: str | Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return ACTIVATIONS[activation] if isinstance(activation, str) else activation


def is_gated(activation: str | Callable[[Tensor], Tensor] | None) -> bool:
    return isinstance(ACTIVATIONS.get(activation) if isinstance(activation, str) else activation, Gate)


def check_gated_width(function: str, activation: str | Gate | None, width: int) -> None:
    if is_gated(activation) and width % 2:
        raise ValueError(f"{function}: {activation} halves x's last size, which must be even, got {width}")


def activation_options(activation: str | Gate | None) -> ActivationOptions:
    if not isinstance(activation, Gate):
        return activation, None, 1.0, None, 0.0
    layout = "interleaved" if activation.interleaved else "halves"
    return activation.function, layout, activation.alpha, activation.limit, activation.up_bias
