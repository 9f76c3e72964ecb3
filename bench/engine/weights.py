"""Random weights, drawn where an engine would load a checkpoint's, and so before its backend lays them out.

Every backend gets the same ones, and its routers spread the tokens as unevenly as a real model's do.
"""

import zlib

import torch
from torch import Tensor, nn

import grouped_fp8 as g8

from ..problems import skewed_loads
from ..serving.layers import Layer
from .models import Model

_UNIT_EXPONENT = 127


def _normal(name: str, shape: tuple[int, ...], spread: float, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(0, spread, generator=generator)


def _router_gains(layer: Layer, index: int) -> Tensor:
    """A spread for each expert's logit, such that it passes a common bar as often as a real expert is picked."""
    dtype = torch.get_default_dtype()  # an engine changes this, and the default device, while it loads
    torch.set_default_dtype(torch.float32)
    with torch.device("cpu"):
        loads = skewed_loads(layer.experts, index, torch.Generator().manual_seed(index))
    torch.set_default_dtype(dtype)
    gains = 1 / torch.special.ndtri(1 - layer.top_k * loads / loads.sum())
    return gains / gains.median()


def _place(parameter: Tensor, values: Tensor, padding: int) -> None:
    """Some backends pad a layer at the end of each dimension."""
    if parameter.element_size() == 1:
        parameter, values = parameter.view(torch.uint8), values.view(torch.uint8)
    values = values.reshape(*values.shape, *[1] * (parameter.ndim - values.ndim))
    parameter.fill_(padding)[tuple(map(slice, values.shape))] = values


def _draw_experts(name: str, module: nn.Module, model: Model, branch: float) -> None:
    layer, parameters = model.layer, dict(module.named_parameters(recurse=False))
    sizes = {"w13": (2 * layer.intermediate, layer.hidden, 1), "w2": (layer.hidden, layer.intermediate, branch)}
    for projection, (rows, columns, gain) in sizes.items():
        data = parameters[f"{projection}_weight"].data
        (scale,) = (each.data for key, each in parameters.items() if key.startswith(f"{projection}_weight_scale"))
        plain = _normal(name + projection, (layer.experts, rows, columns), gain * columns**-0.5, data.device)
        weight = g8.quantize_weight(plain, model.recipe)
        _place(data, weight.data, 0)
        _place(scale, weight.scale, _UNIT_EXPONENT if scale.element_size() == 1 else 1)


def expert_layers(network: nn.Module) -> dict[str, nn.Module]:
    """Before they are laid out, which may rename their weights."""
    return {name: module for name, module in network.named_modules() if "w13_weight" in module._parameters}


@torch.no_grad()
def draw(network: nn.Module, model: Model) -> None:
    """`network` is either engine's module for the model."""
    branch, routers = model.gain * model.layers**-0.5, 0
    for name, weight in network.named_parameters():
        if name.endswith(("bias", "sinks")):
            weight.zero_()
        elif "norm" in name:
            weight.fill_(1)
        elif name.endswith(".weight"):
            spread = 1 if "embed" in name else weight.shape[-1] ** -0.5 * (branch if "o_proj" in name else 1)
            weight.copy_(_normal(name, weight.shape, spread, weight.device))
            if name.endswith((".gate.weight", ".router.weight")):
                weight.mul_(_router_gains(model.layer, routers)[:, None].to(weight))
                routers += 1
    layers = expert_layers(network)
    if not routers == len(layers) == model.layers:
        raise RuntimeError(f"found {routers} routers and {len(layers)} expert layers, and not {model.layers} of each")
    for name, module in layers.items():
        _draw_experts(name, module, model, branch)
    torch.cuda.empty_cache()
