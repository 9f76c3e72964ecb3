"""`enable` and `disable` on models that are already built."""

import copy
import gc
import subprocess
import sys
import weakref

import pytest
import torch
from cases import relative_error
from hf_models import (
    MODELS,
    assert_matches,
    build,
    experts_of,
    logits,
    reference_logits,
    round_weights,
    routed,
    stored_bytes,
    transformers,
)
from reference import FP8
from torch.nn.utils import parametrize

import grouped_fp8 as g8

ORDERS = ["qwen3_moe", "gpt_oss", "llama4_text"]  # plain, transposed with biases, and with its own routing


@pytest.mark.parametrize("name", ORDERS)
def test_logits_and_gradients(device, recipe, name):
    eager = build(name, device)
    ours = copy.deepcopy(eager)
    assert g8.hf.enable(ours, recipe) == 1
    outputs = logits(ours), logits(eager)
    assert_matches(outputs[0], reference_logits(eager, recipe))
    target = torch.randn_like(outputs[0])
    for output in outputs:
        output.backward(target)
    for (key, parameter), original in zip(ours.named_parameters(), eager.parameters(), strict=True):
        assert (parameter.grad is None) == (original.grad is None), key
        limit = 0.15 if parameter.numel() > 4 else 0.3  # the router's bias sums terms that nearly cancel
        assert original.grad is None or relative_error(parameter.grad, original.grad) < limit, key


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_freezing(device, recipe, name):
    model = build(name, device)
    expected, before = reference_logits(model, recipe), stored_bytes(experts_of(model)[0]) / 2
    assert g8.hf.enable(model, recipe, freeze=True) == 1
    assert_matches(logits(model), expected)
    experts = experts_of(model)[0]
    scale = experts.down_proj_scale.clone()
    model.bfloat16()
    assert experts.down_proj.dtype == FP8 and torch.equal(experts.down_proj_scale, scale)
    assert stored_bytes(experts) < 0.55 * before and not list(experts.buffers())
    assert model.generate(torch.ones(1, 3, dtype=torch.long, device=device), max_new_tokens=2).shape[1] > 3


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("options", [{"rounding": "floor"}, {"fold": True}])
def test_recipe_options(freeze, options):
    model, recipe = build(), g8.Recipe("mxfp8", **options)
    expected = reference_logits(model, recipe)
    g8.hf.enable(model, recipe, freeze=freeze)
    assert_matches(logits(model), expected)


def test_a_rank_that_holds_some_experts(device):
    """Its tensors have fewer experts than the config, and their number marks a remote slot."""
    eager = experts_of(build(device=device))[0]
    ours = copy.deepcopy(eager)
    ours.gate_up_proj, ours.down_proj = (torch.nn.Parameter(w[:2]) for w in (eager.gate_up_proj, eager.down_proj))
    g8.hf.enable(ours)
    x, ids, weights = routed(device=device)
    assert relative_error(ours(x, ids.clamp_max(2), weights), eager(x, ids, weights * (ids < 2))) < 0.08


@pytest.mark.parametrize("name", ["qwen3_moe", "llama4_text"])
@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_only_the_layers_asked_for_change(name, freeze):
    eager = build(name, num_hidden_layers=3)
    expected = reference_logits(eager, "rowwise", layers=[1])
    by_layer, by_skip = copy.deepcopy(eager), copy.deepcopy(eager)
    assert g8.hf.enable(by_layer.model.layers[1], freeze=freeze) == 1
    assert g8.hf.enable(by_skip, freeze=freeze, skip=["model.layers.0", "*.2.*experts"]) == 1
    assert_matches(logits(by_layer), expected)
    assert torch.equal(logits(by_layer), logits(by_skip))


@pytest.mark.parametrize("name", ORDERS)
@torch.no_grad()
def test_disable(name, tmp_path):
    eager = build(name)
    model = copy.deepcopy(eager)
    g8.hf.enable(model)
    assert g8.hf.disable(model) == 1 and g8.hf.disable(model) == 0
    assert torch.equal(logits(model), logits(eager))

    g8.hf.enable(model, "blockwise", freeze=True)
    model.save_pretrained(tmp_path / "frozen")
    g8.hf.disable(model)
    round_weights(experts_of(eager)[0], "blockwise")
    assert type(experts_of(model)[0]) is type(experts_of(eager)[0]) and experts_of(model)[0].down_proj.requires_grad
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    model.save_pretrained(tmp_path / "plain")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    torch.testing.assert_close(logits(again), logits(eager), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_disabling_one_layer_leaves_the_others():
    model = build(num_hidden_layers=2)
    expected = reference_logits(model, "rowwise", layers=[0])
    g8.hf.enable(model)
    g8.hf.disable(model.model.layers[1])
    assert_matches(logits(model), expected)


@torch.no_grad()
def test_chosen_by_the_config_alone():
    model = build("gpt_oss")
    expected = reference_logits(model, "rowwise")
    model.set_experts_implementation(g8.hf.BACKEND)
    assert_matches(logits(model), expected)


@torch.no_grad()
def test_frozen_experts_ignore_a_later_choice_of_backend():
    model = build()
    g8.hf.enable(model, freeze=True)
    before = logits(model)
    model.set_experts_implementation("eager")
    assert torch.equal(logits(model), before)


class LowRank(torch.nn.Module):
    def __init__(self, groups, rows, columns):
        super().__init__()
        self.left = torch.nn.Parameter(torch.randn(groups, rows, 2) / 4)
        self.right = torch.nn.Parameter(torch.randn(groups, 2, columns) / 4)

    def forward(self, weight):
        return (weight.float() + self.left @ self.right).to(weight.dtype)


def test_a_parametrization_added_later_is_used_and_trained():
    eager = build()
    ours, adapters = copy.deepcopy(eager), [LowRank(4, 128, 192)]
    adapters.append(copy.deepcopy(adapters[0]))
    g8.hf.enable(ours)
    for model, adapter in zip((ours, eager), adapters, strict=True):
        parametrize.register_parametrization(experts_of(model)[0], "down_proj", adapter)
        logits(model).square().sum().backward()
    assert relative_error(adapters[0].left.grad, adapters[1].left.grad) < 0.13
    assert g8.hf.enable(ours, "mxfp8") == 1
    with pytest.raises(ValueError, match="merge any adapter"):
        g8.hf.enable(ours, freeze=True)
    assert "gate_up_proj" in experts_of(ours)[0]._parameters


def test_a_parametrization_of_frozen_experts_is_refused():
    model = build()
    g8.hf.enable(model, freeze=True)
    parametrize.register_parametrization(experts_of(model)[0], "down_proj", LowRank(4, 128, 192))
    with pytest.raises(RuntimeError, match="would ignore its scales"):
        logits(model)


@pytest.mark.parametrize("name", ORDERS)
@torch.no_grad()
def test_compiles_whole(device, name):
    model = build(name, device)
    g8.hf.enable(model, freeze=True)
    layer = model.model.layers[0]
    block, x = layer.feed_forward if name == "llama4_text" else layer.mlp, torch.randn(1, 9, 128, device=device)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x))


@torch.no_grad()
def test_whole_models_unpickle_in_a_new_process(tmp_path):
    models = [build(name) for name in ("qwen3_moe", "qwen3_moe", "llama4_text")]
    for model, freeze in zip(models, (False, True, True), strict=True):
        g8.hf.enable(model, freeze=freeze)
    tokens = torch.arange(1, 20)[None]
    for index, model in enumerate(models):
        torch.save((model, tokens, model(tokens).logits), tmp_path / f"{index}.pt")
    script = """
import sys, torch
for path in sys.argv[1:]:
    model, tokens, expected = torch.load(path, weights_only=False)
    torch.testing.assert_close(model(tokens).logits, expected)
"""
    subprocess.run([sys.executable, "-c", script, *sorted(tmp_path.iterdir())], check=True, timeout=200)


def test_frozen_weights_are_freed_with_their_model():
    model = build()
    g8.hf.enable(model, freeze=True)
    gc.collect()
    gc.disable()
    try:
        weight = weakref.ref(experts_of(model)[0].down_proj)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_what_cannot_be_converted_is_named():
    with pytest.raises(ValueError, match="no mixture-of-experts layer in Linear"):
        g8.hf.enable(torch.nn.Linear(2, 2))
    model = build()
    with pytest.raises(ValueError, match=r"'layers\.0' matches no module; names are like 'model\.layers\.0\.mlp"):
        g8.hf.enable(model, skip="layers.0")
    with pytest.raises(ValueError, match="recipe must be one of"):
        g8.hf.enable(model, "int8")
    g8.hf.enable(model, freeze=True)
    with pytest.raises(ValueError, match="frozen as"):
        g8.hf.enable(model, "mxfp8")


@pytest.mark.parametrize("family", ["dbrx", "jetmoe", "switch_transformers"])
def test_families_with_experts_of_their_own_design_are_refused(family):
    fields = {"attn_config": {"rope_theta": 1e4}, "n_layers": 1} if family == "dbrx" else {}
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **fields))
    with pytest.raises(ValueError, match=f"the {type(model).__name__} family is not supported"):
        g8.hf.enable(model)
