"""The models, as configs with no weights. Only their experts are quantized."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grouped_fp8 import RecipeName

from ..serving.layers import LAYERS, Layer


@dataclass(frozen=True)
class Model:
    name: str
    recipe: RecipeName
    layer: Layer
    gain: float  # of all the layers' branches together; it makes them add about half the embedding's size
    config: dict[str, Any]

    @property
    def layers(self) -> int:
        return self.config["num_hidden_layers"]

    @property
    def vocabulary(self) -> int:
        return self.config["vocab_size"]

    def write(self, folder: Path) -> None:
        (folder / "config.json").write_text(json.dumps(self.config | {"dtype": "bfloat16"}))


def _compressed_rows(plain: list[str]) -> dict[str, Any]:
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    weights, tokens = fp8 | {"strategy": "channel", "dynamic": False}, fp8 | {"strategy": "token", "dynamic": True}
    groups = {"all": {"targets": ["Linear"], "weights": weights, "input_activations": tokens}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups, "ignore": plain}


def _qwen(recipe: RecipeName, layers: int) -> Model:
    layer = LAYERS["qwen3-30b"]
    parts = [*(f"self_attn.{each}_proj" for each in "qkvo"), "mlp.gate"]
    plain = [*(f"model.layers.{index}.{part}" for index in range(layers) for part in parts), "lm_head"]
    fp8 = {"activation_scheme": "dynamic", "ignored_layers": plain}
    formats = {
        "rowwise": _compressed_rows(plain),
        "blockwise": fp8 | {"quant_method": "fp8", "weight_block_size": [128, 128]},
        "mxfp8": fp8 | {"quant_method": "mxfp8"},
    }
    config: dict[str, Any] = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
    config |= {"num_hidden_layers": layers, "hidden_size": layer.hidden, "vocab_size": 151936, "norm_topk_prob": True}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    config |= {"num_experts": layer.experts, "num_experts_per_tok": layer.top_k}
    config |= {"moe_intermediate_size": layer.intermediate, "quantization_config": formats[recipe]}
    return Model("Qwen3-30B-A3B", recipe, layer, 2, config)


def _gpt_oss(layers: int) -> Model:
    layer = LAYERS["gpt-oss-20b"]
    plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config: dict[str, Any] = {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss"}
    config |= {"num_hidden_layers": layers, "hidden_size": layer.hidden, "vocab_size": 201088, "swiglu_limit": 7.0}
    config |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128}
    config |= {"num_local_experts": layer.experts, "num_experts_per_tok": layer.top_k}
    config |= {"intermediate_size": layer.intermediate}
    config |= {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": plain}}
    return Model("gpt-oss-20b", "mxfp4", layer, 1, config)


def model_for(recipe: RecipeName, layers: int | None = None) -> Model:
    """The whole model, or its first layers."""
    return _gpt_oss(layers or 24) if recipe == "mxfp4" else _qwen(recipe, layers or 48)
