"""Checkpoints and casts that cannot give a right result are refused, with their cause."""

import json
import shutil

import pytest
import torch
from hf_models import (
    BLOCKWISE,
    EXPORTED,
    build,
    edit_config,
    experts_of,
    load_natively,
    rewrite,
    routed,
    transformers,
    write_checkpoint,
)

import grouped_fp8 as g8


def test_enable_refuses_weights_that_lost_their_scales():
    model = transformers.AutoModelForCausalLM.from_pretrained(EXPORTED / "modelopt-channel")
    with pytest.raises(ValueError, match=r"scales were dropped.*hf\.from_pretrained"):
        g8.hf.enable(model)


def test_fp8_weights_cast_behind_our_back_are_right_or_refused():
    inputs = routed()
    for recipe in ("mxfp8", "rowwise"):
        experts = experts_of(build())[0]
        g8.hf.enable(experts, recipe, freeze=True)
        expected = experts(*inputs)
        cast = {key: value.bfloat16() for key, value in experts.named_parameters()}
        if recipe == "mxfp8":
            assert torch.equal(torch.func.functional_call(experts, cast, tuple(inputs)), expected)
            continue
        with pytest.raises(RuntimeError, match="rounded its scales"):
            torch.func.functional_call(experts, cast, tuple(inputs))


def test_a_checkpoint_cast_before_enable_is_refused(tmp_path, monkeypatch):
    write_checkpoint(build(moe_intermediate_size=128), tmp_path, "blockwise", BLOCKWISE)
    model = load_natively(tmp_path / "fp8", monkeypatch).bfloat16()
    with pytest.raises(ValueError, match="was cast from FP8"):
        g8.hf.enable(model)


COMPRESSED = json.loads((EXPORTED / "compressed-tensors-channel" / "config.json").read_text())["quantization_config"]


def four_bits(format, kind, strategy, size):
    weights = {"type": kind, "num_bits": 4, "strategy": strategy, "group_size": size}
    return COMPRESSED | {"format": format, "config_groups": {"a": {"weights": weights}}}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (four_bits("nvfp4-pack-quantized", "float", "tensor_group", 16), "NVFP4 weights"),
        (four_bits("pack-quantized", "int", "group", 32), "int4 weights"),
        (BLOCKWISE | {"weight_block_size": [1, 16]}, "blocks of 1 x 16"),
        ({"quant_method": "awq", "bits": 4}, "the awq format"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "ModelOpt's NVFP4"),
        (BLOCKWISE | {"weight_block_size": [64, 64]}, "blocks of 64 x 64"),
        (BLOCKWISE | {"expert_dtype": "nvfp4"}, "expert_dtype='nvfp4'"),
        (COMPRESSED | {"config_groups": {"a": {"weights": {"type": "int", "num_bits": 8}}}}, "int8 weights"),
        (COMPRESSED | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_other_formats_are_refused_by_name(settings, named, tmp_path):
    shutil.copy(EXPORTED / "compressed-tensors-mxfp4" / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config=settings)
    with pytest.raises(ValueError, match=f"{named}.* is not supported"):
        g8.hf.from_pretrained(tmp_path)


UP = "model.layers.0.mlp.experts.2.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop(UP + "_scale"), "has no scale for it"),
        (lambda state: [state.pop(UP + end) for end in ("", "_scale")], r"must have shape \[3, 256, 256\]"),
        (lambda state: state.update({UP + "_scale": torch.ones(7, 3)}), r"a scale of shape \[7, 3\]"),
        (lambda state: state.update({UP: state[UP].view(torch.int8)}), "int8 among quantized weights"),
        (lambda state: state.update({UP + "_scale_2": torch.ones(1)}), "weight_scale_2"),
    ],
)
def test_damaged_checkpoints_are_named(change, message, tmp_path):
    shutil.copytree(EXPORTED / "modelopt-channel", tmp_path, dirs_exist_ok=True)
    rewrite(tmp_path, change)
    with pytest.raises(ValueError, match=message):
        g8.hf.from_pretrained(tmp_path)
