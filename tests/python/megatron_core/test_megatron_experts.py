"""`convert_spec` and the experts on one rank, against Megatron's own experts in float64."""

import importlib
from functools import partial

import pytest
import torch
from cases import relative_error
from megatron_weights import stacked
from torch.nn import functional

import grouped_fp8 as g8

pytest.importorskip("megatron.core")

from bench.megatron.__main__ import CONTENDERS, train
from bench.megatron.job import Job, Setting, set_up_groups
from megatron.core import activations, dist_checkpointing, parallel_state
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.transformer import TransformerConfig, build_module
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron_on_cpu import pose_as_cuda

from grouped_fp8.megatron import Fp8Experts, _options, convert_spec

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # Megatron takes a GPU if there is one
HIDDEN, SIZES = 256, [100, 0, 150, 70]
MODEL = {
    "num_layers": 2,
    "hidden_size": HIDDEN,
    "num_attention_heads": 2,
    "num_moe_experts": len(SIZES),
    "moe_ffn_hidden_size": 128,
    "gated_linear_unit": True,
    "activation_func": functional.silu,
    "add_bias_linear": False,
    "init_method_std": 0.04,
}
SMALL = Setting(MODEL, vocabulary=64, sequence=32, batch=2, micro_batches=2, learning_rate=1e-3)


@pytest.fixture(scope="module", autouse=True)
def one_rank(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, torch.compiler.set_stance("force_eager"):
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        if DEVICE == "cpu":
            pose_as_cuda(patch)
        store = (tmp_path_factory.mktemp("rank") / "store").as_uri()
        torch.distributed.init_process_group("gloo" if DEVICE == "cpu" else "nccl", store, rank=0, world_size=1)
        set_up_groups(configuration())
        yield
        parallel_state.destroy_model_parallel()
        torch.distributed.destroy_process_group()


def configuration(**changes):
    return TransformerConfig(**MODEL | changes)


def build_experts(config, recipe=None):
    set_up_groups(config)
    spec = get_moe_module_spec(use_te=False, num_experts=len(SIZES))
    return (spec if recipe is None else convert_spec(spec, recipe))(config=config).experts.to(DEVICE)


UNGATED = {"gated_linear_unit": False}
CHANGES = {
    "swiglu": {},
    "clamped": {"activation_func_clamp_value": 1.5},
    "geglu": {"activation_func": functional.gelu},
    "fast_gelu": {"activation_func": activations.fast_gelu},
    "gpt_oss": {
        "activation_func": quick_gelu,
        "activation_func_clamp_value": 2.0,
        "glu_linear_offset": 1.0,
        "add_bias_linear": True,
    },
    "gelu": UNGATED | {"activation_func": functional.gelu, "add_bias_linear": True},
    "squared_relu": UNGATED | {"activation_func": activations.squared_relu},
    "capped": UNGATED | {"activation_func": activations.squared_relu, "activation_func_tanh_clamp_scale": 1.0},
    "situ": {"activation_func_tanh_clamp_scale": 1.0, "activation_func_tanh_clamp_scale_linear": 2.0},
    "own gate": {"activation_func": torch.tanh, "glu_linear_offset": 0.5},
    "probs on input": {"moe_apply_probs_on_input": True, "moe_router_topk": 1, "moe_router_pre_softmax": True},
    "initialized on the cpu": {"use_cpu_initialization": True},
}


@pytest.mark.parametrize("name", CHANGES)
def test_results_and_gradients(name):
    config = configuration(**CHANGES[name])
    ours, theirs = build_experts(config, "rowwise"), build_experts(config).double()
    assert isinstance(ours.activation, _options._Unfused) == (name in ("capped", "situ", "own gate"))
    with torch.no_grad():
        for index, expert in enumerate(theirs.local_experts):
            expert.linear_fc2.explicit_expert_comm = True  # else its bias is added in place, to a view
            for projection in ("linear_fc1", "linear_fc2") if config.add_bias_linear else ():
                getattr(expert, projection).bias.copy_(getattr(ours, projection).bias[index].normal_(std=0.2))
    assert all(map(torch.equal, stacked(ours).values(), (each.float() for each in stacked(theirs).values())))

    count, found = sum(SIZES), []
    inputs = [make(count, *shape, device=DEVICE).double() for make, *shape in ((torch.randn, HIDDEN), (torch.rand,))]
    dy = torch.randn(count, HIDDEN, device=DEVICE)
    for experts, dtype in ((ours, torch.float32), (theirs, torch.float64)):
        rows, probs = inputs[0].to(dtype, copy=True).requires_grad_(), inputs[1].clone().requires_grad_()
        result, bias = experts(rows, torch.tensor(SIZES), probs)
        assert bias is None and result.dtype == dtype
        result.backward(dy.to(dtype))
        found.append([result, rows.grad, probs.grad, *stacked(experts, lambda each: each.grad).values()])
    for mine, wanted in zip(*found, strict=True):
        noise = relative_error(mine, wanted)
        by_chance = 4 * noise / wanted.numel() ** 0.5  # which counts only for a bias or the probabilities
        assert noise < 0.13
        assert ((mine * wanted).sum() / wanted.square().sum()).item() == pytest.approx(0.996, abs=0.005 + by_chance)


def test_a_rank_that_gets_no_rows_has_zero_gradients():
    experts = build_experts(configuration(), "rowwise")
    rows, probs = (torch.empty(0, *shape, device=DEVICE, requires_grad=True) for shape in ((HIDDEN,), ()))
    experts(rows, torch.zeros(len(SIZES), dtype=torch.long), probs)[0].sum().backward()
    assert rows.grad.shape == rows.shape and not any(each.grad.any() for each in experts.parameters())


def run_once(experts):
    rows = torch.ones(sum(SIZES), HIDDEN, device=DEVICE, dtype=experts.linear_fc1.weight.dtype)
    return experts(rows, torch.tensor(SIZES), rows[:, 0])[0]


def test_a_float16_main_grad_is_left_to_megatron():
    experts = build_experts(configuration(params_dtype=torch.float16), "rowwise")
    for weight in experts.parameters():
        weight.main_grad = torch.zeros_like(weight)
    run_once(experts).sum().backward()
    assert all(weight.grad.any() and not weight.main_grad.any() for weight in experts.parameters())


def test_weights_that_are_replaced_outside_training_are_seen():
    experts = build_experts(configuration(), "rowwise").eval()
    first = run_once(experts)
    experts.linear_fc2.weight.data *= 2
    assert torch.equal(run_once(experts), 2 * first)


@pytest.mark.gpu
def test_a_captured_optimizer_step_ends_the_caching(monkeypatch):
    monkeypatch.setattr(Fp8Experts, "_steps_are_captured", False)
    experts, master = build_experts(configuration(), "rowwise"), torch.zeros(1, device="cuda", requires_grad=True)
    master.grad, optimizer = torch.ones_like(master), torch.optim.SGD([master], lr=1)
    optimizer.step()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()
    run_once(experts)
    assert len(experts.cache) == 0


@pytest.mark.parametrize("by_expert", [False, True])
@pytest.mark.parametrize("changes", ["gpt_oss", "gelu"])
@pytest.mark.parametrize("recipes", [("rowwise", None), (None, "rowwise")], ids=["ours", "theirs"])
def test_a_checkpoint_loads_into_the_other_experts(tmp_path, recipes, changes, by_expert):
    source, target = (build_experts(configuration(**CHANGES[changes]), recipe) for recipe in recipes)
    for parameter in source.parameters():
        parameter.data.normal_()
    options = {"prefix": "mlp.experts.", "metadata": {"singleton_local_shards": by_expert}}
    dist_checkpointing.save(source.sharded_state_dict(**options), str(tmp_path))
    state = dist_checkpointing.load(target.sharded_state_dict(**options), str(tmp_path), strict="raise_all")
    target.load_state_dict({key.removeprefix("mlp.experts."): each for key, each in state.items() if "experts" in key})
    assert all(map(torch.equal, stacked(source).values(), stacked(target).values()))


def test_biases_do_not_decay():
    job = Job(Setting(**vars(SMALL) | {"model": MODEL | {"add_bias_linear": True}}), convert_spec)
    decays = {id(each): group["wd_mult"] for group in job.optimizer.param_groups for each in group["params"]}
    projection = job.network.decoder.layers[0].mlp.experts.linear_fc1
    assert [decays[id(each.main_param)] for each in (projection.weight, projection.bias)] == [1, 0]


def kinds_of_experts(module):
    return [type(each) for each in module.modules() if isinstance(each, Fp8Experts | SequentialMLP)]


def test_specs_are_converted_and_not_changed():
    config, recipe = configuration(moe_layer_freq=[0, 1], mtp_num_layers=1), g8.Recipe("mxfp8", fold=True)
    layer = gpt_layer_specs.get_gpt_layer_local_spec(num_experts=len(SIZES))
    assert build_module(convert_spec(layer, recipe), config=config).mlp.experts.recipe == recipe
    assert kinds_of_experts(build_module(layer, config=config)) == [SequentialMLP]
    block = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=False)
    converted = convert_spec(block)
    assert converted.layer_specs[0] is block.layer_specs[0]
    assert kinds_of_experts(build_module(converted.layer_specs[1], config=config)) == [Fp8Experts]
    (draft,) = convert_spec(gpt_layer_specs.get_gpt_mtp_block_spec(config, block, False)).layer_specs
    assert kinds_of_experts(build_module(draft.submodules.mtp_model_layer, config=config)) == [Fp8Experts]
    assert build_experts(configuration(fp8_wgrad=False), "rowwise").recipe == g8.Recipe("rowwise", wgrad_bf16=True)


def test_bad_arguments():
    spec = gpt_layer_specs.get_gpt_layer_local_spec(num_experts=len(SIZES))
    for recipe, error, message in [
        ("rowise", ValueError, "name must be one of"),
        ("mxfp4", ValueError, "for frozen weights"),
        (None, TypeError, "must be a name or a Recipe"),
    ]:
        with pytest.raises(error, match=message):
            convert_spec(spec, recipe)
    for other in (gpt_layer_specs.get_gpt_layer_local_spec(), torch.nn.Linear(2, 2)):
        with pytest.raises(ValueError, match=f"must hold an MoE layer, got a {type(other).__name__} with none"):
            convert_spec(other)


REFUSED = [(option, "another") for option in _options._REFUSED] + [("transformer_impl", "inference_optimized")]


@pytest.mark.parametrize(("option", "value"), [*REFUSED, ("offload_modules", ["core_attn", "moe_act"])], ids=str)
def test_an_option_that_cannot_be_honoured_is_refused(option, value):
    config = configuration()
    assert option in vars(config)
    vars(config).update({option: value, "fine_grained_activation_offloading": True})  # most need Transformer Engine
    with pytest.raises(ValueError, match=f"do not support {option}="):
        Fp8Experts(len(SIZES), config, pg_collection=None)


def test_muon_is_refused():
    """It needs an emerging-optimizers that has no release yet. So this sets the mark that Megatron would."""
    experts = build_experts(configuration(), "rowwise")
    experts.linear_fc1.weight.expert_tp = True
    with pytest.raises(RuntimeError, match="do not support Muon"):
        run_once(experts)


def test_fsdp2_is_refused():
    experts = build_experts(configuration(), "rowwise")
    torch.distributed.fsdp.fully_shard(experts, mesh=torch.distributed.device_mesh.init_device_mesh(DEVICE, (1,)))
    with pytest.raises(RuntimeError, match="do not support FSDP"):
        experts.sharded_state_dict()


def test_other_releases(monkeypatch):
    load = partial(importlib.reload, g8.megatron)
    for version, remedy in (("0.20.1", r'==0\.21\.\*"$'), ("0.22.0rc0", "GROUPED_FP8_UNTESTED=1")):
        monkeypatch.setattr("megatron.core.__version__", version)
        with pytest.raises(ImportError, match=rf"needs Megatron-Core 0\.21, got {version}; .*{remedy}"):
            load()
    monkeypatch.setenv("GROUPED_FP8_UNTESTED", "1")
    with pytest.warns(UserWarning, match=r"runs on 0\.22\.0rc0 because"):
        load()


def test_the_benchmarks_contenders_agree():
    first, *others = (train(name, SMALL, steps=1) for name in CONTENDERS)
    for run in others:
        assert run.loss == pytest.approx(first.loss, rel=0.01)
        assert run.gradient_norm == pytest.approx(first.gradient_norm, rel=0.02)


UNCACHED = {"disable_parameter_transpose_cache": True}


@pytest.mark.parametrize(
    ("recipe", "changes", "backend", "keeps"),
    [
        ("blockwise", {}, "sm90", True),
        ("blockwise", UNCACHED, "sm90", False),
        ("blockwise", UNCACHED | {"recompute_granularity": "selective", "recompute_modules": ["moe"]}, "sm90", True),
        ("blockwise", {}, "triton", False),
        (g8.Recipe("blockwise"), {}, "sm90", False),
        ("rowwise", {}, "sm90", False),
        ("mxfp8", {}, "sm90", False),
    ],
)
def test_weights_are_kept_where_that_is_free_and_faster(monkeypatch, recipe, changes, backend, keeps):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("grouped_fp8.megatron._options.backend", lambda device: backend)
    assert build_experts(configuration(**changes), recipe).recipe.keep_weight == keeps
