"""Small models of the families that the engines serve, saved by `grouped_fp8.hf`, and the check of what was loaded."""

import warnings

import torch
import transformers
from reference import FP8, rounded, values

import grouped_fp8 as g8

_SIZES = {"vocab_size": 256, "hidden_size": 256, "num_hidden_layers": 2, "max_position_embeddings": 256}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64}
_SIZES |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4)
_SIZES |= dict.fromkeys(("num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts"), 2)
_SIZES |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0, "num_dense_layers": 0, "moe_layer_start_index": 0}
_SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ATTENTION = {"layer_types": ["full_attention"] * 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True, "mrope_section": [12, 10, 10]}
_TEXT = {"rope_parameters": _ROPE | {"partial_rotary_factor": 1.0}, "norm_topk_prob": True}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_YARN = {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 128}}
_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1, "out_hidden_size": 256}
# With the settings that published configs have beyond transformers' own.
FAMILIES = {
    **{name: {} for name in ("ernie4_5_moe", "glm4_moe", "granitemoe", "granitemoeshared")},
    **{name: {} for name in ("mixtral", "olmoe", "phimoe", "qwen2_moe", "qwen3_moe")},
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v3": _YARN | {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1},
    "exaone_moe": {"is_moe_layer": [True] * 2},
    "hunyuan_v1_moe": {"moe_intermediate_size": 128},
    "gemma4_text": {"enable_moe_block": True, "hidden_size_per_layer_input": 0, "global_head_dim": 64},
    "jamba": {"attn_layer_period": 1, "attn_layer_offset": 0},
    "lfm2_moe": _ATTENTION,
    "llama4_text": {"num_experts_per_tok": 1},
    "minimax_m2": {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    "nemotron_h": {"layers_block_type": ["attention", "moe"]},
    "qwen3_next": _HYBRID,
    "qwen3_5_moe": _TEXT | _HYBRID,
    "qwen3_vl_moe": _TEXT,
}


def _settings(kind, family):
    known = transformers.AutoConfig.for_model(kind).to_dict()
    sizes = {name: size for name, size in _SIZES.items() if name in known or name == "head_dim"}
    return sizes | {name: 128 for name in known if "intermediate_size" in name} | FAMILIES[family]


def build(family):
    if family in ("qwen3_5_moe", "qwen3_vl_moe"):
        parts = {"text_config": _settings(family + "_text", family)}
        parts["vision_config"] = _VISION | {"deepstack_visual_indexes": []}
        auto, config = transformers.AutoModelForImageTextToText, transformers.AutoConfig.for_model(family, **parts)
    else:
        config = transformers.AutoConfig.for_model(family, **_settings(family, family))
        auto = transformers.AutoModelForCausalLM
    if _HYBRID.items() <= FAMILIES[family].items():
        config.get_text_config().full_attention_interval = 2  # which published configs have, and SGLang reads
    return auto.from_config(config, dtype=torch.bfloat16).requires_grad_(False)


def save(family, recipe, folder, **options):
    """Returns the values that each layer's up and down then stand for, as `[G, N, K]`."""
    model, expected = build(family), []
    for name, weight in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.up_proj", "experts.down_proj")):
            weight = weight.normal_(std=0.06).mT if family == "llama4_text" else weight.normal_(std=0.06)
            expected.append(rounded(weight, g8.Recipe(recipe, fold=recipe == "mxfp8"), True))
    g8.hf.enable(model, recipe, freeze=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*can load this checkpoint")
        warnings.filterwarnings("ignore", ".*(share no format|SGLang may fuse)")
        model.save_pretrained(folder, **options)
    return expected


def _values(layer, projection, recipe):
    def first(*endings):
        return next(each for end in endings if (each := getattr(layer, f"{projection}_{end}", None)) is not None).data

    data, scale = first("weight_packed", "weight"), first("row_scale", "weight_scale_inv", "weight_scale")
    if recipe == "tensorwise" and scale.numel() != len(data):  # one for each row, or for gate and for up
        scale = scale.reshape(len(data), -1)
        scale, recipe = scale.repeat_interleave(data.shape[1] // scale.shape[1], 1), "rowwise"
    data = data.view(torch.uint8) if recipe == "mxfp4" else data
    return values(g8.QuantizedTensor(data, scale, "rowwise" if recipe == "mxfp8" else recipe)).cpu()


def assert_loaded(model, recipe, expected):
    """The engine's experts have exactly the saved values, and it took no other layer for a quantized one."""
    layers = [module for module in model.modules() if any(name.startswith("w2_") for name in module._parameters)]
    loaded = [_values(layer, projection, recipe) for layer in layers for projection in ("w13", "w2")]
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)
    quantized = [name for name, each in model.named_parameters() if each.dtype in (FP8, torch.uint8)]
    assert all(".w13_" in name or ".w2_" in name for name in quantized), quantized
