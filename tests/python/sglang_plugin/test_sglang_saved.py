"""What `save_pretrained` writes for each family, through SGLang's own loader."""

import sglang_setup  # noqa: F401

# isort: split
import pytest
from saved_families import FAMILIES, assert_loaded, save

# SGLang has no named FusedMoE for the first four, and loads Llama4's experts only with its vision tower.
UNSERVED = ("afmoe", "hunyuan_v1_moe", "jamba", "phimoe", "llama4_text")
CASES = [(family, recipe) for family in FAMILIES if family not in UNSERVED for recipe in ("rowwise", "blockwise")]
CASES += [(family, recipe) for family in ("qwen3_moe", "granitemoe") for recipe in ("tensorwise", "mxfp8", "mxfp4")]
ATTENTION = {"exaone_moe": "triton", "gemma4_text": "triton", "lfm2_moe": "torch_native"}  # they refuse the other


@pytest.mark.parametrize(("family", "recipe"), CASES)
def test_the_saved_values_are_loaded(load, tmp_path, family, recipe):
    options = {"checkpoint_format": "fp8"} if recipe.startswith("mx") else {}
    expected = save(family, recipe, tmp_path / "model", **options)
    attention = {"attention_backend": ATTENTION[family]} if family in ATTENTION else {}
    assert_loaded(load(tmp_path / "model", **attention), recipe, expected)
