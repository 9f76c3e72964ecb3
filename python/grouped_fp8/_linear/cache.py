"""Keeping the FP8 forms of trainable weights from one micro-batch to the next."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
from torch import Tensor, UntypedStorage, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

from .._formats.recipe import Recipe
from .._ops.autograd import is_transformed
from .operands import Fp8, Operand, fp8_transposed_weight, fp8_weight


class _Key(NamedTuple):
    """Tells apart the forms that are made from one storage."""

    is_transposed: bool
    scaling: tuple[str, str | None, bool]  # the recipe's name, rounding and fold
    views: tuple[object, ...]
    second_storage: "ref[UntypedStorage] | None"


class _Form(NamedTuple):
    fp8: Fp8
    versions: list[int]  # of the weights that it was made from


class WeightCache(nn.Module):
    """Holds the FP8 forms of one layer's plain weights, so that gradient accumulation quantizes them once a step.

    Pass it as `cache=` to `moe`, `experts` or `grouped_linear`. Results keep their bits. A weight that has been written
    in place is quantized again. Each step of any `torch.optim` optimizer empties the cache, and so do `state_dict` and
    `load_state_dict` of a module that holds it. Call `clear()` after a write that torch does not count, as through
    `.data`. Compiled code, CUDA graphs and torch.func neither read nor fill it.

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
        super().__init__()
        if not _hooks:
            _hooks.append(register_optimizer_step_post_hook(torch.compiler.disable(_after_step)))
        # By storage, because a layer may make a new view of its weight for each call.
        self._forms: WeakKeyDictionary[UntypedStorage, dict[_Key, _Form]] = WeakKeyDictionary()

    def clear(self) -> None:
        """Frees the FP8 forms. The next call quantizes the weights again."""
        self._forms.clear()

    def __len__(self) -> int:
        """The number of FP8 forms held: one for each weight, and one for each transpose that a dgrad has needed."""
        return sum(map(len, self._forms.values()))

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[type["WeightCache"], tuple[()]]:
        """A copied or saved cache is empty."""
        return WeightCache, ()

    # FSDP2 gathers new values into the same storage, at the same version. So these two stand in for the versions. A
    # distributed checkpoint is loaded into the tensors that `state_dict` gives.
    def _save_to_state_dict(self, *arguments: Any, **options: Any) -> None:
        self.clear()

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        self.clear()


WeightCache.__module__ = "grouped_fp8"

_filled: WeakSet[WeightCache] = WeakSet()
_stepped_by_graphs: WeakSet[UntypedStorage] = WeakSet()
_hooks: list[object] = []


def _after_step(optimizer: Optimizer, *arguments: Any) -> None:
    for cache in list(_filled):
        cache.clear()
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        # A replay of this step calls no hook and changes no version.
        _stepped_by_graphs.update(
            each.untyped_storage() for group in optimizer.param_groups for each in group["params"]
        )


def check_cache(function: str, cache: object) -> None:
    if not isinstance(cache, WeightCache):
        raise TypeError(f"{function}: cache must be a WeightCache or None, got {type(cache).__name__}")


def _is_traced() -> bool:
    """A trace must hold the quantizer itself, and not one of its results."""
    if torch.compiler.is_compiling() or is_transformed() or torch.jit.is_tracing():
        return True
    return any(mode.is_infra_mode() for mode in _get_current_dispatch_mode_stack())


def _can_change_unseen(weight: Tensor) -> bool:
    if weight.is_inference() or weight.untyped_storage() in _stepped_by_graphs:
        return True
    return weight.is_cuda and torch.cuda.is_current_stream_capturing()  # before a replay


def _cached(
    cache: WeightCache, weights: list[Tensor], is_transposed: bool, recipe: Recipe, quantize: Callable[[], Fp8]
) -> Fp8 | None:
    if _is_traced() or any(map(_can_change_unseen, weights)):
        return None
    first, *second = weights
    forms = cache._forms.setdefault(first.untyped_storage(), {})
    views = tuple((each.dtype, each.storage_offset(), each.shape, each.stride()) for each in weights)
    scaling = (recipe.name, recipe.rounding, recipe.fold)
    key = _Key(is_transposed, scaling, views, ref(second[0].untyped_storage()) if second else None)
    versions = [each._version for each in weights]
    form = forms.get(key)
    if form is not None and form.versions == versions:
        return form.fp8

    del form
    for other in list(forms):
        if other == key or (other.second_storage and other.second_storage() is None):
            del forms[other]
    # Selective checkpointing replays results in the order of their calls, so it must not see calls that only the first
    # pass makes. And a later training call may save the form, so that must not be an inference tensor.
    with _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
        fp8 = quantize()
    forms[key] = _Form(fp8, versions)
    _filled.add(cache)
    return fp8


def cached_weight(cache: WeightCache | None, weight: Operand, recipe: Recipe) -> Fp8 | None:
    """`fp8_weight`, or None where the cache does not apply."""
    if cache is None or not isinstance(weight, Tensor):
        return None
    return _cached(cache, [weight], False, recipe, lambda: fp8_weight(weight, recipe))


def cached_transpose(
    cache: WeightCache | None, weight: Operand, recipe: Recipe, second_half: Tensor | None = None
) -> Fp8 | None:
    """`fp8_transposed_weight`, likewise. Under `keep_weight`, dgrad reads the forward pass's form instead."""
    if cache is None or recipe.keep_weight or not isinstance(weight, Tensor):
        return None
    weights = [weight] if second_half is None else [weight, second_half]
    return _cached(cache, weights, True, recipe, lambda: fp8_transposed_weight(weight, recipe, None, second_half))
