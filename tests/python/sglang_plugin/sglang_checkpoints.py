"""Our saved checkpoints, rewritten in each format that SGLang reads. All hold the same data and scales."""

import json

import torch
from engine_models import rewrite, save
from safetensors.torch import load_file

_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_BLOCKS = _FP8 | {"weight_block_size": [128, 128]}
# The recipe; the settings, where they are not compressed-tensors'; and the name of the scales.
FORMATS = {
    "fp8-block": ("blockwise", _BLOCKS, "weight_scale_inv"),
    "fp8-tensor": ("tensorwise", _FP8, "weight_scale"),
    "modelopt": ("tensorwise", {"quant_method": "modelopt", "quant_algo": "FP8"}, "weight_scale"),
    "mxfp8": ("mxfp8", _FP8 | {"quant_method": "mxfp8"}, "weight_scale_inv"),
    "deepseek-v4": ("mxfp4", _BLOCKS | {"routed_experts_quant_method": "mxfp4"}, "weight_scale_inv"),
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
    plain = [
        name.removesuffix(".weight") for name, each in state.items() if each.dtype == torch.bfloat16 and each.ndim == 2
    ]
    settings = settings or json.loads((folder / "config.json").read_text())["quantization_config"]
    rewrite(folder, state, settings | {"ignore": plain, "ignored_layers": plain})
    return str(folder)
