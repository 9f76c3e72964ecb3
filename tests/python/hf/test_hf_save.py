"""What `save_pretrained` writes for frozen experts, read by us, by compressed-tensors and by hand."""

import copy
import json

import pytest
import torch
from hf_models import MODELS, build, experts_of, load_eager, logits, round_weights, safetensors, weights_of
from reference import FP8

import grouped_fp8 as g8

RECIPES = ["tensorwise", "rowwise", "blockwise", "mxfp8", "mxfp4", g8.Recipe("mxfp8", rounding="floor", fold=True)]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe if isinstance(recipe, str) else "folded")
@torch.no_grad()
def test_round_trip(device, name, recipe, tmp_path):
    model = build(name, device, tie_word_embeddings=True)
    g8.hf.enable(model, recipe, freeze=True)
    for folder in (tmp_path / "first", tmp_path / "second"):
        model.save_pretrained(folder, max_shard_size="200KB")
        loaded, report = g8.hf.from_pretrained(folder, device_map=device, output_loading_info=True)
        assert not any(report.values())
        assert torch.equal(logits(loaded), logits(model))
        model = loaded


@pytest.mark.parametrize("name", ["gpt_oss", "llama4_text"])
@torch.no_grad()
def test_round_trip_under_the_models_own_names(name, tmp_path):
    model = build(name)
    g8.hf.enable(model, freeze=True)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert torch.equal(logits(g8.hf.from_pretrained(tmp_path)), logits(model))


@torch.no_grad()
def test_compressed_tensors_reads_it(recipe, tmp_path):
    library = pytest.importorskip("compressed_tensors")
    eager = build(hidden_size=256, moe_intermediate_size=256)
    model = copy.deepcopy(eager)
    g8.hf.enable(model, recipe, freeze=True)
    model.save_pretrained(tmp_path, checkpoint_format="compressed-tensors")
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    (scheme,) = library.QuantizationConfig.model_validate(settings).config_groups.values()
    compressor = library.BaseCompressor.get_value_from_registry(scheme.format)
    state, prefix = safetensors.load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.experts.2."
    gate_up, down = (weight[2] for weight in round_weights(experts_of(eager)[0], recipe))
    for name, expected in zip(("gate_proj", "up_proj", "down_proj"), (*gate_up.chunk(2), down), strict=True):
        stored = {key: state[f"{prefix}{name}.{key}"] for key in ("weight", "weight_scale")}
        torch.testing.assert_close(compressor.decompress(stored, scheme)["weight"].float(), expected)


@torch.no_grad()
def test_transformers_alone_reads_it(tmp_path):
    pytest.importorskip("compressed_tensors")
    eager = build("mixtral").bfloat16()
    model = copy.deepcopy(eager)
    g8.hf.enable(model, freeze=True)
    model.save_pretrained(tmp_path)
    theirs = weights_of(experts_of(load_eager(tmp_path))[0])
    torch.testing.assert_close(theirs, round_weights(experts_of(eager)[0], "rowwise"))


@pytest.mark.parametrize(
    ("name", "key", "shape"),
    [
        ("qwen3_moe", "mlp.experts.3.up_proj.weight", (192, 128)),
        ("mixtral", "block_sparse_moe.experts.3.w3.weight", (128, 128)),
        ("granitemoe", "block_sparse_moe.experts.3.up_proj.weight", (96, 128)),
        ("llama4_text", "feed_forward.experts.3.up_proj.weight", (96, 128)),
    ],
)
def test_the_files_have_the_familys_own_names(name, key, shape, tmp_path):
    model = build(name)
    g8.hf.enable(model, freeze=True)
    model.save_pretrained(tmp_path)
    state, key = safetensors.load_file(tmp_path / "model.safetensors"), "model.layers.0." + key
    assert (state[key].dtype, state[key].shape, state[key + "_scale"].shape) == (FP8, shape, (*shape[:-1], 1))
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["format"] == "float-quantized"


@torch.no_grad()
def test_layers_that_differ(tmp_path):
    model = build("mixtral", num_hidden_layers=3)
    g8.hf.enable(model, "mxfp8", freeze=True, skip="*.[12]")
    g8.hf.enable(model.model.layers[2], "rowwise", freeze=True)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(g8.hf.from_pretrained(tmp_path, experts_implementation="eager")), logits(model))

    is_match = pytest.importorskip("compressed_tensors.utils.match").match_name
    groups = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["config_groups"].values()
    for layer, expected in enumerate([["group"], [], ["channel"]]):
        name = f"model.layers.{layer}.block_sparse_moe.experts.0.w1"
        matched = [group for group in groups if any(is_match(name, target) for target in group["targets"])]
        assert [group["weights"]["strategy"] for group in matched] == expected


@torch.no_grad()
def test_a_state_dict_that_is_passed_is_the_one_saved(tmp_path):
    model, other, plain = build(), build(), build()
    for each in (model, other):
        g8.hf.enable(each, freeze=True)
    model.save_pretrained(tmp_path, state_dict=other.state_dict())
    assert torch.equal(logits(g8.hf.from_pretrained(tmp_path)), logits(other))
    with pytest.raises(ValueError, match="must be a whole FP8 tensor"):
        model.save_pretrained(tmp_path, state_dict=plain.state_dict())


def test_a_model_that_does_not_know_of_its_frozen_part_is_not_saved_wrong(tmp_path):
    model = build()
    g8.hf.enable(model.model.layers[0], freeze=True)
    with pytest.raises(ValueError, match="froze a part of it"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))
