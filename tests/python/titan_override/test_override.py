"""The override on torchtitan 0.4's own modules, in one process."""

import dataclasses
import importlib
from importlib import metadata

import pytest
import torch
from cases import relative_error

import grouped_fp8 as g8

pytest.importorskip("torchtitan.config.override")

from torchtitan.config.override import OverrideConfig, apply_overrides, parse_cli_imports
from torchtitan.distributed import ParallelismContext
from torchtitan.models.base.module import Module
from torchtitan.models.common import activation
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import AllToAllTokenDispatcher
from torchtitan.models.common.nn_modules import RMSNorm
from torchtitan.models.gpt_oss.moe import GptOssGroupedLinear

from grouped_fp8.torchtitan import fp8_experts

DIM, INNER, EXPERTS, TOKENS = 256, 128, 4, 256


@dataclasses.dataclass(kw_only=True, slots=True)
class Holder(Module.Config):
    """An override cannot replace a job's root."""

    experts: RoutedExperts.Config


def configuration(linear=GroupedLinear, **changes):
    return RoutedExperts.Config(
        w13=linear.Config(group_size=EXPERTS, in_features=DIM, out_features=INNER, num_linears=2),
        w2=linear.Config(group_size=EXPERTS, in_features=INNER, out_features=DIM),
        token_dispatcher=AllToAllTokenDispatcher.Config(num_experts=EXPERTS, top_k=2),
        **changes,
    )


def build(config, options="{}", device="cpu"):
    holder = Holder(experts=config)
    apply_overrides(
        OverrideConfig(imports=parse_cli_imports([f"grouped_fp8.torchtitan.fp8_experts={options}"])), holder
    )
    experts = holder.experts.build()
    for parameter in experts.parameters():
        parameter.data.normal_(std=0.04)
    return experts.to(device)


def routed(device="cpu"):
    x = torch.randn(TOKENS, DIM, device=device, requires_grad=True)
    scores, ids = torch.rand(TOKENS, EXPERTS, device=device).topk(2)
    return x, scores.requires_grad_(), ids, ids.flatten().bincount(minlength=EXPERTS)


def in_float64(experts, x, scores, ids):
    """Every expert on every token, with torchtitan's own activation."""
    hidden = torch.einsum("td,ehfd->tehf", x.double(), experts.w13.weight.double()) + getattr(experts.w13, "bias", 0)
    results = torch.einsum("tef,edf->ted", experts.activation_fn(hidden), experts.w2.weight.double())
    results = results + getattr(experts.w2, "bias", 0)
    return (results.take_along_dim(ids[..., None], 1) * scores[..., None]).sum(1)


KINDS = {
    "qwen3": {},
    "gpt_oss": {"linear": GptOssGroupedLinear, "activation_fn": activation.ClampedSwiGLU.Config(swiglu_limit=1.8)},
    "kimi_k3": {"activation_fn": activation.SiTUGLU.Config(beta=1.0, linear_beta=2.0)},
}


@pytest.mark.parametrize("options", ["{}", '{"fuse_routing": false}'])
@pytest.mark.parametrize("kind", KINDS)
def test_results_and_gradients(device, kind, options):
    experts, (x, scores, ids, counts) = build(configuration(**KINDS[kind]), options, device), routed(device)
    result, dy, leaves = experts(x, scores, ids, counts), torch.randn_like(x), [x, scores, *experts.parameters()]
    exact = in_float64(experts, x, scores, ids)
    assert result.dtype == x.dtype
    for pair in zip(*((y, *torch.autograd.grad(y, leaves, dy.to(y.dtype))) for y in (result, exact)), strict=True):
        found, wanted = (each.double().flatten() for each in pair)
        noise = relative_error(found, wanted)
        by_chance = 4 * noise / len(found) ** 0.5  # which counts only for a bias or the scores
        assert noise < 0.13
        assert (found @ wanted / (wanted @ wanted)).item() == pytest.approx(0.996, abs=0.005 + by_chance)


def test_each_picks_result_is_postprocessed():
    experts, inputs = build(configuration(output_postprocess=RMSNorm.Config(normalized_shape=DIM))), routed()
    assert 0.02 < relative_error(experts(*inputs), RoutedExperts.forward(experts, *inputs)) < 0.1


def test_it_compiles():
    experts, inputs = build(configuration()), routed()
    results = [each(*inputs) for each in (experts, torch.compile(experts, fullgraph=True, backend="aot_eager"))]
    assert torch.equal(*results)
    assert torch.equal(*(torch.autograd.grad(each.sum(), experts.w13.weight)[0] for each in results))


@pytest.mark.parametrize(
    ("mode", "micro_batches", "degrees", "is_cached"),
    [
        ("auto", 1, {}, False),
        ("auto", 2, {}, True),
        ("auto", 2, {"dp_shard": 8}, False),
        ("auto", 2, {"dp_shard": 8, "ep": 4}, True),
        ("auto", 2, {"dp_shard": 8, "tp": 2, "ep": 4}, False),
        ("auto", 2, {"dp_replicate": 8}, True),
        ("on", 1, {"dp_shard": 8}, True),
        ("off", 2, {}, False),
    ],
)
def test_weights_are_cached_where_it_pays(mode, micro_batches, degrees, is_cached):
    experts, inputs = build(configuration(), f'{{"weight_cache": "{mode}"}}'), routed()
    degrees = dict.fromkeys(("dp_replicate", "dp_shard", "cp", "tp", "pp", "ep"), 1) | degrees
    ranks = degrees["dp_replicate"] * degrees["dp_shard"] * degrees["tp"]
    experts._parallelize(ParallelismContext(**degrees, world_size=ranks, enable_sequence_parallel=True))
    for _ in range(2):
        torch.optim.SGD(experts.parameters()).step()
        for _ in range(micro_batches):
            experts(*inputs)
    assert bool(len(experts.cache or ())) == is_cached


@pytest.mark.parametrize(("saved", "keeps"), [(None, False), ([], True), (["*"], False)])
def test_blockwise_weights_are_kept_on_hopper_if_the_region_is_recomputed(monkeypatch, saved, keeps):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr("grouped_fp8.torchtitan._config.backend", lambda device: "sm90")
        experts = build(configuration(), '{"recipe": "blockwise", "weight_cache": "on"}')
    if saved is not None:
        experts.configure_remat_regions(saved)
    experts(*routed()).sum().backward()
    assert len(experts.cache) == (2 if keeps else 4)


def test_options():
    experts = build(configuration(), '{"recipe": "mxfp8", "fold": true, "wgrad_bf16": true}')
    assert experts.recipe == g8.Recipe("mxfp8", fold=True, wgrad_bf16=True)


def test_refusals():
    for options, error, message in [
        ({"recipie": "rowwise"}, TypeError, "an option must be one of .*, got 'recipie'"),
        ({"recipe": "mxfp4"}, ValueError, "for frozen weights"),
        ({"fold": True}, ValueError, "fold applies to mxfp8 only"),
        ({"weight_cache": True}, ValueError, "must be 'auto', 'on' or 'off', got True"),
        ({"keep_weight": True}, ValueError, "keep_weight must be 'auto', 'on' or 'off', got True"),
        ({"fuse_routing": "false"}, TypeError, "must be true or false, got 'false'"),
    ]:
        with pytest.raises(error, match=message):
            fp8_experts(configuration(), **options)

    class OwnLinear(GroupedLinear):
        @dataclasses.dataclass(kw_only=True, slots=True)
        class Config(GroupedLinear.Config):
            pass

    with pytest.raises(TypeError, match=r"w13 must be a GroupedLinear\.Config or .*, got .*OwnLinear\.Config"):
        fp8_experts(configuration(OwnLinear))
    with pytest.raises(TypeError, match=r"routed_experts must be a RoutedExperts\.Config, got Fp8RoutedExperts"):
        fp8_experts(fp8_experts(configuration()))


@pytest.mark.parametrize("version", ["0.5.0", "0.0.0+unknown"])
def test_a_newer_release_is_refused_unless_it_is_asked_for(monkeypatch, version):
    monkeypatch.setattr(metadata, "version", lambda name: version)
    with pytest.raises(ImportError, match=r"needs torchtitan 0\.4, got 0\.[05]\.0.*GROUPED_FP8_UNTESTED=1"):
        importlib.reload(g8.torchtitan)
    monkeypatch.setenv("GROUPED_FP8_UNTESTED", "1")
    with pytest.warns(UserWarning, match="because GROUPED_FP8_UNTESTED=1"):
        importlib.reload(g8.torchtitan)
