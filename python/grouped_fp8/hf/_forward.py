"""What converted modules run in place of their own forward."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import GroupedLinear, QuantizedTensor, grouped_linear, moe
from .._linear.frozen_weight import unguarded
from .._moe.functions import adapted_moe
from ._generation import decoding_cache
from ._layers import Activation, Storage, as_stored, base_layer, is_transposed, projections, recipe_of, storage_of
from ._probe import own_gate, probe
from ._scales import recipe_for, wrap
from ._settings import gate_settings
from ._shards import enter_partial_sum, is_sharded, local_parameters, resident, sum_over_ranks

Operands = Sequence[Tensor | QuantizedTensor]


def fp8_parts(module: Any, name: str, storage: Storage) -> tuple[Tensor, Tensor]:
    """This rank's data `[..., N, K]` and scale."""
    if name not in module._parameters:
        raise RuntimeError(
            f"grouped_fp8.hf: {name} is FP8, so a parametrization of it would ignore its scales; "
            "use LoRA from peft 0.22 or later, or call hf.disable first"
        )
    data, scale = resident(unguarded(module._parameters[name])), resident(getattr(module, name + storage.suffix))
    grid = storage.grid(name)
    if data.dtype != grid.data_dtype:
        # A cast keeps the data's values and e8m0 bytes, but rounds float scales.
        if storage.is_ours and grid.is_mx:
            scale = scale.to(torch.uint8)
        elif scale.dtype != torch.float32:
            raise RuntimeError(
                f"grouped_fp8.hf: {name} was cast from FP8 to {data.dtype}, which rounded its scales; keep the "
                "parameters whose names hold '_scale' out of the cast"
            )
        data = data.to(grid.data_dtype)
    return as_stored(data, scale, name, storage)


def _operands(experts: Any, name: str, storage: Storage | None) -> Operands:
    if storage is not None:
        return wrap(*fp8_parts(experts, name, storage), storage.grid(name))
    weight = getattr(experts, name)  # read on every call, because an adapter makes it a computed attribute
    if isinstance(weight, GroupedLinear):  # as 0.1.0 froze it, in a pickled model
        return [weight.operand()]
    return [resident(weight).mT if is_transposed(experts) else resident(weight)]


def _activation(experts: Any, shape: Sequence[int]) -> Activation:
    enabled = getattr(experts, "fp8_enabled", None)
    if enabled is not None:
        activation = enabled.activation
    elif torch.compiler.is_compiling():
        activation = getattr(experts, "fp8_activation", None)
    else:  # chosen by experts_implementation alone
        if "fp8_activation" not in vars(experts):
            is_plain = storage_of(experts) is None
            experts.fp8_activation = probe("grouped_fp8.hf", experts, shape, is_plain)
            experts.fp8_gate = gate_settings(experts)
        activation = experts.fp8_activation
    if activation is None or "_apply_gate" in experts.__dict__:
        return partial(own_gate, experts)
    settings = getattr(experts, "fp8_gate", None)
    if settings is None or settings.hold_for(experts):
        return activation
    if settings.is_borrowed:
        raise RuntimeError(
            f"grouped_fp8.hf: the gate of this {type(experts).__name__} is its family's, so it cannot follow a change "
            "to the layer's limit or activation; undo the change, or load the model with hf.from_pretrained"
        )
    return partial(own_gate, experts)


def experts_forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    x, ids, weights = hidden_states, top_k_index, top_k_weights
    storage, recipe = storage_of(experts), recipe_of(experts)
    up_name, down_name = projections(experts)
    up, (down,) = _operands(experts, up_name, storage), _operands(experts, down_name, storage)
    options: dict[str, Any] = {
        "activation": _activation(experts, down.shape),
        "recipe": recipe if storage is None else recipe_for(storage.block, recipe),
        "bias_up": resident(getattr(experts, up_name + "_bias", None)),
        "bias_down": resident(getattr(experts, down_name + "_bias", None)),
    }
    w_up = up[0] if len(up) == 1 else (up[0], up[1])
    adapters, has_norm = getattr(experts, "fp8_adapters", ()), getattr(experts, "has_post_expert_norm", False)
    layer: Callable[..., Tensor] = moe
    if adapters:
        layer = partial(adapted_moe, adapters)
    elif storage is None:
        options["cache"] = decoding_cache(experts)
    if not has_norm:
        return layer(x, w_up, down, ids, weights, **options)

    # The norm needs each pick's own result. A pick that another rank serves runs on some local expert, with no weight.
    last = down.shape[0] - 1
    weights, ids = weights.masked_fill((ids < 0) | (ids > last), 0), ids.clamp(0, last)
    rows = x.repeat_interleave(ids.shape[1], 0)
    picks = layer(rows, w_up, down, ids.reshape(-1, 1), weights.new_ones(len(rows), 1), **options)
    picks = experts._apply_post_expert_norm(picks, ids.flatten())
    return (picks.unflatten(0, ids.shape) * weights[..., None].to(picks.dtype)).sum(1).to(x.dtype)


def llama4_forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Runs each token through its own experts, where the original runs it through all of them."""
    x = hidden_states.reshape(-1, block.hidden_dim)
    base = base_layer(block.experts)
    weight = base._parameters.get("down_proj")
    # Experts that are a unit of FSDP2 are gathered when they are called.
    by_expert = is_sharded(weight) and weight.placements[-1].is_shard(0) and not hasattr(base, "unshard")
    # transformers' expert-parallel wrapper of the router expects other outputs than Llama4's, so it is bypassed.
    scores, logits = type(block.router).forward(block.router, x) if by_expert else block.router(x)
    ids = logits.topk(block.top_k, dim=1).indices
    rows = (x[:, None] * scores.gather(1, ids)[..., None]).flatten(0, 1)  # Llama4 weights an expert's input
    ids, ones = ids.reshape(-1, 1), rows.new_ones(len(rows), 1)
    if by_expert:
        mesh = weight.device_mesh
        ids = ids - mesh.get_local_rank() * len(weight.to_local())
        with local_parameters(base):
            routed = sum_over_ranks(block.experts(enter_partial_sum(rows, mesh), ids, ones), mesh)
    else:
        routed = block.experts(rows, ids, ones)  # called as a module, so that its hooks run
    return block.shared_expert(x) + routed.unflatten(0, (-1, block.top_k)).sum(1), logits


def dense_forward(linear: Any, input: Tensor) -> Tensor:
    storage = storage_of(linear)
    if storage is None:
        raise RuntimeError(f"grouped_fp8.hf: an FP8 layer's weight was cast to {linear.weight.dtype}; load it again")
    (data, scale), grid = fp8_parts(linear, "weight", storage), storage.grid("weight")
    recipe, bias = recipe_for(storage.block, recipe_of(linear)), resident(linear.bias)
    if not hasattr(linear, "n_groups"):
        return grouped_linear(input, wrap(data, scale, grid)[0], bias=bias, recipe=recipe)
    groups = (linear.n_groups, -1)
    scale = scale.unflatten(0, groups) if grid.block[0] else scale.expand(linear.n_groups, 1, 1)
    weight = wrap(data.unflatten(0, groups), scale, grid)[0]
    slabs = input.reshape(-1, *input.shape[-2:]).transpose(0, 1)
    result = grouped_linear(slabs, weight, bias=None if bias is None else bias.view(groups), recipe=recipe)
    return result.transpose(0, 1).reshape(*input.shape[:-1], weight.shape[1])
