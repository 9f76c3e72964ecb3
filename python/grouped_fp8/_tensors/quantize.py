"""The public quantizers."""

from numbers import Real

from torch import Tensor

from .. import _ops
from .._arguments import GroupList, check_device, check_float, check_group_count, check_groups, check_tensor
from .._formats.gates import ACTIVATIONS, ActivationName, Gate, activation_options, check_gated_width, is_fusable
from .._formats.recipe import Recipe, RecipeLike, as_recipe, stored_recipe
from .._formats.table import format_of
from .tensor import QuantizedTensor, check_packed_columns, wrap


def _split_limit(limit: float | Tensor | None, x: Tensor, recipe: Recipe) -> tuple[float | None, Tensor | None]:
    """The cap on amax as a number or, so that the host need not read it, as a tensor beside `x`."""
    if limit is None:
        return None, None
    if format_of(recipe.name, False).is_mx:
        raise ValueError(f"quantize: amax_limit applies to recipes with float32 scales, got recipe {recipe.name!r}")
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
    x: Tensor,
    recipe: RecipeLike,
    *,
    activation: ActivationName | Gate | None = None,
    amax_limit: float | Tensor | None = None,
    offs: GroupList | None = None,
    sizes: GroupList | None = None,
) -> QuantizedTensor:
    """Quantizes activations to FP8. The result is detached.

    Args:
        x: `[..., K]` in bfloat16, float16 or float32.
        recipe: how the result is scaled. Under "mxfp4", which is for weights, it is rowwise.
        activation: applied first, in float32 and in the same kernel. A `Gate`, "swiglu", "geglu" and "gpt_oss"
            halve K.
        amax_limit: a number or a one-element tensor. It caps the maximum that sets a float32 scale, and larger
            values saturate.
        offs: `[G]` integers, where each group of an `[M, K]` x ends.
        sizes: `[G]` integers, the rows of each group of an `[M, K]` x, or those in use in each slab of a
            `[G, C, K]` x. With `offs` or `sizes`, other rows are not read, and the result holds anything there.

    Example:
        >>> q = g8.quantize(torch.randn(6, 512), "blockwise", activation="swiglu")
        >>> q.shape, q.scale.shape
        (torch.Size([6, 256]), torch.Size([6, 2]))
    """
    recipe = stored_recipe(as_recipe("quantize", recipe), False)
    check_tensor("quantize", "x", x)
    check_float("quantize", "x", x.dtype)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"quantize: x must be [..., K] with K positive, got shape {list(x.shape)}")
    if activation is not None and not is_fusable(activation):
        raise ValueError(f"quantize: activation must be one of {tuple(ACTIVATIONS)} or a Gate, got {activation!r}")
    check_gated_width("quantize", activation, x.shape[-1])
    offs, sizes = check_groups("quantize", "x", x, offs, sizes)
    name, *gate = activation_options(activation)
    limits = _split_limit(amax_limit, x, recipe)
    data, scale = _ops.quantize(x, recipe.name, name, recipe.rounding, False, *limits, offs, sizes, *gate)
    return wrap(data, scale, recipe)


def quantize_weight(w: Tensor, recipe: RecipeLike) -> QuantizedTensor:
    """Quantizes weights, into the layout that the kernels read with no further copy. The result is detached.

    Args:
        w: `[G, N, K]` or `[N, K]`, in bfloat16, float16 or float32. For mxfp4, K is a multiple of 32.
        recipe: how the result is scaled.

    Example:
        >>> g8.quantize_weight(torch.randn(4, 256, 384), "blockwise").scale.shape
        torch.Size([4, 2, 3])
    """
    recipe = as_recipe("quantize_weight", recipe)
    check_tensor("quantize_weight", "w", w)
    check_float("quantize_weight", "w", w.dtype)
    check_weight_shape("quantize_weight", "w", w.shape)
    check_packed_columns("quantize_weight", "w", w.shape, recipe.name)
    data, scale = _ops.quantize_weight(w, recipe.name, recipe.rounding)
    return wrap(data, scale, recipe)
