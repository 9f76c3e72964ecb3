"""Checkpoints through vLLM's own loader and quantization methods, and then one of its layers against float64."""

from pathlib import Path

from vllm_setup import COMPILATION_MODE

# isort: split
import pytest
import torch
from engine_models import EXPERTS, PLAIN, build, rewrite, rounded_experts, save
from reference import values
from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm_loading import DEVICE, check

import grouped_fp8 as g8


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
    rewrite(tmp_path, state, settings | {"ignored_layers": PLAIN, "ignore": PLAIN})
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
    with pytest.raises(ValueError, match=r"can serve no layer.*layers.0.mlp.experts .*must be FP8.*Unquantized"):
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
