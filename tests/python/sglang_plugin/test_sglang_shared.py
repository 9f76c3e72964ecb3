"""A shared expert, which SGLang fuses into the routed ones on a GPU, through SGLang's own loader."""

from sglang_setup import DEVICE

# isort: split
import pytest
import torch
from engine_models import EXPERTS, build_glm, save, served
from engine_reference import once_folded
from reference import rounded
from sglang.srt.models.glm4_moe import Glm4MoeForCausalLM
from sglang_checkpoints import FORMATS, write, write_with_dense
from sglang_loading import check

import grouped_fp8 as g8

SHARED = "model.layers.0.mlp.shared_experts"


@pytest.fixture(autouse=True)
def fuses_as_on_a_gpu(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(Glm4MoeForCausalLM, "shared_experts_fusion_disable_reason", lambda *_: None)


def shared_weights(source):
    shared = source.get_submodule(SHARED)
    return torch.cat([shared.gate_proj.weight, shared.up_proj.weight]), shared.down_proj.weight.clone()


@pytest.mark.parametrize("format", ["fp8-block", "mxfp8"])
def test_a_quantized_one_is_the_last_expert(load, tmp_path, format):
    source, recipe = build_glm(), FORMATS[format][0]
    shared = [rounded(each[None], g8.Recipe(recipe, fold=recipe == "mxfp8"), True) for each in shared_weights(source)]
    wanted = [torch.cat(parts) for parts in zip(served(source, recipe), shared, strict=True)]
    model = load(write_with_dense(source, tmp_path, format, "shared_experts"))
    assert model.get_submodule(EXPERTS).num_experts == 9
    check(model, *wanted, once_folded(recipe), factor=1.5 if DEVICE == "cuda" else 1)


@pytest.mark.parametrize("format", ["rowwise", "fp8-block", "modelopt"])
def test_an_unquantized_one_stays_apart_with_its_values(load, tmp_path, format):
    """SGLang alone would cast it to FP8, with no scales."""
    source = build_glm()
    wanted = shared_weights(source)
    model = load(write(source, tmp_path, format) if format in FORMATS else save(source, tmp_path, format))
    assert model.get_submodule(EXPERTS).num_experts == 8
    shared = model.get_submodule(SHARED)
    loaded = shared.gate_up_proj.weight.cpu(), shared.down_proj.weight.cpu()
    torch.testing.assert_close(loaded, wanted, rtol=0, atol=0)
