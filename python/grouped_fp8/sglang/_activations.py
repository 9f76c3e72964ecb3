"""What the settings of a `MoeRunnerConfig` mean in our terms. SGLang's Triton runner defines them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import ActivationName, Gate
from .._engines.gates import SituGate, StepGate

Activation = ActivationName | Callable[[Tensor], Tensor]

_SITU_CAP = 4.0  # SGLang's, for a model that names none


def _swiglu(config: Any) -> Activation:
    alpha, limit = config.gemm1_alpha, config.gemm1_clamp_limit
    if alpha is not None:  # only this form reads `gate_up_interleaved`, which is True by default
        up_bias = 1.0 if config.gemm1_beta is None else config.gemm1_beta
        return Gate(alpha=alpha, limit=limit, up_bias=up_bias, interleaved=config.gate_up_interleaved)
    return Gate(limit=config.swiglu_limit or None) if limit is None else StepGate(limit)


def activation_of(config: Any) -> Activation:
    """Raises ValueError for one that we lack."""
    name, alpha, limit = config.activation, config.gemm1_alpha, config.gemm1_clamp_limit
    if config.is_gated and name == "silu":
        return _swiglu(config)
    if config.is_gated and name == "situ":
        return SituGate(_SITU_CAP if alpha is None else alpha, limit)
    if alpha is None and limit is None:
        if config.is_gated and name in ("gelu", "gelu_tanh"):
            return Gate(name)
        if not config.is_gated and name in ("silu", "gelu", "relu2"):
            return name
    gate = "with" if config.is_gated else "without"
    raise ValueError(f"the activation {name!r} {gate} a gate is not served, with alpha {alpha} and limit {limit}")
