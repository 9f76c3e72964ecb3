"""A tiny random model of each family in the installed transformers whose experts we convert."""

import re
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")
auto = transformers.models.auto

_HAS_EXPERTS = re.compile(r"^(@use_experts_implementation|class (Llama4TextExperts|Step3p7Experts))", re.MULTILINE)
FOLDERS = sorted(
    {
        path.parent.name
        for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
        if _HAS_EXPERTS.search(path.read_text(encoding="utf-8"))
    }
)
# The first pattern that a setting's name matches caps its value. Gate and up together are square; down is not.
_CAPS = {
    r"^(hidden_size|d_model|moe_latent_size|out_hidden_size)$": 256,
    r"intermediate|ffn_|_ffn|expert_dim|mlp_dim": 128,
    r"per_tok|^(?!index).*top_?k|moe_k$": 2,
    r"^n_group$|shared_experts$": 1,
    r"(^|_)(num|n)_.*experts$": 4,
    r"vocab|codebook_size|n_embed$": 32,
    r"heads$|_groups$": 2,
    r"hidden_size|_rank$|_dim$|_size$|channels$|d_vision|mm_embed": 64,
    r"position|_length$|_len$": 64,
    r"token_(id|index)$": 1,
}
# What a family's default config leaves unset.
_WANTED = {
    "deepseek_ocr2_text": {"mlp_layer_types": ["sparse"] * 2},
    "gemma4_text": {"enable_moe_block": True},
    "granitemoehybrid": {"layer_types": ["full_attention"] * 2, "mamba_d_head": 256},
    "hunyuan_v1_moe": {"head_dim": 64},
    "kolibri1_1": {"index_layers": None, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["full_attention"] * 2, "num_dense_layers": 0},
}


def _uniform(settings):
    """Without those for single layers, which are gone."""
    kept = {name: each for name, each in settings.items() if name != "per_layer_config"}
    return {name: _uniform(each) if isinstance(each, dict) else each for name, each in kept.items()}


def _shrink(config, layers):
    settings = vars(config)
    depths = {name: each for name, each in settings.items() if re.search(r"^depth$|_layers$", name)}
    depths = {name: each for name, each in depths.items() if type(each) is int and each > layers}
    lengths = {*depths.values(), getattr(config, "num_hidden_layers", None)}
    for name, value in list(settings.items()):
        cap = next((cap for pattern, cap in _CAPS.items() if re.search(pattern, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value, layers)
        elif isinstance(value, list | tuple):
            value = value[:layers] if len(value) in lengths else value
            settings[name] = [min(each, cap) if cap and type(each) is int else each for each in value]
        elif name in depths:
            settings[name] = 0 if "shared" in name else layers
        elif cap and type(value) is int:
            settings[name] = min(value, cap)
        elif cap and value is None and re.search(r"(^|_)(num|n)_.*experts$|moe_intermediate|top_k_exp|per_tok$", name):
            settings[name] = cap
    settings.update(_WANTED.get(config.model_type, {}))
    return config


def _model_classes(folder):
    """Those with a head come first."""
    names = auto.configuration_auto.CONFIG_MAPPING_NAMES
    kinds = [kind for kind in names if auto.configuration_auto.model_type_to_module_name(kind) == folder]
    for mapping in ("MODEL_FOR_IMAGE_TEXT_TO_TEXT", "MODEL_FOR_CAUSAL_LM", "MODEL"):
        classes = getattr(auto.modeling_auto, mapping + "_MAPPING_NAMES")
        yield from (getattr(transformers, classes[kind]) for kind in kinds if kind in classes)
    module = getattr(transformers.models, folder)
    yield from (
        getattr(module, name) for name in dir(module) if re.search("TextModel$|ForConditionalGeneration$", name)
    )


def has_experts(model):
    return any(name.endswith("experts.down_proj") for name, _ in model.named_parameters())


def tiny_model(folder):
    """It is never run, so its sizes need only build."""
    failures = []
    for kind in _model_classes(folder):
        for layers in (2, 5):
            try:
                config = kind.config_class.from_dict(_uniform(_shrink(kind.config_class(), layers).to_dict()))
                with torch.device("meta"):
                    model = kind(config)
                assert has_experts(model) and model.num_parameters() < 3e7, model.num_parameters()
            except Exception as error:
                failures.append(f"{kind.__name__}: {error!r:.200}")
                continue
            model = kind(config).eval().requires_grad_(False)
            for parameter in model.parameters():
                if parameter.is_floating_point():
                    parameter.uniform_(-0.1, 0.1)
            return model
    pytest.fail(f"could not build {folder}: {failures}")
