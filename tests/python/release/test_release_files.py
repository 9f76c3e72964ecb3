"""What users stored with release 0.1.0 still opens, and computes what it did then. make_fixtures.py wrote it."""

import dataclasses
import importlib
import json
from pathlib import Path

import pytest
import torch

import grouped_fp8 as g8

FIXTURES = Path(__file__).with_name("fixtures")
RECIPES = ["tensorwise", "rowwise", "blockwise", "mxfp8", "fast", "folded"]
LINEARS = [f"{recipe}-{kind}" for recipe in RECIPES for kind in ("trainable", "frozen")]


def load(name, **options):
    return torch.load(FIXTURES / f"{name}.pt", **options)


def assert_same(result, expected):
    """A last bit that differs between machines can tip one FP8 rounding, and so move a single row by more."""
    errors = (result.detach().cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert result.dtype == expected.dtype and errors.median() < 1e-3 and errors.max() < 0.03


@pytest.fixture
def transformers():
    module = pytest.importorskip("transformers")
    pytest.importorskip("grouped_fp8.hf")
    return module


@pytest.mark.parametrize("name", RECIPES)
def test_quantized_tensors(device, name):
    case = load("tensors")[name]
    x, weight, offs = (case[key].to(device) for key in ("x", "weight", "offs"))
    assert weight.recipe.fast_accum == (name == "fast") and weight.recipe.fold == (name == "folded")
    assert torch.equal(weight.dequantize().cpu(), case["values"])
    assert_same(g8.grouped_linear(x, weight, offs, out_dtype=torch.float32), case["output"])


@pytest.mark.parametrize("name", LINEARS)
def test_linear_states(name):
    case = load("linear_states")[name]
    module = g8.GroupedLinear(2, 160, 4, bias=True, recipe=case["recipe"])
    module = module.freeze() if name.endswith("frozen") else module
    module.load_state_dict(case["state"])
    assert module.state_dict().keys() == case["state"].keys()
    assert_same(module(case["x"], case["offs"]), case["output"])


@pytest.mark.parametrize("name", LINEARS)
def test_pickled_linears(device, name):
    case = load("linear_modules", weights_only=False)[name]
    module, is_frozen = case["module"].to(device), name.endswith("frozen")
    assert type(module) is g8.GroupedLinear and f"frozen={is_frozen}" in repr(module)
    output = module(case["x"].to(device), case["offs"].to(device))
    assert_same(output, case["output"])
    output.sum().backward()
    assert (module.weight.grad is None) == is_frozen
    module.freeze().load_state_dict(module.state_dict())
    assert_same(module(case["x"].to(device), case["offs"].to(device)), case["output"])


def test_pickled_plan():
    case = load("plan", weights_only=False)
    assert type(case["plan"]) is g8.Plan
    assert case["fields"].items() <= dataclasses.asdict(case["plan"]).items()
    assert case["plan"] == g8.Plan(**case["fields"])


def test_tuning_file(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # with no GPU, every named GPU's entries apply
    entries = json.loads((FIXTURES / "tuning.json").read_text())["entries"]
    try:
        assert g8.load_tuning(FIXTURES / "tuning.json") == len(entries)
        for entry in entries:
            plan = g8.plan(*(entry[size] for size in "mnkg"), gpu="H100")
            assert (plan.name, plan.tokens, plan.source) == (entry["config"], entry["tokens"], "tuned")
    finally:
        g8.load_tuning(None)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
@torch.no_grad()
def test_frozen_model_states(transformers, family):
    case = load("model_states")[family]
    config = transformers.AutoConfig.for_model(family, **case["config"])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    assert g8.hf.enable(model, case["recipe"], freeze=True) == 1
    model.load_state_dict(case["state"])
    assert_same(model(case["tokens"]).logits, case["logits"])


@pytest.mark.parametrize("name", ["llama4", "llama4-frozen", "qwen3", "qwen3-frozen", "qwen3-fp8"])
@torch.no_grad()
def test_pickled_models(transformers, name):
    if not transformers.__version__.startswith("5.17."):
        pytest.skip("transformers' own modules unpickle only under the version that pickled them, 5.17")
    case = load("whole_models", weights_only=False)[name]
    if name == "qwen3-fp8":
        # transformers lets its FP8 experts choose a backend only once the process has converted some model to FP8.
        config = transformers.AutoConfig.for_model("qwen3_moe", **load("model_states")["qwen3_moe"]["config"])
        model = transformers.AutoModelForCausalLM.from_config(config)
        fp8 = importlib.import_module("transformers.integrations.finegrained_fp8")
        fp8.replace_with_fp8_linear(model, ["lm_head"], transformers.FineGrainedFP8Config())
    assert_same(case["model"](case["tokens"]).logits, case["logits"])
