"""The converter on torchtitan's own modules and configuration, in one process."""

import copy
import importlib
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch
from layers import expected_rows

import grouped_fp8 as g8

pytest.importorskip("torchtitan.protocols.model_converter")

from torchtitan.config import ConfigManager
from torchtitan.distributed import ParallelDims
from torchtitan.models.gpt_oss.model.moe import GptOssMoE
from torchtitan.models.moe import MoE, MoEArgs, utils
from torchtitan.protocols.model_converter import build_model_converters

from grouped_fp8.torchtitan import Converter

DIM, INNER, EXPERTS = 256, 128, 4


@pytest.fixture(autouse=True)
def restored_globals(monkeypatch):
    monkeypatch.setattr(utils, "TOKEN_GROUP_ALIGN_SIZE_M", utils.TOKEN_GROUP_ALIGN_SIZE_M)
    # The router counts integers, which the CPU's histc does not take.
    histc = torch.histc
    monkeypatch.setattr(torch, "histc", lambda values, **options: histc(values.float(), **options).long())


def configuration(options=""):
    chosen = "--job.custom_config_module grouped_fp8.torchtitan --model.converters grouped_fp8"
    return ConfigManager().parse_args(f"{chosen} {options}".split())


def dimensions(**degrees):
    degrees = dict.fromkeys(("dp_replicate", "dp_shard", "cp", "tp", "pp", "ep", "etp"), 1) | degrees
    ranks = degrees["dp_replicate"] * degrees["dp_shard"] * degrees["cp"] * degrees["tp"] * degrees["pp"]
    return ParallelDims(**degrees, world_size=ranks)


def make_layer(kind, device="cpu"):
    arguments = MoEArgs(num_experts=EXPERTS, top_k=2, num_shared_experts=0, score_before_experts=kind == "llama4")
    if kind == "gpt_oss":
        layer = GptOssMoE(SimpleNamespace(moe_args=arguments, swiglu_limit=1.5), DIM, INNER)
    else:
        layer = MoE(arguments, DIM, INNER)
    for parameter in layer.parameters():
        parameter.data.normal_(std=0.08)
    return layer.to(device)


def converted(layer, options=""):
    build_model_converters(configuration(options), dimensions()).convert(layer)
    return layer


def expected_result(layer, x):
    """The layer in float64, with no quantization."""
    scores, ids, counts = layer.router(x, layer.expert_bias)
    experts, picks = layer.experts, ids.flatten().argsort(stable=True)
    if hasattr(experts, "w1"):
        weights, options = (torch.cat([experts.w1, experts.w3], 1), experts.w2), {}
    else:
        gate = g8.Gate(alpha=1.702, limit=1.5, up_bias=1, interleaved=True)
        weights = experts.mlp1_weight, experts.mlp2_weight
        options = {"activation": gate, "bias_up": experts.mlp1_bias, "bias_down": experts.mlp2_bias}
    row_scores = scores.flatten()[picks, None].double()
    before, after = (row_scores, 1) if layer.score_before_experts else (1, row_scores)
    rows = expected_rows(x[picks // 2].double() * before, *weights, counts.tolist(), **options) * after
    return rows[picks.argsort()].unflatten(0, ids.shape).sum(1)


def assert_is_noisy_copy(found, expected):
    """FP8's noise is several percent, but shrinks a value by at most 0.4% on average. So a 1% error in scale fails."""
    found, expected = found.double().flatten(), expected.double().flatten()
    noise = ((found - expected).norm() / expected.norm()).item()
    by_chance = 4 * noise / len(found) ** 0.5  # which counts only for a bias or a router
    assert noise < 0.2
    assert (found @ expected / (expected @ expected)).item() == pytest.approx(0.998, abs=0.003 + by_chance)


@pytest.mark.parametrize("options", ["", "--grouped_fp8.no_fuse_routing"])
@pytest.mark.parametrize("kind", ["qwen3", "llama4", "gpt_oss"])
def test_results_and_gradients(device, kind, options):
    layer = converted(make_layer(kind, device), options)
    if kind == "gpt_oss":  # noise that crosses a clamp changes a gradient wholly, so few values should be near it
        layer.experts.mlp1_weight.data /= 2
    x, dy = torch.randn(2, 128, DIM, device=device, requires_grad=True), torch.randn(2, 128, DIM, device=device)
    result, expected = layer(x), expected_result(layer, x.flatten(0, 1)).view(x.shape)
    assert result.dtype == x.dtype and layer.tokens_per_expert.sum() == 2 * 256
    assert_is_noisy_copy(result, expected)
    leaves = [x, *layer.parameters()]
    for pair in zip(torch.autograd.grad(result, leaves, dy), torch.autograd.grad(expected, leaves, dy), strict=True):
        assert_is_noisy_copy(*pair)


def test_options_from_a_file(tmp_path):
    file = tmp_path / "job.toml"
    lines = '[job]\ncustom_config_module = "grouped_fp8.torchtitan"\n[model]\nconverters = ["grouped_fp8"]\n'
    file.write_text(lines + '[grouped_fp8]\nrecipe = "mxfp8"\nfold = true\nwgrad_bf16 = true\n')
    layer, job = make_layer("qwen3"), ConfigManager().parse_args(["--job.config_file", str(file)])
    build_model_converters(job, dimensions()).convert(layer)
    assert layer.experts.recipe == g8.Recipe("mxfp8", fold=True, wgrad_bf16=True)


def test_a_job_without_the_section_gets_the_defaults():
    assert Converter(ConfigManager().parse_args([]), dimensions()).recipe == g8.Recipe("rowwise")


@pytest.mark.parametrize(
    ("options", "degrees", "is_cached"),
    [
        ("", {}, False),
        ("--training.global_batch_size 16", {}, True),
        ("--training.global_batch_size 16", {"dp_shard": 2}, False),  # one micro-batch for each rank
        ("--training.global_batch_size 256", {"dp_shard": 8}, False),
        ("--training.global_batch_size 256", {"dp_shard": 8, "ep": 4}, True),
        ("--training.global_batch_size 256", {"dp_shard": 8, "tp": 2, "ep": 4}, False),
        ("--training.global_batch_size 256", {"dp_replicate": 8}, True),
        ("", {"pp": 2}, True),
        ("--grouped_fp8.weight_cache on", {"dp_shard": 8}, True),
        ("--grouped_fp8.weight_cache off", {"pp": 2}, False),
    ],
)
def test_weights_are_cached_where_it_pays(options, degrees, is_cached):
    job = configuration(f"--training.local_batch_size 8 {options}")
    assert Converter(job, dimensions(**degrees)).caches_weights == is_cached


@pytest.mark.parametrize(
    ("options", "backend", "keeps"),
    [
        ("--activation_checkpoint.mode full", "sm90", True),
        ("--activation_checkpoint.mode full --grouped_fp8.weight_cache off", "sm90", True),
        ("--activation_checkpoint.selective_ac_option op", "sm90", True),
        ("--activation_checkpoint.selective_ac_option 2", "sm90", False),
        ("--activation_checkpoint.mode none --grouped_fp8.weight_cache on", "sm90", False),
        ("--activation_checkpoint.mode full", "triton", False),
        ("--activation_checkpoint.mode full --grouped_fp8.recipe mxfp8", "sm90", False),
        ("--activation_checkpoint.mode full --grouped_fp8.keep_weight off", "sm90", False),
        ("--activation_checkpoint.mode none --grouped_fp8.keep_weight on", "triton", True),
    ],
)
def test_weights_are_kept_where_that_is_free_and_faster(monkeypatch, options, backend, keeps):
    job, degrees = configuration(f"--grouped_fp8.recipe blockwise {options}"), dimensions()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("grouped_fp8.torchtitan._config.backend", lambda device: backend)
    assert Converter(job, degrees).recipe.keep_weight == keeps


def test_the_cache_never_outlives_its_weights():
    layer, x = make_layer("qwen3"), torch.randn(1, 8, DIM)
    converter = Converter(configuration("--grouped_fp8.weight_cache on"), dimensions())
    converter.convert(layer)
    layer = copy.deepcopy(layer)  # as pipeline parallelism does
    state = copy.deepcopy(layer.state_dict())  # which empties the cache
    first = layer(x)
    layer.experts.w2.data *= 2
    assert torch.equal(layer(x), first)
    converter.post_optimizer_hook([layer])
    assert torch.equal(layer(x), 2 * first)
    layer.load_state_dict(state)
    assert torch.equal(layer(x), first)


def test_refusals():
    with pytest.raises(ValueError, match="Linear has no torchtitan MoE layer"):
        converted(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"also has 'quantize\.grouped_mm\.mx'"):
        Converter(configuration("--model.converters grouped_fp8,quantize.grouped_mm.mx"), dimensions())
    with pytest.raises(ValueError, match="fold"):
        Converter(configuration("--grouped_fp8.fold"), dimensions())
    model = torch.nn.Sequential(make_layer("qwen3"), make_layer("qwen3"))
    model[1].experts.__class__ = type("OwnExperts", (type(model[1].experts),), {})
    with pytest.raises(TypeError, match=r"1\.experts must be a GroupedExperts or .*, got OwnExperts"):
        converted(model)
    assert type(model[0]) is MoE and utils.TOKEN_GROUP_ALIGN_SIZE_M == 8


@pytest.mark.parametrize("schedule", ["InterleavedZeroBubble", "zbvzerobubble", "DualPipeV", "0F0,0I0,0W0", "0F0,0B0"])
def test_a_schedule_that_splits_backward_is_refused(tmp_path, schedule):
    (file := tmp_path / "schedule.csv").write_text(schedule)
    job = configuration(
        "--parallelism.pipeline_parallel_schedule" + (f"_csv {file}" if "," in schedule else f" {schedule}")
    )
    Converter(job, dimensions(pp=2 if schedule == "0F0,0B0" else 1))
    if schedule != "0F0,0B0":
        with pytest.raises(ValueError, match="must run backward in one pass"):
            Converter(job, dimensions(pp=2))


def test_later_micro_batches_add_their_gradients_in_place():
    layer, x, seen = converted(make_layer("qwen3")), torch.randn(1, 64, DIM), []
    layer(x).sum().backward()
    first, node = layer.experts.w1.grad.clone(), torch.autograd.graph.get_gradient_edge(layer.experts.w1).node
    node.register_prehook(lambda gradients: seen.append(gradients[0].is_sparse))
    layer(x).sum().backward()
    assert seen == [True] and torch.equal(layer.experts.w1.grad, 2 * first)


@pytest.mark.parametrize("version", ["0.2.1", "0.3.0", "0.2.20"])
def test_another_release_is_refused(monkeypatch, version):
    monkeypatch.setattr(metadata, "version", lambda name: version)
    with pytest.raises(ImportError, match=f"found {version}: pip install torchtitan==0.2.2"):
        importlib.reload(g8.torchtitan)
