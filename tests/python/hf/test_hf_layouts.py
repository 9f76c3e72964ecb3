"""Families whose checkpoints hold the experts in an order of their own: stacked, transposed, interleaved or mixed."""

import copy

import pytest
import torch
from hf_models import transformers

import grouped_fp8 as g8

TEXT = {"vocab_size": 32, "hidden_size": 128, "num_hidden_layers": 1, "pad_token_id": 0, "num_experts_per_tok": 2}
TEXT |= {"num_attention_heads": 1, "num_key_value_heads": 1, "intermediate_size": 128, "moe_intermediate_size": 256}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "num_attention_heads": 1, "patch_size": 2}
VISION |= {"depth": 1, "num_hidden_layers": 1, "out_hidden_size": 32, "image_size": 8}
SPARSE = {"mlp_layer_types": ["sparse"]}
FAMILIES = {
    "qwen3_vl_moe": {"num_experts": 3},
    "step3p7": SPARSE | {"n_routed_experts": 3, "share_expert_dim": 32},
    "ernie4_5_vl_moe": SPARSE | {"moe_num_experts": 3, "moe_intermediate_size": [256, 128], "moe_k": 2},
    "inkling_mm_model": SPARSE | {"n_routed_experts": 3},
}


def assert_same_state(model, other):
    states = ({key: value.float() for key, value in each.state_dict().items()} for each in (model, other))
    torch.testing.assert_close(*states, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_loading_and_saving_give_what_freezing_does(family, tmp_path):
    parts = {"text_config": TEXT | FAMILIES[family], "vision_config": dict(VISION)}
    plain = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(family, **parts))
    plain.save_pretrained(tmp_path / "plain")
    for recipe in ("tensorwise", "rowwise", "blockwise"):
        frozen, loaded = copy.deepcopy(plain), g8.hf.from_pretrained(tmp_path / "plain", recipe)
        g8.hf.enable(frozen, recipe, freeze=True)
        assert_same_state(loaded, frozen)
        loaded.save_pretrained(tmp_path / recipe)
        assert_same_state(g8.hf.from_pretrained(tmp_path / recipe), frozen)
