"""Tensors, layers, plans and tuning files that a release saved still open, and compute what they did then."""

import copy
import dataclasses
import json

import pytest
import torch
from release_checks import FIXTURES, RELEASES, assert_same, load

import grouped_fp8 as g8

FP8_RECIPES = ["tensorwise", "rowwise", "blockwise", "mxfp8", "fast", "folded"]
RECIPES = [(release, name) for release in RELEASES for name in FP8_RECIPES]
RECIPES += [("0.2.0", "mxfp4"), ("0.2.0", "mxfp4-floor")]
LINEARS = [(release, f"{recipe}-{kind}") for release, recipe in RECIPES for kind in ("trainable", "frozen")]


@pytest.mark.parametrize(("release", "name"), RECIPES)
def test_quantized_tensors(device, release, name):
    case = load(release, "tensors")[name]
    x, weight, offs = (case[key].to(device) for key in ("x", "weight", "offs"))
    assert weight.recipe.fast_accum == (name == "fast") and weight.recipe.fold == (name == "folded")
    assert torch.equal(weight.dequantize().cpu(), case["values"])
    assert_same(g8.grouped_linear(x, weight, offs, out_dtype=torch.float32), case["output"])


@pytest.mark.parametrize(("release", "name"), LINEARS)
def test_linear_states(release, name):
    case = load(release, "linear_states")[name]
    module = g8.GroupedLinear(2, 160, 4, bias=True, recipe=case["recipe"])
    module = module.freeze() if name.endswith("frozen") else module
    module.load_state_dict(case["state"])
    assert module.state_dict().keys() == case["state"].keys()
    with torch.set_grad_enabled(case["recipe"].name != "mxfp4"):
        assert_same(module(case["x"], case["offs"]), case["output"])


@pytest.mark.parametrize(("release", "name"), LINEARS)
def test_pickled_linears(device, release, name):
    case = load(release, "linear_modules", weights_only=False)[name]
    module, is_frozen = case["module"].to(device), name.endswith("frozen")
    assert type(module) is g8.GroupedLinear and f"frozen={is_frozen}" in repr(module)
    has_gradients = is_frozen or module.recipe.name != "mxfp4"  # plain MXFP4 weights run only with no autograd
    with torch.set_grad_enabled(has_gradients):
        output = module(case["x"].to(device), case["offs"].to(device))
    assert_same(output, case["output"])
    if has_gradients:
        output.sum().backward()
        assert (module.weight.grad is None) == is_frozen
    module.freeze().load_state_dict(module.state_dict())
    assert_same(module(case["x"].to(device), case["offs"].to(device)), case["output"])


@pytest.mark.parametrize("name", ["plain", "clamped"])
def test_pickled_layers_with_a_gate_and_a_cache(name):
    case = load("0.2.0", "layers", weights_only=False)[name]
    layer, routing = case["layer"], (case["ids"], case["weights"])

    def run(layer, cache):
        return g8.moe(case["x"], layer.up.weight, layer.down.weight, *routing, activation=layer.gate, cache=cache)

    assert layer.gate == g8.Gate(**case["gate"]) and list(layer.state_dict()) == case["keys"]
    assert type(layer.cache) is g8.WeightCache and len(layer.cache) == 0
    output, twin = run(layer, layer.cache), copy.deepcopy(layer)
    assert_same(output, case["output"])
    assert_same(run(twin, twin.cache), case["output"])
    assert len(layer.cache) > 0
    output.square().sum().backward()
    torch.optim.SGD(layer.parameters(), lr=0.1).step()
    assert run(layer, layer.cache).equal(run(layer, None)) and not run(layer, None).equal(output)


@pytest.mark.parametrize("release", RELEASES)
def test_pickled_plan(release):
    case = load(release, "plan", weights_only=False)
    assert type(case["plan"]) is g8.Plan
    assert case["fields"].items() <= dataclasses.asdict(case["plan"]).items()
    assert case["plan"] == g8.Plan(**case["fields"])


@pytest.mark.parametrize("release", RELEASES)
def test_tuning_file(monkeypatch, release):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # with no GPU, every named GPU's entries apply
    path = FIXTURES / release / "tuning.json"
    entries = json.loads(path.read_text())["entries"]
    try:
        assert g8.load_tuning(path) == len(entries)
        for entry in entries:
            plan = g8.plan(*(entry[size] for size in "mnkg"), entry["recipe"], gpu=entry["gpu"].split()[1])
            assert (plan.name, plan.tokens, plan.source) == (entry["config"], entry["tokens"], "tuned")
    finally:
        g8.load_tuning(None)
