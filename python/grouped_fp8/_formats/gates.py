"""The activations that the quantizers can apply, in plain PyTorch."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

GPT_OSS_ALPHA, GPT_OSS_LIMIT = 1.702, 7.0


def _relu2(x: Tensor) -> Tensor:
    return functional.relu(x).square()


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def _geglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.gelu(gate) * up


def _gpt_oss(x: Tensor) -> Tensor:
    gate, up = x[..., ::2].clamp(max=GPT_OSS_LIMIT), x[..., 1::2].clamp(-GPT_OSS_LIMIT, GPT_OSS_LIMIT)
    return gate * (GPT_OSS_ALPHA * gate).sigmoid() * (up + 1)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "relu2": _relu2,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "swiglu": _swiglu,
    "geglu": _geglu,
    "gpt_oss": _gpt_oss,
}
GATED = ("swiglu", "geglu", "gpt_oss")  # these halve the width
