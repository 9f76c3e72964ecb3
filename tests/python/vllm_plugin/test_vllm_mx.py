"""MXFP8 and MXFP4 checkpoints in each format, through vLLM's own loader, against float64."""

import json
import shutil
from pathlib import Path

import vllm_setup  # noqa: F401

# isort: split
import pytest
import torch
from engine_models import (
    EXPERTS,
    FP8_BLOCKS,
    PLAIN,
    build,
    build_gpt_oss,
    far_apart,
    rewrite,
    rounded_experts,
    save,
    served,
)
from engine_reference import error, expected, once_folded
from layers import tolerance
from reference import ACTIVATIONS, FP8, values
from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm_loading import DEVICE, check

import grouped_fp8 as g8
from grouped_fp8.vllm._experts import GroupedFp8BatchedExperts

FP8_INPUTS = {"dynamic": True, "num_bits": 8, "type": "float", "strategy": "token", "symmetric": True}


def reload(config, model, folder):
    with set_current_vllm_config(config):
        reload_weights(config, model, None, folder, True)


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
@pytest.mark.parametrize("recipe", ["mxfp8", "mxfp4"])
def test_compressed_tensors_is_loaded_and_reloaded(load, tmp_path, monkeypatch, recipe, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    sources = [build(seed) for seed in range(2)]
    sources[1].get_submodule(EXPERTS).down_proj.mul_(4)  # so that the old scales would be far off
    wanted = [served(source, recipe) for source in sources]
    config, model = load(save(sources[0], tmp_path / "first", recipe))
    check(model, *wanted[0], once_folded(recipe))
    addresses = [weight.data_ptr() for weight in model.get_submodule(EXPERTS).parameters()]
    reload(config, model, save(sources[1], tmp_path / "second", recipe))
    check(model, *wanted[1], once_folded(recipe))
    assert [weight.data_ptr() for weight in model.get_submodule(EXPERTS).parameters()] == addresses


@pytest.mark.parametrize(
    ("recipe", "settings", "options"),
    [
        ("mxfp8", {"quant_method": "modelopt", "quant_algo": "MXFP8", "ignore": PLAIN}, {}),
        ("mxfp8", {"quant_method": "mxfp8", "ignored_layers": PLAIN}, {}),
        ("mxfp4", {"quant_method": "mxfp4"}, {}),
        ("mxfp4", FP8_BLOCKS | {"store_dtype": "mxfp4", "ignored_layers": PLAIN}, {}),
        ("mxfp4", FP8_BLOCKS | {"scale_fmt": "ue8m0", "ignored_layers": PLAIN}, {"quantization": "deepseek_v4_fp8"}),
    ],
    ids=["modelopt", "minimax", "mxfp4", "store_dtype", "deepseek_v4"],
)
def test_other_formats(load, tmp_path, monkeypatch, recipe, settings, options):
    """They hold the same data and scales as ours do, under other names."""
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM_E8M0", "1")
    source = build()
    wanted = served(source, recipe)
    state = load_file(Path(save(source, tmp_path, recipe)) / "model.safetensors")
    rewrite(tmp_path, {name.removesuffix("_packed"): tensor for name, tensor in state.items()}, settings)
    check(load(tmp_path, **options)[1], *wanted, once_folded(recipe))


@pytest.mark.parametrize("inputs", ["mxfp4", "fp8"])
def test_what_llm_compressor_wrote(load, tmp_path, inputs):
    folder = shutil.copytree(Path(__file__).parents[1] / "hf/checkpoints/compressed-tensors-mxfp4", tmp_path / "model")
    state = load_file(folder / "model.safetensors")
    if inputs == "fp8":
        settings = json.loads((folder / "config.json").read_text())["quantization_config"]
        settings["config_groups"]["group_0"]["input_activations"] = FP8_INPUTS | {
            "strategy": "group",
            "group_size": 128,
        }
        rewrite(folder, {name: tensor.clone() for name, tensor in state.items()}, settings)

    def stacked(part):
        names = [f"{EXPERTS}.{expert}.{part}_proj.weight" for expert in range(3)]
        return torch.stack(
            [values(g8.QuantizedTensor(state[n + "_packed"], state[n + "_scale"], "mxfp4")) for n in names]
        )

    check(load(folder)[1], torch.cat([stacked("gate"), stacked("up")], 1), stacked("down"), "mxfp4")


def test_gpt_oss_is_loaded_and_reloaded(load, tmp_path):
    for seed in range(2):
        source = build_gpt_oss(seed)
        experts, wanted = source.get_submodule(EXPERTS), rounded_experts(source, "mxfp4")
        biases = [bias.clone().to(DEVICE) for bias in (experts.gate_up_proj_bias, experts.down_proj_bias)]
        folder = save(source, tmp_path / str(seed), "mxfp4")
        if seed == 0:
            config, model = load(folder)
        else:
            reload(config, model, folder)
        check(model, *wanted, "mxfp4", activation=ACTIVATIONS["gpt_oss"], biases=biases)
    assert model.get_submodule(EXPERTS).routed_experts.w2_weight.shape == (8, 160, 96 // 2)  # with no padding


def test_folding_leaves_one_copy_that_is_still_mxfp8(load, tmp_path):
    source = build()
    wanted = served(source, "mxfp8")
    layer = load(save(source, tmp_path, "mxfp8"))[1].get_submodule(EXPERTS).routed_experts
    assert torch.equal(values(g8.QuantizedTensor(layer.w2_weight, layer.w2_weight_scale, "mxfp8")).cpu(), wanted[1])
    elements = sum(weight.numel() for weight in wanted)
    assert sum(tensor.nbytes for tensor in layer.get_expert_weights()) < 1.06 * elements
    assert layer.w2_weight.dtype == FP8


def test_weights_that_cannot_fold_stay_exact(load, tmp_path):
    sources = far_apart(build()), build(1)
    wanted = [rounded_experts(source, "mxfp8") for source in sources]
    config, model = load(save(sources[0], tmp_path / "first", "mxfp8"))
    check(model, *wanted[0], "mxfp8")
    reload(config, model, save(sources[1], tmp_path / "second", "mxfp8"))  # a graph would hold the exact kernels
    check(model, *wanted[1], "mxfp8")


def test_a_folded_layer_refuses_weights_that_cannot_fold(load, tmp_path):
    config, model = load(save(build(), tmp_path / "first", "mxfp8"))
    with pytest.raises(ValueError, match=r"layers.0.mlp.experts: .* folded at start-up.*restart the engine"):
        reload(config, model, save(far_apart(build()), tmp_path / "second", "mxfp8"))


@pytest.mark.parametrize("recipe", ["mxfp8", "mxfp4"])
def test_slabs(load, tmp_path, recipe):
    source = build()
    wanted = [weight.to(DEVICE) for weight in served(source, recipe)]
    layer = load(save(source, tmp_path, recipe))[1].get_submodule(EXPERTS).routed_experts
    method = layer.quant_method
    experts = GroupedFp8BatchedExperts(method.moe, method.moe_quant_config, 64, 1)
    method.moe_kernel = FusedMoEKernel(BatchedPrepareAndFinalize(64, 8, 1, 0), experts)
    x, (weights, ids) = torch.randn(40, 256, device=DEVICE), torch.randn(40, 8, device=DEVICE).softmax(-1).topk(2)
    result = method.apply(layer, x, weights, ids, None, None)
    assert error(result, expected(x, weights, ids, *wanted, once_folded(recipe))) < tolerance(DEVICE)


def test_real_weights_after_dummy_ones_are_folded(load, tmp_path):
    """A trainer starts its engine on dummy weights, which then decide whether the layer folds."""
    source = build()
    wanted, folder = served(source, "mxfp8"), save(source, tmp_path, "mxfp8")
    config, model = load(folder, load_format="dummy")
    with set_current_vllm_config(config):
        reload_weights(config, model, load_file(tmp_path / "model.safetensors").items(), None, True)
    check(model, *wanted, "rowwise")
