"""Runs the experts of a transformers model through `grouped_fp8.moe`'s kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

try:
    from transformers.activations import GELUActivation, SiLUActivation
    from transformers.integrations.finegrained_fp8 import FP8Experts, FP8ExpertsInterface, FP8Linear
    from transformers.integrations.moe import ExpertsInterface, _default_apply_gate
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
    from transformers.models.llama4.modeling_llama4 import Llama4TextMoe
except ImportError as error:
    raise ImportError('grouped_fp8.hf needs transformers 5.17 or later: pip install "grouped-fp8[hf]"') from error

from .._formats.gates import GPT_OSS_ALPHA, GPT_OSS_LIMIT
from .._formats.recipe import Recipe, as_recipe
from .._linear.function import grouped_linear
from .._linear.module import GroupedLinear
from .._linear.operands import Operand
from .._moe.arguments import Activation
from .._moe.functions import moe
from ._checkpoints import checkpoint_recipe, held_gate_and_up, held_weight

__all__ = ["BACKEND", "enable"]

BACKEND = "grouped_fp8"
_DEFAULT_RECIPE = Recipe("rowwise")


def _projections(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def _is_checkpointed(weight: Tensor | GroupedLinear) -> bool:
    return isinstance(weight, Tensor) and weight.element_size() == 1


def _operand(experts: Any, name: str) -> Operand:
    """Read on every call, because an adapter makes the weight a computed attribute."""
    weight = getattr(experts, name)
    if isinstance(weight, GroupedLinear):
        return weight.operand()
    return weight.mT if getattr(experts, "is_transposed", True) else weight  # Llama4's does not say


def _plain_gate(act_fn: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    gate, up = hidden.chunk(2, -1)
    return act_fn(gate) * up


def _activation(experts: Any) -> Activation:
    """A name, which runs inside the quantizer, only where the module's gate is certainly that one."""
    if not getattr(experts, "has_gate", True):
        return experts.act_fn
    if "_apply_gate" in experts.__dict__:
        return experts._apply_gate
    gate = getattr(type(experts), "_apply_gate", _default_apply_gate)
    if gate is GptOssExperts._apply_gate and (experts.alpha, experts.limit) == (GPT_OSS_ALPHA, GPT_OSS_LIMIT):
        return "gpt_oss"
    is_unclamped = gate is FP8Experts._apply_gate and experts.limit is None and experts.swiglu_alpha is None
    if gate is not _default_apply_gate and not is_unclamped:
        return experts._apply_gate
    if type(experts.act_fn) in (SiLUActivation, nn.SiLU):
        return "swiglu"
    return "geglu" if type(experts.act_fn) is GELUActivation else partial(_plain_gate, experts.act_fn)


def _layer(experts: Any) -> dict[str, Any]:
    recipe = getattr(experts, "fp8_recipe", _DEFAULT_RECIPE)
    up_name, down_name = _projections(experts)
    up, down = _operand(experts, up_name), _operand(experts, down_name)
    ups: list[Any] = [up]
    if isinstance(up, Tensor) and isinstance(down, Tensor) and _is_checkpointed(up):
        recipe = checkpoint_recipe(up, experts.block_size, recipe)
        scale = getattr(experts, up_name + "_scale_inv")
        ups = held_gate_and_up(up, scale, recipe) if experts.has_gate else [held_weight(up, scale, recipe)]
        down = held_weight(down, experts.down_proj_scale_inv, recipe)
    biases = (getattr(experts, up_name + "_bias", None), getattr(experts, down_name + "_bias", None))
    weights = {"w_up": ups[0] if len(ups) == 1 else tuple(ups), "w_down": down}
    return {
        **weights,
        "bias_up": biases[0],
        "bias_down": biases[1],
        "activation": _activation(experts),
        "recipe": recipe,
    }


def _experts_forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return moe(hidden_states, expert_ids=top_k_index, expert_weights=top_k_weights, **_layer(experts))


def _llama4_forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Runs each token through its own experts, where the original runs it through all of them."""
    x = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(x)
    ids = logits.topk(block.top_k, dim=1).indices
    routed = moe(x, expert_ids=ids, expert_weights=scores.gather(1, ids), weight_input=True, **_layer(block.experts))
    return block.shared_expert(x) + routed, logits


def _dense_forward(linear: Any, input: Tensor) -> Tensor:
    recipe = checkpoint_recipe(linear.weight, linear.block_size, linear.fp8_recipe)
    data, scale, bias = linear.weight, linear.weight_scale_inv, linear.bias
    if not hasattr(linear, "n_groups"):
        return grouped_linear(input, held_weight(data, scale, recipe), bias=bias)
    groups = (linear.n_groups, -1)
    weight = held_weight(data.unflatten(0, groups), scale.unflatten(0, groups) if scale.ndim else scale, recipe)
    slabs = input.reshape(-1, *input.shape[-2:]).transpose(0, 1)
    result = grouped_linear(slabs, weight, bias=None if bias is None else bias.view(groups))
    return result.transpose(0, 1).reshape(*input.shape[:-1], weight.shape[1])


def _replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    # accelerate's device hooks wrap the forward that they found, and call it by this name.
    setattr(module, "_old_forward" if hasattr(module, "_old_forward") else "forward", partial(forward, module))


def _check_convertible(experts: Any, recipe: Recipe, freeze: bool) -> None:
    for name in _projections(experts):
        weight = getattr(experts, name, None)
        if not isinstance(weight, Tensor | GroupedLinear):
            raise ValueError(
                f"hf.enable: {type(experts).__name__} has no {name} tensor, so its format is not supported"
            )
        if isinstance(weight, GroupedLinear):
            if weight.recipe != recipe:
                raise ValueError(f"hf.enable: these experts are frozen as {weight.recipe}, got {recipe}")
        elif freeze and not _is_checkpointed(weight) and name not in experts._parameters:
            raise ValueError(f"hf.enable: freeze=True needs {name} to be a parameter; merge any adapter first")
        elif freeze and weight.is_meta:
            raise ValueError(f"hf.enable: freeze=True needs {name}'s values, but it is offloaded or not loaded")
    _layer(experts)


def _freeze(experts: Any, recipe: Recipe) -> None:
    for name in _projections(experts):
        weight = _operand(experts, name)
        if isinstance(weight, Tensor) and not _is_checkpointed(weight):
            layer = GroupedLinear(len(weight), weight.shape[2], weight.shape[1], recipe=recipe, device="meta")
            layer.weight = nn.Parameter(weight.detach(), requires_grad=False)
            layer.freeze()
            delattr(experts, name)
            setattr(experts, name, layer)


def enable(model: nn.Module, recipe: Recipe | str = "rowwise", *, freeze: bool = False) -> int:
    """Switches a model's experts to FP8, and returns how many layers it converted.

    The weights stay trainable, and are quantized on every call, unless `freeze` swaps them for FP8 ones. An FP8
    checkpoint keeps its own weights and scales, and its dense FP8 layers are served too.
    """
    recipe = as_recipe("hf.enable", recipe)
    if not isinstance(model, nn.Module):
        raise TypeError(f"hf.enable: model must be a torch.nn.Module, got {type(model).__name__}")
    modules: list[Any] = list(model.modules())
    llama4_blocks: list[Any] = [module for module in modules if isinstance(module, Llama4TextMoe)]
    with_backend = [module for module in modules if hasattr(module, "is_transposed") and hasattr(module, "_apply_gate")]
    layers = list(dict.fromkeys(with_backend + [block.experts for block in llama4_blocks]))
    linears: list[Any] = [
        module for module in modules if isinstance(module, FP8Linear) and _is_checkpointed(module.weight)
    ]
    if not layers:
        raise ValueError(f"hf.enable: found no mixture-of-experts layer in {type(model).__name__}")
    for experts in layers:
        _check_convertible(experts, recipe, freeze)
    for linear in linears:
        checkpoint_recipe(linear.weight, linear.block_size, recipe)

    for module in layers + linears:
        module.fp8_recipe = recipe
    for experts in with_backend:
        experts.config._experts_implementation_internal = BACKEND
    for block in llama4_blocks:
        _replace_forward(block, _llama4_forward)
    for linear in linears:
        _replace_forward(linear, _dense_forward)
    for experts in layers if freeze else ():
        _freeze(experts, recipe)
    return len(layers)


ExpertsInterface.register(BACKEND, _experts_forward)
FP8ExpertsInterface.register(BACKEND, _experts_forward)
