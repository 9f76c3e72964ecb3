"""The model: a few layers of Qwen3-30B-A3B with FP8 experts, as a config with no weights."""

import json
import zlib
from pathlib import Path
from typing import Any

import torch

_SIZES = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
_SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
_FULL_LAYERS, _FULL_VOCABULARY = 48, 151936
_FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}
_FP8_SPREAD = 100  # of the random FP8 data, about what a quantizer gives normal weights
# compressed-tensors' entries for the weights and for the activations.
SCHEMES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "rowwise": ({"strategy": "channel"}, {"strategy": "token"}),
    "blockwise": ({"strategy": "block", "block_structure": [128, 128]}, {"strategy": "group", "group_size": 128}),
}


def vocabulary(layers: int) -> int:
    """It shrinks with the layers, so that the head keeps its share of the time."""
    return _FULL_VOCABULARY * layers // _FULL_LAYERS // 64 * 64


def write_config(folder: Path, layers: int, recipe: str) -> None:
    weights, activations = SCHEMES[recipe]
    group = {
        "targets": [r"re:.*\.experts\.\d+\..*"],
        "weights": _FLOAT8 | weights | {"dynamic": False},
        "input_activations": _FLOAT8 | activations | {"dynamic": True},
    }
    quantization = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"all": group}}
    config = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "dtype": "bfloat16", **_SIZES}
    config |= {"num_hidden_layers": layers, "vocab_size": vocabulary(layers), "norm_topk_prob": True}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def redraw(model: torch.nn.Module) -> None:
    """Gives vLLM's dummy weights a real model's sizes, the same in every engine. Theirs are too small to check."""
    parameters = dict(model.named_parameters())
    for name, weight in parameters.items():
        generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
        if name.endswith("weight_scale"):
            weight.data.fill_(parameters[name.removesuffix("_scale")].shape[-1] ** -0.5 / _FP8_SPREAD)
        elif "norm" in name:
            weight.data.fill_(1)
        elif weight.ndim > 1:
            # A token, not its context, picks its experts, so the embedding is large.
            spread = _FP8_SPREAD if weight.element_size() == 1 else 1 if "embed" in name else 0.02
            values = torch.empty_like(weight, dtype=torch.bfloat16).normal_(0, spread, generator=generator)
            weight.data.copy_(values.clamp_(-448, 448))


class WorkerExtension:
    """vLLM mixes this into its worker, whose methods the benchmark can then call."""

    def redraw_weights(self: Any) -> str:
        """Also names the experts class that vLLM chose."""
        model = self.get_model()
        redraw(model)
        layer = next(module for module in model.modules() if hasattr(module, "w13_weight"))
        return type(layer.quant_method.moe_kernel.fused_experts).__name__
