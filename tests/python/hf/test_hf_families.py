"""Every class of experts in the installed transformers against its own eager forward, and the probe."""

import copy
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
from hf_models import (
    assert_matches,
    build,
    experts_of,
    is_transposed,
    logits,
    reference_logits,
    round_weights,
    routed,
    transformers,
    weights_of,
    with_rounded_inputs,
)
from transformers.integrations import finegrained_fp8

import grouped_fp8 as g8

DECORATED = re.compile(r"^@use_experts_implementation(?:\([^)]*\))?\n(?:@.*\n)*class (\w+)", re.MULTILINE)
FAMILIES = [
    pytest.param(f"transformers.models.{path.parent.name}.{path.stem}", name, id=name)
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    for name in DECORATED.findall(path.read_text(encoding="utf-8"))
]
SIZES = {"hidden_size": 64, "d_model": 64, "moe_latent_size": 64}
SIZES |= dict.fromkeys(("intermediate_size", "moe_intermediate_size", "expert_ffn_hidden_size", "ffn_dim"), 32)
SIZES |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4)


def configs_for(module):
    """The config classes of the family's folder, since few experts say which one they take."""
    for path in Path(module.__file__).parent.glob("configuration_*.py"):
        source = importlib.import_module(f"{module.__package__}.{path.stem}")
        for each in vars(source).values():
            if isinstance(each, type) and issubclass(each, transformers.PreTrainedConfig):
                yield from [each] * (each.__module__ == source.__name__)


def tiny_experts(module_name, name):
    module = importlib.import_module(module_name)
    kind, failures = getattr(module, name), []
    wanted = inspect.signature(kind.__init__).parameters
    extra = {key: value for key, value in (("layer_idx", 0), ("intermediate_size", 32)) if key in wanted}
    for config_class in configs_for(module):
        try:
            config = config_class()
            vars(config).update(SIZES)
            config._experts_implementation_internal = "eager"
            with torch.device("meta"):
                experts = kind(config, **extra)
            assert sum(parameter.numel() for parameter in experts.parameters()) < 10**7, "SIZES lacks one of its sizes"
        except Exception as error:
            failures.append(f"{config_class.__name__}: {error!r}")
            continue
        for key, parameter in experts.to_empty(device="cpu").named_parameters():
            parameter.data.normal_(std=0.2 if key.endswith("proj") else 1)
        if getattr(experts, "limit", 0) in (None, torch.inf):  # a clamp that only some layers have
            experts.limit = 3.0
        return experts
    pytest.fail(f"could not build {name}: {failures}")


def inputs_for(experts):
    groups, *sides = experts.down_proj.shape
    x, ids, weights = routed(sides[is_transposed(experts)], groups, tokens=40)
    return x * torch.logspace(-1, 2, 40)[:, None], ids, weights  # large enough to meet every clamp and cap


def test_the_search_finds_them():
    assert len(FAMILIES) >= 55


@pytest.mark.parametrize(("module", "name"), FAMILIES)
@torch.no_grad()
def test_family(module, name):
    eager = tiny_experts(module, name)
    frozen, trainable, inputs = copy.deepcopy(eager), copy.deepcopy(eager), inputs_for(eager)
    assert g8.hf.enable(frozen, freeze=True) == g8.hf.enable(trainable) == 1
    fuses_gate = frozen.fp8_enabled.activation is not None
    expected = with_rounded_inputs(round_weights(eager, "rowwise"), "rowwise", eager, *inputs, fuses_gate=fuses_gate)
    for ours in (frozen, trainable):
        assert_matches(ours(*inputs), expected)


class Softsign(torch.nn.Module):
    def forward(self, gate, up=1):
        """Some families give their activation both halves."""
        return torch.nn.functional.softsign(gate) * up


@pytest.mark.parametrize(("module", "name"), FAMILIES)
@torch.no_grad()
def test_family_with_its_gate_changed_afterwards(module, name):
    eager = tiny_experts(module, name)
    ours, inputs = copy.deepcopy(eager), inputs_for(eager)
    g8.hf.enable(ours, freeze=True)
    for experts in (eager, ours):
        limits = [key for key in ("limit", "swiglu_limit") if hasattr(experts, key)]
        setattr(experts, *((limits[0], 0.5) if limits else ("act_fn", Softsign())))
    expected = with_rounded_inputs(round_weights(eager, "rowwise"), "rowwise", eager, *inputs, fuses_gate=False)
    assert_matches(ours(*inputs), expected)


@pytest.mark.parametrize(
    ("module", "name", "gate"),
    [
        ("mixtral", "MixtralExperts", g8.Gate()),
        ("gpt_oss", "GptOssExperts", g8.Gate(alpha=1.702, limit=7, up_bias=1, interleaved=True)),
        ("deepseek_v4", "DeepseekV4Experts", g8.Gate(limit=10)),
        ("nemotron_h", "NemotronHExperts", "relu2"),
        ("step3p7", "Step3p7Experts", None),  # it clamps after the activation, which no Gate does
    ],
)
def test_gates_that_the_kernels_have_are_fused(module, name, gate):
    experts = tiny_experts(f"transformers.models.{module}.modeling_{module}", name)
    g8.hf.enable(experts)
    assert experts.fp8_enabled.activation == gate


def change_the_gate(experts):
    experts._apply_gate = lambda hidden: hidden[:, ::2] * hidden[:, 1::2].tanh()


@pytest.mark.parametrize(
    ("name", "fields", "change"),
    [
        ("gpt_oss", {}, lambda experts: setattr(experts, "limit", 0.5)),
        ("gpt_oss", {}, change_the_gate),
        ("mixtral", {"hidden_act": "gelu"}, id),
        ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}, id),
        ("mixtral", {"hidden_act": "relu6"}, id),
        ("mixtral", {"hidden_act": "prelu"}, id),
        ("llama4_text", {"hidden_act": "tanh"}, id),
    ],
)
def test_other_gates(name, fields, change):
    model = build(name, initializer_range=0.3, **fields)
    change(experts_of(model)[0])
    eager = copy.deepcopy(model)
    g8.hf.enable(model)
    fuses_gate = experts_of(model)[0].fp8_enabled.activation is not None
    assert_matches(logits(model), reference_logits(eager, "rowwise", fuses_gate=fuses_gate))


@pytest.mark.parametrize(
    "feature",
    [lambda y: y * 1.01, lambda y: y.clamp(-1000, 1000), lambda y: y / y.norm(dim=-1, keepdim=True), lambda y: y.none],
)
def test_a_feature_that_we_do_not_know_is_refused(feature):
    model = build(num_hidden_layers=2)
    first, second = experts_of(model)

    class NextYears(type(second)):
        def forward(self, *arguments):
            return feature(super().forward(*arguments))

    second.__class__ = NextYears
    with pytest.raises(ValueError, match=r"NextYears is not supported.*on a probe"):
        g8.hf.enable(model, freeze=True)
    assert first.down_proj.dtype == torch.float32 and model.config._experts_implementation == "eager"
    assert g8.hf.enable(model, skip="*.1") == 1


def test_the_probe_leaves_the_random_stream_alone():
    model = build()
    before = torch.get_rng_state()
    g8.hf.enable(model, freeze=True)
    assert torch.equal(torch.get_rng_state(), before)


@torch.no_grad()
def test_a_familys_clamp_outlives_transformers_own_fp8_experts():
    from transformers.models.step3p7 import Step3p7TextConfig, Step3p7TextModel

    sizes = {"vocab_size": 16, "hidden_size": 128, "moe_intermediate_size": 128, "n_routed_experts": 4}
    layers = {"num_hidden_layers": 1, "mlp_layer_types": ["sparse"], "swiglu_limits": [0.5], "num_experts_per_tok": 2}
    model = Step3p7TextModel(Step3p7TextConfig(**sizes, **layers, pad_token_id=0, experts_implementation="eager"))
    eager, inputs = experts_of(model)[0], routed()
    finegrained_fp8.replace_with_fp8_linear(model, [r".*(proj|gate)"], transformers.FineGrainedFP8Config())
    theirs = experts_of(model)[0]
    for name, weight in zip(("gate_up_proj", "down_proj"), weights_of(eager), strict=True):
        stored = g8.quantize_weight(weight.normal_(std=0.2), "blockwise")
        theirs.load_state_dict({name: stored.data, name + "_scale_inv": stored.scale}, strict=False, assign=True)
    expected = with_rounded_inputs(round_weights(eager, "blockwise"), "blockwise", eager, *inputs, fuses_gate=False)
    g8.hf.enable(model)
    assert_matches(theirs(*inputs), expected)
    theirs.limit = 2.0
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"cannot follow a change.*hf\.from_pretrained"):
            theirs(*inputs)
        g8.hf.enable(model)
