"""Checkpoints in each format, through SGLang's own loader, and then one of its layers against float64."""

import json
from pathlib import Path

from sglang_setup import DEVICE

# isort: split
import pytest
import torch
from engine_models import EXPERTS, build, build_gpt_oss, far_apart, rewrite, rounded_experts, save, served
from engine_reference import once_folded
from reference import ACTIVATIONS
from safetensors.torch import load_file
from sglang.srt.layers.quantization import QUANTIZATION_METHODS
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang_checkpoints import FORMATS, write
from sglang_loading import check


def update(model, folder):
    """The steps of SGLang's update from disk."""
    DefaultModelLoader.restore_weights_before_loading(model, torch.device(DEVICE))
    weights = load_file(Path(folder) / "model.safetensors").items()
    DefaultModelLoader.load_weights_only(model, weights, torch.device(DEVICE))
    DefaultModelLoader.postprocess_weights(model, torch.device(DEVICE))


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_loaded_and_updated(load, tmp_path, format):
    recipe, sources = FORMATS[format][0], [build(seed) for seed in range(2)]
    sources[1].get_submodule(EXPERTS).down_proj.mul_(4)  # so that the old scales would be far off
    wanted = [served(source, recipe) for source in sources]
    model, inputs = load(write(sources[0], tmp_path / "first", format)), once_folded(recipe)
    check(model, *wanted[0], inputs)
    addresses = [weight.data_ptr() for weight in model.get_submodule(EXPERTS).parameters()]
    update(model, write(sources[1], tmp_path / "second", format))
    check(model, *wanted[1], inputs)
    assert [weight.data_ptr() for weight in model.get_submodule(EXPERTS).parameters()] == addresses
    bytes_per_weight = sum(p.nbytes for p in model.get_submodule(EXPERTS).parameters()) / sum(
        map(torch.numel, wanted[1])
    )
    assert bytes_per_weight < (0.55 if recipe == "mxfp4" else 1.06)


def test_gate_and_up_keep_their_own_tensorwise_scales(load, tmp_path):
    source = build()
    up, down = rounded_experts(source, "tensorwise")
    state = load_file(Path(write(source, tmp_path, "fp8-tensor")) / "model.safetensors")
    state = {name: tensor * 3 if "up_proj.weight_scale" in name else tensor.clone() for name, tensor in state.items()}
    rewrite(tmp_path, state, json.loads((tmp_path / "config.json").read_text())["quantization_config"])
    up[:, 128:] *= 3
    check(load(tmp_path), up, down, "rowwise")


def test_experts_that_the_loader_skipped_are_an_error(load, tmp_path):
    with pytest.raises(ValueError, match=r"layers.0.mlp.experts: SGLang loaded no MXFP4 weights.*weight_packed"):
        load(write(build(), tmp_path, "compressed-mxfp4", keep_packed=True))


def test_gpt_oss(load, tmp_path, monkeypatch):
    monkeypatch.setitem(QUANTIZATION_METHODS, "mxfp4", Mxfp4Config)  # without a GPU, only its CPU build lists it
    source = build_gpt_oss()
    experts, wanted = source.get_submodule(EXPERTS), rounded_experts(source, "mxfp4")
    biases = [bias.clone().to(DEVICE) for bias in (experts.gate_up_proj_bias, experts.down_proj_bias)]
    model = load(save(source, tmp_path, "mxfp4"), attention_backend="triton")
    check(model, *wanted, "mxfp4", activation=ACTIVATIONS["gpt_oss"], biases=biases)


def test_weights_that_cannot_fold_stay_exact(load, tmp_path):
    source = far_apart(build())
    wanted = rounded_experts(source, "mxfp8")
    check(load(write(source, tmp_path, "mxfp8")), *wanted, "mxfp8")


def test_a_folded_layer_refuses_weights_that_cannot_fold(load, tmp_path):
    model = load(write(build(), tmp_path / "first", "mxfp8"))
    with pytest.raises(ValueError, match=r"layers.0.mlp.experts: .* folded at start-up.*restart the engine"):
        update(model, write(far_apart(build()), tmp_path / "second", "mxfp8"))


def test_an_update_that_skips_the_experts_leaves_them_alone(load, tmp_path):
    source = build()
    wanted = served(source, "mxfp8")
    model = load(write(source, tmp_path, "mxfp8"))
    DefaultModelLoader.postprocess_weights(model, torch.device(DEVICE))
    check(model, *wanted, "rowwise")
