"""Keeping the FP8 forms of trainable weights from one micro-batch to the next."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._formats.recipe import Recipe
from .._ops.autograd import is_transformed
from .operands import Fp8, Operand, fp8_weight


class WeightCache:
    """Holds the FP8 forms of one layer's plain weights, so that gradient accumulation quantizes them once a step.

    Pass it as `cache=` to `moe`, `experts` or `grouped_linear`. Results keep their bits. It is emptied by `clear()`
    and by each step of any `torch.optim` optimizer; call `clear()` after changing the weights in any other way.
    Compiled code, CUDA graphs and torch.func neither read nor fill it.

    Example:
        >>> cache, w = g8.WeightCache(), torch.randn(2, 64, 128, requires_grad=True)
        >>> for micro_batch in torch.randn(3, 10, 128):
        ...     g8.grouped_linear(micro_batch, w, [4, 10], cache=cache).sum().backward()
        >>> len(cache)
        1
        >>> torch.optim.SGD([w], lr=0.1).step()
        >>> len(cache)
        0
    """

    def __init__(self) -> None:
        # By storage, because a layer may make a new view of its weight for each call. That tells weights apart, and
        # says nothing of staleness: FSDP2 gathers new values into the same storage, at the same version.
        self._forms: WeakKeyDictionary[torch.UntypedStorage, dict[tuple[Any, ...], Fp8]] = WeakKeyDictionary()

    def clear(self) -> None:
        """Frees the FP8 forms. The next call quantizes the weights again."""
        self._forms.clear()

    def __len__(self) -> int:
        """The number of FP8 forms held: one for each weight, and one for its transpose if `x` needs a gradient."""
        return sum(map(len, self._forms.values()))

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[type["WeightCache"], tuple[()]]:
        """A copied or saved cache is empty."""
        return WeightCache, ()


WeightCache.__module__ = "grouped_fp8"

_filled: WeakSet[WeightCache] = WeakSet()
_hooks: list[object] = []


def _clear_all(*hook_arguments: Any) -> None:
    for cache in list(_filled):
        cache.clear()


def check_cache(function: str, cache: object) -> None:
    if cache is not None and not isinstance(cache, WeightCache):
        raise TypeError(f"{function}: cache must be a WeightCache or None, got {type(cache).__name__}")


def _place(weight: Tensor) -> tuple[object, ...]:
    return weight.dtype, weight.storage_offset(), weight.shape, weight.stride()


def cached_weight(
    cache: WeightCache | None,
    weight: Operand,
    recipe: Recipe,
    quantize: Callable[..., Fp8] = fp8_weight,
    second_half: Tensor | None = None,
) -> Fp8 | None:
    """`quantize(weight, recipe)`, with `second_half` if there is one; or None where the cache does not apply."""
    if cache is None or not isinstance(weight, Tensor) or torch.compiler.is_compiling() or is_transformed():
        return None
    if weight.is_cuda and torch.cuda.is_current_stream_capturing():
        return None  # a replay must see the weight's values at that time
    forms = cache._forms.setdefault(weight.untyped_storage(), {})
    second = () if second_half is None else (ref(second_half.untyped_storage()), *_place(second_half))
    key = (second, quantize, recipe, *_place(weight))
    if key not in forms:
        for dead in [other for other in forms if other[0] and other[0][0]() is None]:
            del forms[dead]
        if second_half is not None:
            quantize = partial(quantize, second_half=second_half)
        with torch.inference_mode(False), torch.no_grad():  # so that a later training call may save it
            forms[key] = quantize(weight, recipe)
        _filled.add(cache)
        if not _hooks:
            _hooks.append(register_optimizer_step_post_hook(torch.compiler.disable(_clear_all)))
    return forms[key]
