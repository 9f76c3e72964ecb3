"""transformers models that a release saved, as states, folders, adapters or pickles, still load and go on working."""

import importlib
import subprocess
import sys

import pytest
import torch
from release_checks import FIXTURES, assert_same, load

import grouped_fp8 as g8

transformers = pytest.importorskip("transformers")
pytest.importorskip("grouped_fp8.hf")

SAVED = FIXTURES / "0.2.0"
MODELS, ADAPTERS = load("0.2.0", "models"), load("0.2.0", "adapters")
PICKLED = [("0.1.0", name) for name in ("llama4", "llama4-frozen", "qwen3", "qwen3-frozen", "qwen3-fp8")]
PICKLED += [("0.2.0", family + end) for family in ("qwen3", "gpt_oss", "llama4") for end in ("", "-frozen")]
PICKLED += [("0.2.0", name) for name in ("qwen3-fp8", "loaded-gpt_oss", "loaded-apart")]
needs_the_same_transformers = pytest.mark.skipif(
    not transformers.__version__.startswith("5.17."),
    reason="transformers' own modules unpickle only under the version that pickled them, 5.17",
)


def build(family, fields):
    config = transformers.AutoConfig.for_model(family, **fields)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


@torch.no_grad()
def assert_logits(model, case, key="logits"):
    assert_same(model(case["tokens"]).logits, case[key])


def assert_saves_again(model, case, folder):
    model.save_pretrained(folder)
    assert_logits(g8.hf.from_pretrained(folder), case)


def assert_adapters_learn(model, case):
    adapters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert len(adapters) == 6 and all("lora_" in name for name in adapters)
    loss = model(case["tokens"], labels=case["tokens"]).loss
    loss.backward()
    assert all(parameter.grad.any() for parameter in adapters.values())
    torch.optim.Adam(adapters.values(), lr=0.01).step()
    assert model(case["tokens"], labels=case["tokens"]).loss < loss


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_states_with_a_module_for_each_weight(family):
    case = load("0.1.0", "model_states")[family]
    model = build(family, case["config"])
    assert g8.hf.enable(model, case["recipe"], freeze=True) == 1
    model.load_state_dict(case["state"])
    assert_logits(model, case)


@pytest.mark.parametrize("name", MODELS)
def test_states(tmp_path, name):
    case = MODELS[name]
    if "options" in case:
        model = build(case["family"], case["config"])
        assert g8.hf.enable(model, freeze=True, **case["options"]) == 1
    else:  # only a checkpoint gives a model with gate and up apart, so its values are replaced first
        model = g8.hf.from_pretrained(SAVED / "folders" / name)
        model.load_state_dict(build("qwen3_moe", MODELS["qwen3-rowwise"]["config"]).state_dict())
    with pytest.raises(AssertionError):
        assert_logits(model, case)
    model.load_state_dict(case["state"])
    assert model.state_dict().keys() == case["state"].keys()
    assert_logits(model, case)
    assert_saves_again(model, case, tmp_path)


@pytest.mark.parametrize("name", MODELS)
def test_folders(tmp_path, name):
    case, folder = MODELS[name], SAVED / "folders" / name
    model = g8.hf.from_pretrained(folder)
    assert model.dtype == case["dtype"]
    if model.dtype != torch.float32:
        model = g8.hf.from_pretrained(folder, dtype=torch.float32)
    recipes = {module.fp8_recipe for module in model.modules() if hasattr(module, "fp8_recipe")}
    assert recipes == {case["options"]["recipe"] if "options" in case else g8.Recipe(name.removeprefix("apart-"))}
    assert_logits(model, case)
    assert_saves_again(model, case, tmp_path)
    assert g8.hf.disable(model) == 1
    assert_logits(model, case, "disabled_logits")


@pytest.mark.parametrize("name", ADAPTERS)
def test_adapters(name):
    peft, case = pytest.importorskip("peft", "0.22"), ADAPTERS[name]

    def adapted():
        base = g8.hf.from_pretrained(SAVED / "folders" / name)
        return peft.PeftModel.from_pretrained(base, SAVED / "adapters" / name, is_trainable=True).eval()

    model = adapted()
    assert_logits(model, case)
    g8.hf.disable(model)
    assert_logits(model.merge_and_unload(), case, "merged_logits")
    assert_adapters_learn(adapted(), case)


@needs_the_same_transformers
@pytest.mark.parametrize(("release", "name"), PICKLED)
def test_pickled_models(tmp_path, release, name):
    case = load(release, "whole_models", weights_only=False)[name]
    model = case["model"]
    if name == "qwen3-fp8":
        # transformers lets its FP8 experts choose a backend only once the process has converted some model to FP8.
        fp8 = importlib.import_module("transformers.integrations.finegrained_fp8")
        other = build("qwen3_moe", MODELS["qwen3-rowwise"]["config"])
        fp8.replace_with_fp8_linear(other, ["lm_head"], transformers.FineGrainedFP8Config())
    assert_logits(model, case)
    if release == "0.1.0":
        return
    model(case["tokens"], labels=case["tokens"]).loss.backward()
    assert all(parameter.grad.any() for parameter in model.parameters() if parameter.requires_grad)
    if name.endswith("frozen") or name.startswith("loaded"):
        assert_saves_again(model, case, tmp_path)
    model.load_state_dict(model.state_dict())
    assert_logits(model, case)
    assert g8.hf.disable(model) == 1


@needs_the_same_transformers
def test_a_pickled_peft_model():
    pytest.importorskip("peft", "0.22")
    case = load("0.2.0", "peft_model", weights_only=False)
    assert_logits(case["model"], case)
    assert_adapters_learn(case["model"], case)


@needs_the_same_transformers
def test_a_pickled_model_needs_no_import(tmp_path):
    script = """import sys, torch
case = torch.load(sys.argv[1], weights_only=False)["qwen3"]
sys.modules["grouped_fp8._moe.forward"].gates_into_blocks = lambda *_: False
torch.save(case["model"](case["tokens"]).logits, sys.argv[2])"""
    subprocess.run([sys.executable, "-c", script, SAVED / "whole_models.pt", tmp_path / "logits.pt"], check=True)
    expected = load("0.2.0", "whole_models", weights_only=False)["qwen3"]["logits"]
    assert_same(torch.load(tmp_path / "logits.pt"), expected)
