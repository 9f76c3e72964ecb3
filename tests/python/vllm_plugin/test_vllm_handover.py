"""Layers that go to vLLM's own backend, and engines that do not name ours."""

import logging

import vllm_setup  # noqa: F401

# isort: split
import pytest
import vllm
from engine_models import EXPERTS, build, rounded_experts, save, save_as_fp8
from vllm.config import replace, set_current_vllm_config
from vllm.model_executor.model_loader import get_model
from vllm_loading import check

SECOND = "model.layers.1.mlp.experts"


@pytest.fixture
def warnings(monkeypatch):
    """Gives those that the plugin has logged. A filter sees them, as vLLM drops handlers when it sets up logging."""
    logger, lines = logging.getLogger("vllm.plugins.grouped_fp8"), []
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "WARNING")
    monkeypatch.setattr(logger, "filters", [lambda record: lines.append(record.getMessage())])
    logger.setLevel(logging.WARNING)
    yield lines
    logger.setLevel(logging.NOTSET)


def method_of(model, path=EXPERTS):
    return model.get_submodule(path).routed_experts.quant_method


def is_vllms_own(method):
    return all(kind.__module__.startswith("vllm.") for kind in (type(method), method.experts_cls))


@pytest.mark.parametrize("recipe", ["rowwise", "mxfp4"])
def test_unquantized_layers_go_to_vllm_with_one_line(load, tmp_path, warnings, recipe):
    source, last = build(layers=3), "model.layers.2.mlp.experts"
    wanted = rounded_experts(source, recipe, SECOND)
    _, model = load(save(source, tmp_path, recipe, skip=[EXPERTS, last]))
    check(model, *wanted, recipe, SECOND)
    assert is_vllms_own(method_of(model)) and is_vllms_own(method_of(model, last))
    assert warnings == [
        f"--moe-backend grouped_fp8 leaves these layers to vLLM's own backend: {EXPERTS}, {last} (the weights must be "
        "FP8, MXFP8 or MXFP4, got those of UnquantizedFusedMoEMethod)"
    ]


def test_an_unquantized_draft_model_goes_to_vllm(load, tmp_path, warnings):
    config, _ = load(save(build(), tmp_path / "model", "rowwise"))
    assert warnings == []
    draft = replace(config.model_config, model=save(build(), tmp_path / "draft"), quantization=None)
    with set_current_vllm_config(config):
        model = get_model(vllm_config=replace(config, model_config=draft, quant_config=None), prefix="draft")
    assert is_vllms_own(method_of(model))
    assert len(warnings) == 1 and f"draft.{EXPERTS} (the weights must be FP8" in warnings[0]


def blockwise(folder, **settings):
    source = build()
    wanted = rounded_experts(source, "blockwise")
    save_as_fp8(source, folder, **settings)
    return wanted


@pytest.mark.parametrize("is_honoured", [True, False])
def test_scales_that_must_be_powers_of_two(load, tmp_path, monkeypatch, is_honoured):
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM_E8M0", str(int(is_honoured)))
    wanted = blockwise(tmp_path, scale_fmt="ue8m0")
    if is_honoured:
        with pytest.raises(ValueError, match=r"can serve no layer.*scale_fmt 'ue8m0'.*VLLM_USE_DEEP_GEMM_E8M0=0"):
            load(tmp_path)
    else:
        check(load(tmp_path)[1], *wanted, "blockwise")


@pytest.mark.parametrize("recipe", ["blockwise", "mxfp4"])
def test_lora_on_attention_alone(load, tmp_path, recipe):
    source = build()
    wanted = rounded_experts(source, recipe)
    _, model = load(save(source, tmp_path, recipe), enable_lora=True, lora_target_modules=["qkv_proj", "o_proj"])
    check(model, *wanted, recipe)


def test_lora_that_may_reach_the_experts_is_declined(load, tmp_path):
    with pytest.raises(ValueError, match=r"can serve no layer.*--lora-target-modules"):
        load(save(build(), tmp_path, "blockwise"), enable_lora=True)


def test_an_engine_that_does_not_name_us_is_left_alone(load, tmp_path, warnings):
    _, model = load(save(build(), tmp_path), moe_backend="auto")
    assert is_vllms_own(method_of(model))
    assert "process_weights_after_loading" not in vars(method_of(model))
    assert warnings == []


def test_an_untested_release_runs_with_a_warning(load, tmp_path, monkeypatch, warnings):
    monkeypatch.setenv("GROUPED_FP8_UNTESTED", "1")
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    source = build()
    wanted = rounded_experts(source, "mxfp4")
    check(load(save(source, tmp_path, "mxfp4"))[1], *wanted, "mxfp4")
    assert warnings == [
        "grouped-fp8 is tested with vLLM 0.35 to 0.36, and runs on 0.99.0 because GROUPED_FP8_UNTESTED=1"
    ]
