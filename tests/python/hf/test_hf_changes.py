"""What a user does to a model after `enable` is followed, or is refused with its remedy."""

import copy
import io

import pytest
import torch
from frozen_writes import PLAIN_WRITES
from hf_models import (
    BLOCKWISE,
    assert_matches,
    build,
    experts_of,
    load_natively,
    logits,
    reference_logits,
    round_weights,
    routed,
    with_rounded_inputs,
    write_checkpoint,
)
from torch import nn

import grouped_fp8 as g8

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def compiled(module):
    torch.compiler.reset()
    return torch.compile(module, fullgraph=True, backend="aot_eager")


def reference(eager, inputs, fuses_gate=True):
    twin = copy.deepcopy(eager)
    return with_rounded_inputs(round_weights(twin, "rowwise"), "rowwise", twin, *inputs, fuses_gate=fuses_gate)


GATE_CHANGES = {
    "limit": ("gpt_oss", lambda experts: setattr(experts, "limit", 0.5)),
    "alpha": ("gpt_oss", lambda experts: setattr(experts, "alpha", 0.3)),
    "act_fn": ("mixtral", lambda experts: setattr(experts, "act_fn", nn.Tanh())),
    "inside act_fn": ("mixtral", lambda experts: setattr(experts.act_fn, "negative_slope", 0.5)),
}


@pytest.mark.parametrize("change", GATE_CHANGES)
@pytest.mark.parametrize("how", ["trainable", "frozen", "config", "compiled"])
def test_a_changed_gate_is_followed(change, how):
    name, apply = GATE_CHANGES[change]
    eager, inputs = experts_of(build(name))[0], routed()
    if change == "inside act_fn":
        eager.act_fn = nn.LeakyReLU(0.0)  # fused as ReLU
    ours = copy.deepcopy(eager)
    if how == "config":
        ours.config._experts_implementation_internal = g8.hf.BACKEND
    else:
        g8.hf.enable(ours, freeze=how != "trainable")
    call = compiled(ours) if how == "compiled" else ours
    assert_matches(call(*inputs), reference(eager, inputs))
    for experts in (eager, ours):
        apply(experts)
    for each in (call, copy.deepcopy(ours)):
        assert_matches(each(*inputs), reference(eager, inputs, fuses_gate=False))


def test_llama4s_changed_activation_is_followed():
    eager = build("llama4_text")
    g8.hf.enable(ours := copy.deepcopy(eager), freeze=True)
    for model in (eager, ours):
        experts_of(model)[0].act_fn = nn.Tanh()
    assert_matches(logits(ours), reference_logits(eager, "rowwise", fuses_gate=False))


def test_enable_fuses_a_changed_gate_again():
    experts = experts_of(build("gpt_oss"))[0]
    g8.hf.enable(experts, freeze=True)
    experts.limit = 0.5
    g8.hf.enable(experts)
    assert experts.fp8_enabled.activation.limit == 0.5 and experts.fp8_gate.hold_for(experts)


def frozen_model(how, recipe, folder):
    model = build()
    if how == "from_pretrained":
        model.save_pretrained(folder)
        return g8.hf.from_pretrained(folder, recipe)
    g8.hf.enable(model, recipe, freeze=True)
    if how == "pickled":
        torch.save(model, file := io.BytesIO())
        assert b"FrozenWeight" not in file.getvalue()
        return torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    if how in ("assigned", "to_empty"):
        other = copy.deepcopy(model)
        experts_of(other)[0].to("meta")
        if how == "to_empty":
            experts_of(other)[0].to_empty(device="cpu")
        other.load_state_dict(copy.deepcopy(model.state_dict()), assign=how == "assigned")
        return other
    return copy.deepcopy(model).double().float() if how == "copied" else model


def assert_refuses_writes(model, weight):
    before = logits(model)
    assert isinstance(weight, nn.Parameter)
    for write in PLAIN_WRITES:
        with pytest.raises(RuntimeError, match="would ignore its scales; pass the new weight to load_state_dict"):
            write(weight, torch.ones(weight.shape, dtype=torch.bfloat16))
    assert torch.equal(logits(model), before)


@pytest.mark.parametrize("how", ["enable", "from_pretrained", "pickled", "copied", "assigned", "to_empty"])
@pytest.mark.parametrize("recipe", ["rowwise", "mxfp4"])
def test_plain_writes_are_refused(how, recipe, tmp_path):
    model = frozen_model(how, recipe, tmp_path)
    experts = experts_of(model)[0]
    for weight in (experts.gate_up_proj, dict(experts.named_parameters())["down_proj"]):
        assert_refuses_writes(model, weight)
    plain = torch.ones(experts.down_proj.shape)
    with pytest.raises(RuntimeError, match="load_state_dict"):
        experts.state_dict()["down_proj"].copy_(plain)
    with pytest.raises(RuntimeError, match=r"replacing down_proj with a torch\.float32 tensor.*load_state_dict"):
        experts.down_proj = nn.Parameter(plain)


def test_a_checkpoints_weights_are_guarded_until_disable(tmp_path, monkeypatch):
    write_checkpoint(build(moe_intermediate_size=128), tmp_path, "blockwise", BLOCKWISE)
    g8.hf.enable(model := load_natively(tmp_path / "fp8", monkeypatch))
    assert_refuses_writes(model, experts_of(model)[0].down_proj)
    with pytest.raises(RuntimeError, match="load_state_dict"):
        model.model.layers[0].self_attn.q_proj.weight.data.copy_(torch.ones(128, 128))
    g8.hf.disable(model)
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}


def test_a_frozen_state_is_filled_in_place_and_saved_as_ordinary_tensors():
    trained, served = build(), build()
    expected = reference_logits(trained, "rowwise")
    for model in (trained, served):
        g8.hf.enable(model, freeze=True)
    torch.save(trained.state_dict(), file := io.BytesIO())
    assert b"grouped_fp8" not in file.getvalue()
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for key, own in served.state_dict().items():
        own.copy_(state[key])
    assert_matches(logits(served), expected)


@pytest.mark.parametrize("how", ["data", "swapped", "assigned"])
def test_a_call_reads_a_weight_that_has_moved(how):
    trained, served, inputs = experts_of(build())[0], experts_of(build())[0], routed()
    expected = reference(trained, inputs)
    for experts in (trained, served):
        g8.hf.enable(experts, freeze=True)
    served(*inputs)
    state = copy.deepcopy(trained.state_dict())
    for key, value in state.items():
        if how == "data":
            getattr(served, key).data = value
        elif how == "swapped":
            torch.utils.swap_tensors(getattr(served, key), nn.Parameter(value, requires_grad=False))
        else:
            served.load_state_dict({key: value}, strict=False, assign=True)
    assert_matches(served(*inputs), expected)


@pytest.mark.parametrize("strict", [False, True])
def test_frozen_experts_export(strict):
    experts, inputs = experts_of(build("gpt_oss"))[0], routed()
    expected = reference(experts, inputs)
    g8.hf.enable(experts, freeze=True)
    torch.export.save(torch.export.export(experts, tuple(inputs), strict=strict), file := io.BytesIO())
    assert_matches(torch.export.load(io.BytesIO(file.getvalue())).module()(*inputs), expected)


def test_freezing_under_an_outer_modules_offloading_is_refused():
    accelerate, model = pytest.importorskip("accelerate"), build()
    accelerate.cpu_offload(model, torch.device("cpu"), preload_module_classes=["Qwen3MoeDecoderLayer"])
    with pytest.raises(ValueError, match="it is offloaded; freeze before offloading"):
        g8.hf.enable(model, freeze=True)


def test_frozen_on_the_meta_device_and_never_assigned():
    g8.hf.enable(experts := experts_of(build())[0].to("meta"), freeze=True)
    with pytest.warns(UserWarning, match="assign=True"):
        experts.load_state_dict(experts_of(build())[0].state_dict())
    with pytest.raises(ValueError, match="meta"):
        experts(*routed())


@pytest.mark.parametrize("part", ["model", "model.layers.1"])
def test_saving_a_model_that_was_frozen_through_a_part(part, tmp_path):
    model = build(num_hidden_layers=2)
    expected = reference_logits(model, "rowwise", layers=None if part == "model" else [1])
    g8.hf.enable(model.get_submodule(part), freeze=True)
    with pytest.raises(ValueError, match=r"call hf\.enable on the whole model, with skip="):
        model.save_pretrained(tmp_path)
    g8.hf.enable(model, skip=() if part == "model" else "model.layers.0")
    model.save_pretrained(tmp_path)
    assert_matches(logits(g8.hf.from_pretrained(tmp_path)), expected)


def sharing_its_config(model):
    other = type(model)(model.config).eval()
    other.load_state_dict(model.state_dict())
    assert other.config is model.config
    return other


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
def test_models_that_share_the_config_stay_as_they_are(freeze, implementation, tmp_path):
    model = build()
    model.set_experts_implementation(implementation)
    other, plain = sharing_its_config(model), logits(model)
    g8.hf.enable(model, freeze=freeze)
    later = sharing_its_config(other)
    assert other.config._experts_implementation == implementation
    assert model.config._experts_implementation == "grouped_fp8" and not torch.equal(logits(model), plain)
    for each in (other, later, copy.deepcopy(other)):
        assert torch.equal(logits(each), plain)
    model.save_pretrained(tmp_path)
    assert not hasattr(other.config, "quantization_config") and model.model.layers[0].self_attn.config is model.config


def test_converting_the_inside_of_a_model_keeps_its_config_in_one_piece():
    model = build()
    other, plain, expected = sharing_its_config(model), logits(model), reference_logits(model, "rowwise")
    g8.hf.enable(model.model)
    assert model.model.config is model.config and torch.equal(logits(other), plain)
    assert_matches(logits(model), expected)
    g8.hf.disable(model.model)
    assert torch.equal(logits(model), plain)


def test_trainable_experts_follow_a_later_choice_of_backend():
    model = build()
    plain = logits(model)
    g8.hf.enable(model)
    model.set_experts_implementation("eager")
    assert torch.equal(logits(model), plain)


def test_both_kinds_of_model_compile_over_one_config():
    model, inputs = build(), routed()
    expected = reference(experts_of(model)[0], inputs), experts_of(model)[0](*inputs)
    model.set_experts_implementation("batched_mm")
    models = model, sharing_its_config(model)
    g8.hf.enable(model)
    for each, result in zip(models, expected, strict=True):
        assert_matches(compiled(experts_of(each)[0])(*inputs), result)


@pytest.mark.parametrize("first", [0, 1])
def test_two_models_over_one_config_are_disabled_apart(first):
    model = build()
    models, plain, expected = [model, sharing_its_config(model)], logits(model), reference_logits(model, "rowwise")
    for each in models:
        g8.hf.enable(each)
    g8.hf.disable(models[first])
    assert torch.equal(logits(models[first]), plain)
    assert_matches(logits(models[1 - first]), expected)
    g8.hf.disable(models[1 - first])
    assert all(torch.equal(logits(each), plain) for each in models) and model.config._experts_implementation == "eager"
