"""The shapes read from config.json, against the modules that transformers builds from it, for every family."""

import importlib
import itertools
import json
import re
from pathlib import Path

import pytest
import torch

from grouped_fp8._tools.shapes import read_shapes

transformers = pytest.importorskip("transformers")
auto = pytest.importorskip("transformers.models.auto.configuration_auto")

MODELS = Path(transformers.__file__).with_name("models")
# A family may define experts, or only configure another's.
WITH_EXPERTS = {
    "modeling": re.compile(r"^class \w*(Expert|MoE|Moe)\w*\(nn\.Module", re.MULTILINE),
    "configuration": re.compile(r"(num|routed|local)_experts\b"),
}
# Doge's experts are single neurons, and ViTPose picks one expert for a whole dataset.
NO_GROUPED_GEMM = {"doge", "vitpose_backbone"}
FAMILIES = sorted(
    {
        path.parent.name
        for kind, pattern in WITH_EXPERTS.items()
        for path in MODELS.glob(f"*/{kind}_*.py")
        if pattern.search(path.read_text("utf-8"))
    }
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
# Routers with no `top_k` attribute: the key that their forward reads, or the number of experts that their code picks.
OTHER_TOP_K = {"aria": "moe_topk", "diffusion_gemma": "top_k_experts", "gemma4": "top_k_experts"}
OTHER_TOP_K |= {"nllb_moe": 2, "switch_transformers": 1}
# The keys that could be taken for a size. These are wider than the reader's own lists, to catch a key that it lacks.
WIDTH = re.compile(r"intermediate|ffn_(dim|hidden)|d_ff|(expert|moe|latent).*_(size|dim)$")
TOP_K = re.compile(r"experts_per_tok|^(moe_)?top_?k(_experts)?$|^moe_k$")
COUNT = re.compile(r"(num|routed|local)_experts$")


def config_of(family, **settings):
    types = [name for name in auto.CONFIG_MAPPING_NAMES if auto.model_type_to_module_name(name) == family]
    name = next((name for name in types if name.replace("-", "_") in (family, f"{family}_mm_model")), types[0])
    return transformers.AutoConfig.for_model(name, **settings)


def make_sizes_distinct(config):
    """No width is another's, twice another's or the model's own, which stays since attention's sizes depend on it."""
    fresh = {TOP_K: itertools.count(3), COUNT: itertools.count(48, 16), WIDTH: itertools.count(1000, 16)}
    if config.model_type == "zaya":  # it refuses any top-k but 1
        del fresh[TOP_K]
    sections = [config]
    for section in sections:
        for key, value in list(vars(section).items()):
            values = next((values for pattern, values in fresh.items() if pattern.search(key)), None)
            if isinstance(value, transformers.PreTrainedConfig):
                sections.append(value)
            elif values and isinstance(value, list):
                replacements = {each: next(values) for each in dict.fromkeys(value)}
                setattr(section, key, [replacements[each] for each in value])
            elif values and (value is None or type(value) is int):
                setattr(section, key, next(values))


def build(family, config):
    if not (MODELS / family / f"modeling_{family}.py").exists():
        with torch.device("meta"):
            return transformers.AutoModel.from_config(config)
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    classes = [getattr(module, name) for name in module.__all__ if not re.search("PreTrained|Audio|Vision", name)]
    with torch.device("meta"):
        return next(each for each in classes if getattr(each, "config_class", None) is type(config))(config)


def modules_of(model):
    """Less the shared experts, and those of attention and of a vision tower, which the shapes leave out."""
    left_out = re.compile(r"shared|attention|vision_(tower|encoder|model)|visual")
    return {path: module for path, module in model.named_modules() if not left_out.search(path)}


def gemms_of(model):
    """Each expert GEMM, as its groups and its two widths in rising order, since families store either transpose."""
    found = set()
    for path, module in modules_of(model).items():
        if not re.search(r"\.experts$|mlp\.(input|output)_linear$", path):
            continue
        matrices = {name: each for name, each in module.named_parameters() if each.ndim > 1}
        weights = {name: weight for name, weight in matrices.items() if not re.search("bias|norm", name)}
        if isinstance(module, torch.nn.ModuleDict):  # one module for each expert
            found |= {(len(weights) // 2, *sorted(weight.shape)) for weight in weights.values()}
        elif "mlp.v1" in weights:  # DBRX flattens its experts, and keeps gate and up apart
            groups, inner, hidden = module.mlp.moe_num_experts, module.mlp.ffn_hidden_size, module.mlp.hidden_size
            found |= {(groups, *sorted((width, hidden))) for width in (inner, 2 * inner)}
        else:  # LongCat's up weights have unused entries for its identity experts
            groups = min(len(weight) for weight in weights.values())
            found |= {(groups, *sorted(weight.shape[1:])) for weight in weights.values()}
    return found


def top_k_of(family, model):
    if other := OTHER_TOP_K.get(family):
        return {other if isinstance(other, int) else getattr(model.config.get_text_config(), other)}
    return {each.top_k for each in modules_of(model).values() if isinstance(getattr(each, "top_k", None), int)}


def shapes_of(config, folder):
    config.save_pretrained(folder)
    return read_shapes(str(folder), tokens=[1])


@pytest.mark.parametrize("sizes", ["default", "distinct"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(tmp_path, family, sizes):
    config = config_of(family, **SETTINGS.get(family, {}))
    if sizes == "distinct":
        make_sizes_distinct(config)
    model, shapes = build(family, config), shapes_of(config, tmp_path)
    assert {(shape.G, *sorted((shape.N, shape.K))) for shape in shapes} == gemms_of(model)
    assert {shape.M for shape in shapes} == top_k_of(family, model)
    assert all(up.K == down.N for up, down in zip(shapes[::2], shapes[1::2], strict=True))


def test_latent_experts_with_no_gate(tmp_path):
    config = config_of("nemotron_h", hidden_size=4096, moe_latent_size=1024, moe_intermediate_size=2688)
    assert [(shape.N, shape.K) for shape in shapes_of(config, tmp_path)] == [(2688, 1024), (1024, 2688)]
    assert gemms_of(build("nemotron_h", config)) == {(config.n_routed_experts, 1024, 2688)}


def shapes_in(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return [(shape.name, shape.G, shape.M, shape.N, shape.K) for shape in read_shapes(str(folder), tokens=[1])]


@pytest.mark.parametrize(("latent", "width"), [(3584, 3584), (None, 7168)])
def test_kimi_k3s_experts_are_narrower_than_the_model(tmp_path, latent, width):
    text = {"hidden_size": 7168, "routed_expert_hidden_size": latent, "moe_intermediate_size": 3072}
    text |= {"num_experts": 896, "num_experts_per_token": 16}
    expected = [("experts-up", 896, 16, 6144, width), ("experts-down", 896, 16, width, 3072)]
    assert shapes_in(tmp_path, {"text_config": text}) == expected


@pytest.mark.parametrize(
    ("layers", "counts"),
    [
        ({"num_hidden_layers": 2}, [8, 4]),
        ({"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]}, [4]),
        ({"num_hidden_layers": 2, "mlp_layer_types": ["sparse", "dense"]}, [8]),
    ],
)
def test_layers_with_a_config_of_their_own(tmp_path, layers, counts):
    config = {"num_experts": 8, "num_experts_per_tok": 2, "hidden_size": 64, "intermediate_size": 96, **layers}
    shapes = shapes_in(tmp_path, config | {"per_layer_config": {"01": {"num_experts": 4}}})
    assert [shape[1] for shape in shapes[::2]] == counts
    with pytest.raises(ValueError, match="per_layer_config must map layers' numbers to objects"):
        shapes_in(tmp_path, config | {"per_layer_config": {"01": 4}})


def test_an_encoder_and_a_decoder_of_different_widths(tmp_path):
    config = config_of("nllb_moe", num_experts=5, encoder_ffn_dim=96, decoder_ffn_dim=160)
    assert [shape.N for shape in shapes_of(config, tmp_path)[::2]] == [96, 160]
    config.encoder_sparse_step = 0
    assert [shape.N for shape in shapes_of(config, tmp_path)[::2]] == [160]
    assert gemms_of(build("nllb_moe", config)) == {(5, 160, config.d_model)}


def test_two_models_in_one_are_named(tmp_path):
    names = {shape.name for shape in shapes_of(config_of("qwen3_omni_moe"), tmp_path)}
    assert names == {"thinker-up", "thinker-down", "talker-up", "talker-down"}


@pytest.mark.parametrize(
    ("family", "message"), [("doge", "single neuron"), ("vitpose_backbone", "has none of"), ("gemma4", "switched off")]
)
def test_families_with_no_grouped_gemm(tmp_path, family, message):
    with pytest.raises(ValueError, match=message):
        shapes_of(config_of(family), tmp_path)
