"""An engine's expert layer and its activations, in float64."""

import torch
from layers import gates_into_blocks
from reference import rounded
from torch.nn import functional

import grouped_fp8 as g8


def gated(function, limit=float("inf"), beta=0.0, interleaved=False):
    def activation(x):
        gate, up = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        return function(gate.clamp(max=limit)) * (up.clamp(-limit, limit) + beta)

    activation.is_fused = True
    return activation


def step(x):
    """With a limit of 1.5."""
    gate, up = x.chunk(2, -1)
    return torch.minimum(gate / (1 + torch.exp(-gate)), x.new_tensor(1.5)) * up.clamp(-1.5, 1.5)


def situ(x):
    """With caps of 2 for the gate and 3 for up."""
    gate, up = x.chunk(2, -1)
    return 2 * torch.tanh(gate / 2) / (1 + torch.exp(-gate)) * 3 * torch.tanh(up / 3)


swiglu = gated(functional.silu)


def once_folded(recipe):
    return "rowwise" if recipe == "mxfp8" else recipe


def expected(x, weights, ids, up, down, recipe, activation=swiglu, biases=(None, None), on_input=False, round_x=True):
    """`up` and `down` hold the weights' values in float64. Activations are rounded as `recipe`'s weights need."""
    activation_recipe = g8.Recipe(recipe if recipe in ("blockwise", "mxfp8") else "rowwise")
    is_fused = hasattr(activation, "is_fused") and recipe != "mxfp4"
    in_blocks = is_fused and gates_into_blocks(activation_recipe, "swiglu", x.device)
    result = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(len(up)):
        token, pick = (ids == expert).nonzero().T
        if len(token) == 0:
            continue
        bias_up, bias_down = (0 if bias is None else bias[expert].double() for bias in biases)
        weight = weights[token, pick, None].double()
        rows = x[token].double() * (weight if on_input else 1)
        hidden = activation((rounded(rows, activation_recipe) if round_x else rows) @ up[expert].T + bias_up)
        hidden = rounded(hidden.bfloat16(), g8.Recipe("blockwise")) if in_blocks else rounded(hidden, activation_recipe)
        rows = hidden @ down[expert].T + bias_down
        result.index_add_(0, token, rows * (1 if on_input else weight))
    return result


def error(result, wanted):
    return ((result.double() - wanted).norm() / wanted.norm()).item()
