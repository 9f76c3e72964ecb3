"""Checkpoints through vLLM's own loader and quantization methods, and then one of its layers against float64."""

import json
from pathlib import Path

from vllm_setup import COMPILATION_MODE

# isort: split
import pytest
import torch
from layers import tolerance
from reference import FP8, rounded, values
from safetensors.torch import load_file, save_file
from vllm import distributed
from vllm.config import CompilationMode, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.v1.worker import workspace
from vllm_layers import error, expected
from vllm_models import build, save

import grouped_fp8 as g8

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # vLLM has one platform in a process
EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads a folder as a vLLM worker does, and gives the settings and the model."""

    def load(folder, compilation_mode=0, **options):
        options |= {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 128}
        options["compilation_config"] = {"custom_ops": ["none"], "backend": "eager", "compile_sizes": []}
        config = EngineArgs(str(folder), moe_backend="grouped_fp8", **options).create_engine_config()
        config.compilation_config.mode = CompilationMode(compilation_mode)  # the CPU platform would lower 3 to 2
        with set_current_vllm_config(config):
            distributed.init_distributed_environment(1, 0, f"file://{tmp_path}/group", 0, "gloo")
            distributed.ensure_model_parallel_initialized(1, 1)
            return config, get_model(vllm_config=config)

    if DEVICE == "cpu":  # vLLM brings gate and up under one scale with a kernel that only the GPU has
        monkeypatch.setattr("vllm._custom_ops.scaled_fp8_quant", lambda x, scale: ((x.float() / scale).to(FP8), scale))
        # With AMX, it would give its dense layers to a kernel that only its CPU build has.
        monkeypatch.setattr("vllm.model_executor.layers.utils.check_cpu_sgl_kernel", lambda *_: False)
    workspace.init_workspace_manager(torch.device(DEVICE))
    yield load
    workspace.reset_workspace_manager()
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


def check(model, up, down, recipe):
    layer = model.get_submodule(EXPERTS).routed_experts
    assert type(layer.quant_method.moe_kernel.fused_experts).__name__ == "GroupedFp8Experts"
    x = torch.randn(40, up.shape[-1], device=DEVICE)
    weights, ids = torch.randn(40, len(up), device=DEVICE).softmax(-1).topk(2)
    result = layer.quant_method.apply(layer, x, weights, ids, None, None)
    assert error(result, expected(x, weights, ids, up.to(DEVICE), down.to(DEVICE), recipe)) < tolerance(DEVICE)


def rounded_experts(model, recipe):
    experts = model.get_submodule(EXPERTS)
    return [rounded(weight, g8.Recipe(recipe), is_weight=True) for weight in (experts.gate_up_proj, experts.down_proj)]


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise"])
def test_what_save_pretrained_wrote_is_loaded_and_reloaded(load, tmp_path, recipe):
    sources = [build(seed) for seed in range(2)]
    wanted = [rounded_experts(source, recipe) for source in sources]
    config, model = load(save(sources[0], tmp_path / "first", recipe))
    check(model, *wanted[0], recipe)
    addresses = [weight.data_ptr() for weight in model.get_submodule(EXPERTS).parameters()]
    with set_current_vllm_config(config):
        reload_weights(config, model, None, save(sources[1], tmp_path / "second", recipe), True)
    check(model, *wanted[1], recipe)
    assert [weight.data_ptr() for weight in model.get_submodule(EXPERTS).parameters()] == addresses


def rewrite(folder, state, settings):
    save_file(state, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("blockwise", {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}),
        ("tensorwise", {"quant_method": "fp8", "activation_scheme": "dynamic"}),
        ("tensorwise", {"quant_method": "fp8", "activation_scheme": "static"}),
        ("tensorwise", {"quant_method": "modelopt", "quant_algo": "FP8"}),
    ],
    ids=["deepseek", "dynamic", "static", "modelopt"],
)
def test_other_kinds_of_checkpoint(load, tmp_path, recipe, settings):
    """They hold the same data and scales as ours do, under other names."""
    source = build()
    wanted = rounded_experts(source, recipe)
    state = load_file(Path(save(source, tmp_path, recipe)) / "model.safetensors")
    for name in [name for name in state if name.endswith("weight_scale")]:
        if recipe == "blockwise":
            state[name + "_inv"] = state.pop(name)
        elif settings.get("activation_scheme") != "dynamic":
            state[name.replace("weight_scale", "input_scale")] = torch.tensor(0.02)
    plain = [f"model.layers.0.self_attn.{part}_proj" for part in "qkvo"] + ["model.layers.0.mlp.gate", "lm_head"]
    rewrite(tmp_path, state, settings | {"ignored_layers": plain, "ignore": plain})
    check(load(tmp_path)[1], *wanted, recipe)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("recipe", "method"),
    [("tensorwise", "fp8_per_tensor"), ("rowwise", "fp8_per_channel"), ("blockwise", "fp8_per_block")],
)
def test_online_quantization(load, tmp_path, recipe, method):
    _, model = load(save(build(), tmp_path), quantization=method)
    layer = model.get_submodule(EXPERTS).routed_experts
    scales = layer.quant_method.moe_quant_config
    weights = ((layer.w13_weight, scales.w1_scale), (layer.w2_weight, scales.w2_scale))
    check(model, *(values(g8.QuantizedTensor(data, scale, recipe)) for data, scale in weights), recipe)


def test_a_bf16_checkpoint_is_declined_as_it_loads(load, tmp_path):
    with pytest.raises(ValueError, match="'grouped_fp8' is not supported for unquantized"):
        load(save(build(), tmp_path))


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU, test_vllm_engine.py runs the whole engine")
@pytest.mark.parametrize("mode", [0, COMPILATION_MODE])
@torch.no_grad()
def test_the_whole_model_agrees_with_transformers(load, tmp_path, monkeypatch, mode):
    """Without attention, for which vLLM's CUDA wheel has no CPU kernel."""
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")
    source, tokens = build(layers=2), torch.arange(64)
    for layer in source.model.layers:
        layer.self_attn.o_proj.weight.zero_()
    config, model = load(save(source, tmp_path / "model", "rowwise"), mode)
    attention = type(model.model.layers[0].self_attn.attn.impl)
    monkeypatch.setattr(attention, "forward", lambda *inputs, output, **options: output.zero_())
    with set_current_vllm_config(config), set_forward_context(None, config, num_tokens=len(tokens)):
        result = model(tokens, tokens)
    assert getattr(model.model, "compiled", False) == bool(mode)
    wanted = source.model(tokens[None]).last_hidden_state[0].double()
    errors = (result - wanted).norm(dim=-1) / wanted.norm(dim=-1)
    assert errors.median() < 0.005  # the two round to bfloat16 in different places
