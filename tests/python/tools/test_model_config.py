"""The shapes read from config.json, against the modules that transformers builds from it, for every family."""

import importlib
import re
from pathlib import Path

import pytest
import torch

from grouped_fp8._tools.shapes import read_shapes

transformers = pytest.importorskip("transformers")
auto = pytest.importorskip("transformers.models.auto.configuration_auto")

MODELS = Path(transformers.__file__).with_name("models")
WITH_EXPERTS = re.compile(r"^class \w*(Expert|MoE|Moe)\w*\(nn\.Module", re.MULTILINE)
# Doge's experts are single neurons, and ViTPose picks one expert for a whole dataset.
NO_GROUPED_GEMM = {"doge", "vitpose_backbone"}
FAMILIES = sorted(
    {path.parent.name for path in MODELS.glob("*/modeling_*.py") if WITH_EXPERTS.search(path.read_text("utf-8"))}
    - NO_GROUPED_GEMM
)
# What some default configs lack before a model can be built from them, or before it has experts.
GEMMA = {"num_experts": 5, "top_k_experts": 3, "moe_intermediate_size": 96}
INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 256, "budget": 64, "compress_ratio": 4}
SETTINGS = {
    "dbrx": {"attn_config": {"rope_theta": 1e4}, "ffn_config": {"moe_top_k": 3}},
    "deepseek_ocr2": {"text_config": {"num_experts_per_tok": 3, "mlp_layer_types": ["sparse"] * 32}},
    "deepseek_v2": {"num_experts_per_tok": 3},
    "diffusion_gemma": {"text_config": GEMMA, "vision_config": {}},
    "dots1": {"n_routed_experts": 5, "num_experts_per_tok": 3, "n_shared_experts": 1},
    "gemma4": {"text_config": GEMMA | {"enable_moe_block": True}},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 5, "moe_topk": [3] * 32},
    "lfm2_moe": {"layer_types": ["conv"] * 32},
    "nllb_moe": {"num_experts": 5},
    "qwen3_omni_moe": {
        "talker_config": {"spatial_merge_size": 2, "text_config": {"shared_expert_intermediate_size": 8}}
    },
    "qwen4_exp": {"text_config": {f"indexer_{name}": size for name, size in INDEXER.items()}},
}


def config_of(family, **settings):
    types = [name for name in auto.CONFIG_MAPPING_NAMES if auto.model_type_to_module_name(name) == family]
    name = next((name for name in types if name.replace("-", "_") in (family, f"{family}_mm_model")), types[0])
    return transformers.AutoConfig.for_model(name, **settings)


def build(family, config):
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    classes = [getattr(module, name) for name in module.__all__ if not re.search("PreTrained|Audio|Vision", name)]
    with torch.device("meta"):
        return next(each for each in classes if getattr(each, "config_class", None) is type(config))(config)


def gemms_of(model):
    """Each expert GEMM, as its groups and its two widths in rising order, since families store either transpose."""
    found = set()
    for path, module in model.named_modules():
        if re.search("shared|attention", path) or not re.search(r"\.experts$|mlp\.(input|output)_linear$", path):
            continue
        weights = {name: weight for name, weight in module.named_parameters() if weight.ndim > 1 and "bias" not in name}
        if isinstance(module, torch.nn.ModuleDict):  # one module for each expert
            found |= {(len(weights) // 2, *sorted(weight.shape)) for weight in weights.values()}
        elif "mlp.v1" in weights:  # DBRX flattens its experts, and keeps gate and up apart
            groups, inner, hidden = module.mlp.moe_num_experts, module.mlp.ffn_hidden_size, module.mlp.hidden_size
            found |= {(groups, *sorted((width, hidden))) for width in (inner, 2 * inner)}
        else:  # LongCat's up weights have unused entries for its identity experts
            groups = min(len(weight) for weight in weights.values())
            found |= {(groups, *sorted(weight.shape[1:])) for weight in weights.values()}
    return found


def shapes_of(config, folder):
    config.save_pretrained(folder)
    return read_shapes(str(folder), tokens=[1])


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(tmp_path, family):
    config = config_of(family, **SETTINGS.get(family, {}))
    model, shapes = build(family, config), shapes_of(config, tmp_path)
    assert {(shape.G, *sorted((shape.N, shape.K))) for shape in shapes} == gemms_of(model)
    top_k = {module.top_k for module in model.modules() if isinstance(getattr(module, "top_k", None), int)}
    assert {shape.M for shape in shapes} == top_k or not top_k
    assert all(up.K == down.N for up, down in zip(shapes[::2], shapes[1::2], strict=True))


def test_latent_experts_with_no_gate(tmp_path):
    config = config_of("nemotron_h", hidden_size=4096, moe_latent_size=1024, moe_intermediate_size=2688)
    assert [(shape.N, shape.K) for shape in shapes_of(config, tmp_path)] == [(2688, 1024), (1024, 2688)]
    assert gemms_of(build("nemotron_h", config)) == {(config.n_routed_experts, 1024, 2688)}


def test_two_models_in_one_are_named(tmp_path):
    names = {shape.name for shape in shapes_of(config_of("qwen3_omni_moe"), tmp_path)}
    assert names == {"thinker-up", "thinker-down", "talker-up", "talker-down"}


@pytest.mark.parametrize(
    ("family", "message"), [("doge", "single neuron"), ("vitpose_backbone", "has none of"), ("gemma4", "switched off")]
)
def test_families_with_no_grouped_gemm(tmp_path, family, message):
    with pytest.raises(ValueError, match=message):
        shapes_of(config_of(family), tmp_path)
