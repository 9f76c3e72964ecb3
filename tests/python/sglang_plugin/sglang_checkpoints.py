"""Our saved checkpoints, rewritten in each format that SGLang reads. All hold the same data and scales."""

import json

import torch
from engine_models import FP8_BLOCKS, plain_layers, rewrite, save
from safetensors.torch import load_file

import grouped_fp8 as g8

_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
# The recipe; the settings, where they are not compressed-tensors'; and the name of the scales.
FORMATS = {
    "fp8-block": ("blockwise", FP8_BLOCKS, "weight_scale_inv"),
    "fp8-tensor": ("tensorwise", _FP8, "weight_scale"),
    "modelopt": ("tensorwise", {"quant_method": "modelopt", "quant_algo": "FP8"}, "weight_scale"),
    "mxfp8": ("mxfp8", _FP8 | {"quant_method": "mxfp8"}, "weight_scale_inv"),
    "modelopt-mxfp8": ("mxfp8", {"quant_method": "modelopt", "quant_algo": "MXFP8"}, "weight_scale"),
    "deepseek-v4": ("mxfp4", FP8_BLOCKS | {"routed_experts_quant_method": "mxfp4"}, "weight_scale_inv"),
    "compressed-tensor": ("tensorwise", {}, "weight_scale"),
    "compressed-channel": ("rowwise", {}, "weight_scale"),
    "compressed-block": ("blockwise", {}, "weight_scale"),
    "compressed-mxfp4": ("mxfp4", {}, "weight_scale"),
}


def write(model, folder, format, keep_packed=False, skip=()):
    recipe, settings, scale_name = FORMATS[format]
    save(model, folder, recipe, skip)
    state = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if format == "deepseek-v4" and tensor.dtype == torch.uint8:
            tensor = tensor.view(torch.float8_e8m0fnu if "scale" in name else torch.int8)
        if not keep_packed:  # as the loaders of Kimi-K3 and DeepSeek rename them
            name = name.removesuffix("_packed")
        state[name.replace("weight_scale", scale_name)] = tensor.clone()
    plain = plain_layers(state)
    settings = settings or json.loads((folder / "config.json").read_text())["quantization_config"]
    rewrite(folder, state, settings | {"ignore": plain, "ignored_layers": plain})
    return str(folder)


def write_with_dense(model, folder, format, part):
    """Also quantizes the dense layers that have `part` in their names. The model's are rounded alike."""
    recipe, settings, scale_name = FORMATS[format]
    write(model, folder, format)
    state = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name, weight in model.named_parameters():
        if part in name:
            rounded = g8.quantize_weight(weight, recipe)
            scale = rounded.scale.view(torch.uint8) if recipe == "mxfp8" else rounded.scale
            state |= {name: rounded.data.contiguous(), name.removesuffix("weight") + scale_name: scale.contiguous()}
            weight.copy_(rounded.dequantize())
    rewrite(folder, state, settings | {"ignored_layers": plain_layers(state)})
    return str(folder)
