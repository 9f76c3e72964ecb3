"""The public quantizers."""

from numbers import Real

from torch import Tensor

from .._arguments import check_device, check_float, check_group_count, check_tensor
from .._ops import forward as _ops
from .gates import ACTIVATIONS, GATED
from .recipe import Recipe, as_recipe
from .tensor import QuantizedTensor, wrap


def _split_limit(limit: float | Tensor | None, x: Tensor, recipe: Recipe) -> tuple[float | None, Tensor | None]:
    """The cap on amax as a number or, so that the host need not read it, as a tensor beside `x`."""
    if limit is None:
        return None, None
    if recipe.name == "mxfp8":
        raise ValueError("quantize: amax_limit applies to recipes with float32 scales, got recipe 'mxfp8'")
    if isinstance(limit, Tensor):
        if limit.numel() != 1:
            raise ValueError(f"quantize: amax_limit must have one element, got shape {list(limit.shape)}")
        if not limit.is_cpu:
            check_device("quantize", "amax_limit", limit, x.device)
        return None, limit.detach().reshape(()).float().to(x.device, non_blocking=True)
    if not isinstance(limit, Real):
        raise TypeError(f"quantize: amax_limit must be a number or a Tensor, got {type(limit).__name__}")
    if not limit > 0:
        raise ValueError(f"quantize: amax_limit must be positive, got {limit}")
    return float(limit), None


def check_weight_shape(function: str, name: str, shape: tuple[int, ...]) -> None:
    if len(shape) not in (2, 3) or shape[-1] == 0 or shape[-2] == 0:
        raise ValueError(f"{function}: {name} must be [G, N, K] or [N, K], N and K positive, got shape {list(shape)}")
    if len(shape) == 3:
        check_group_count(function, name, shape[0])


def quantize(
    x: Tensor, recipe: Recipe | str, *, activation: str | None = None, amax_limit: float | Tensor | None = None
) -> QuantizedTensor:
    """Quantizes activations `[..., K]`.

    `activation` is applied first, in float32 and in the same kernel; "swiglu" and "geglu" take the first half
    of the last dimension as the gate, and "gpt_oss" its even entries. `amax_limit` caps the maximum that sets
    a scale, and larger values saturate.
    """
    recipe = as_recipe("quantize", recipe)
    check_tensor("quantize", "x", x)
    check_float("quantize", "x", x.dtype)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"quantize: x must be [..., K] with K positive, got shape {list(x.shape)}")
    if activation is not None and activation not in tuple(ACTIVATIONS):
        raise ValueError(f"quantize: activation must be one of {tuple(ACTIVATIONS)}, got {activation!r}")
    if activation in GATED and x.shape[-1] % 2:
        raise ValueError(f"quantize: {activation} halves x's last size, which must be even, got {x.shape[-1]}")
    limits = _split_limit(amax_limit, x, recipe)
    data, scale = _ops.quantize_activation(x, recipe.name, activation, recipe.rounding, False, *limits)
    return wrap(data, scale, recipe)


def quantize_weight(w: Tensor, recipe: Recipe | str) -> QuantizedTensor:
    """Quantizes weights `[G, N, K]` or `[N, K]`, into the layout that the kernels read with no further copy."""
    recipe = as_recipe("quantize_weight", recipe)
    check_tensor("quantize_weight", "w", w)
    check_float("quantize_weight", "w", w.dtype)
    check_weight_shape("quantize_weight", "w", w.shape)
    data, scale = _ops.quantize_weight(w, recipe.name, recipe.rounding)
    return wrap(data, scale, recipe)
