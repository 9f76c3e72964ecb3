"""Putting our experts into a spec."""

import copy
import dataclasses
from functools import partial
from typing import Any, TypeVar

from megatron.core.transformer.moe.moe_layer import MoESubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import distributed

from .. import Recipe, RecipeName
from ._experts import Fp8Experts

Spec = TypeVar("Spec")


def convert_spec(spec: Spec, recipe: RecipeName | Recipe = "rowwise") -> Spec:
    """Returns a layer's or a block's spec, with the routed experts of each MoE layer in FP8.

    `spec` itself is not changed. Options that the experts cannot honour are refused when the model is built.
    """
    if not isinstance(recipe, str | Recipe):
        raise TypeError(f"convert_spec: recipe must be a name or a Recipe, got {type(recipe).__name__}")
    if (Recipe(recipe) if isinstance(recipe, str) else recipe).name == "mxfp4":
        raise ValueError("convert_spec: recipe must be one that trains, got 'mxfp4', which is for frozen weights")
    converted = _with_experts(spec, partial(Fp8Experts, recipe=recipe))
    if converted is spec and not _may_be_a_dense_stage(spec):
        raise ValueError(
            f"convert_spec: spec must hold an MoE layer, got a {type(spec).__name__} with none; make it with "
            "num_experts, or leave it unconverted"
        )
    return converted


def _may_be_a_dense_stage(spec: object) -> bool:
    """A block's spec has only this rank's layers."""
    is_block = isinstance(spec, TransformerBlockSubmodules)
    return is_block and distributed.is_initialized() and distributed.get_world_size() > 1


def _changed(fields: dict[Any, Any], builder: object) -> dict[Any, Any]:
    converted = {name: _with_experts(value, builder) for name, value in fields.items()}
    return {name: value for name, value in converted.items() if value is not fields[name]}


def _with_experts(spec: Any, builder: object) -> Any:
    """Specs are trees of dataclasses, partials and lists. A part with no experts is returned as it is."""
    if isinstance(spec, MoESubmodules):
        return dataclasses.replace(spec, experts=builder)
    if isinstance(spec, partial):
        changed = _changed(spec.keywords, builder)
        return partial(spec, **changed) if changed else spec
    if isinstance(spec, dict):
        changed = _changed(spec, builder)
        return spec | changed if changed else spec
    if type(spec) in (list, tuple):
        changed = _changed(dict(enumerate(spec)), builder)
        return type(spec)(changed.get(index, each) for index, each in enumerate(spec)) if changed else spec
    if dataclasses.is_dataclass(spec) and not isinstance(spec, type):
        changed = _changed({field.name: getattr(spec, field.name, None) for field in dataclasses.fields(spec)}, builder)
        spec = copy.copy(spec) if changed else spec
        for name, value in changed.items():
            object.__setattr__(spec, name, value)
    return spec
