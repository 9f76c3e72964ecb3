"""Gated activations that `Gate` cannot express. They run as callables, in a pass of their own."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class StepGate:
    """Step-3.5's SwiGLU, which clamps the gate after the SiLU and not before it."""

    limit: float

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = x.float().chunk(2, -1)
        return (functional.silu(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit)).to(x.dtype)


def _soft_cap(x: Tensor, cap: float) -> Tensor:
    return (x / cap).tanh() * cap


@dataclass(frozen=True)
class SituGate:
    """Kimi-K3's SiTU: a SwiGLU whose two linear factors level off at their caps."""

    gate_cap: float
    up_cap: float | None

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = x.float().chunk(2, -1)
        if self.up_cap is not None:
            up = _soft_cap(up, self.up_cap)
        return (_soft_cap(gate, self.gate_cap) * gate.sigmoid() * up).to(x.dtype)
