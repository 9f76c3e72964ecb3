"""What `save_pretrained` writes for each family, through vLLM's own loader."""

import vllm_setup  # noqa: F401

# isort: split
import pytest
import vllm
from saved_families import FAMILIES, assert_loaded, save

# Older releases get two families, since each takes seconds.
SERVED = FAMILIES if vllm.__version__.startswith("0.36.") else ("qwen3_moe", "granitemoe")
CASES = [(family, recipe) for family in SERVED for recipe in ("rowwise", "blockwise")]
CASES += [(family, recipe) for family in ("qwen3_moe", "granitemoe") for recipe in ("tensorwise", "mxfp8", "mxfp4")]


@pytest.mark.parametrize(("family", "recipe"), CASES)
def test_the_saved_values_are_loaded(load, tmp_path, monkeypatch, family, recipe):
    # vLLM would start a process to inspect each family's class.
    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda function: function())
    expected = save(family, recipe, tmp_path / "model")
    assert_loaded(load(tmp_path / "model", language_model_only=True)[1], recipe, expected)
