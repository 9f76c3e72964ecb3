"""Checkpoints with MXFP4 experts, which stay in 4 bits."""

import copy
import json
import shutil

import pytest
import torch
from hf_models import (
    BLOCKWISE,
    EXPORTED,
    MODELS,
    assert_matches,
    build,
    checkpoint_logits,
    edit_config,
    experts_of,
    load_eager,
    logits,
    reference_logits,
    rewrite,
    round_weights,
    safetensors,
    transformers,
    weights_of,
    with_rounded_inputs,
)
from reference import quantized, values

import grouped_fp8 as g8

EXPORT = EXPORTED / "compressed-tensors-mxfp4"


def state_of(folder):
    return safetensors.load_file(folder / "model.safetensors")


def assert_same_files(saved, given):
    saved, given = state_of(saved), state_of(given)
    assert saved.keys() == given.keys()
    assert all(torch.equal(tensor, given[key].to(tensor.dtype)) for key, tensor in saved.items())


def experts_logits(twin):
    return with_rounded_inputs(weights_of(experts_of(twin)[0]), "rowwise", logits, twin, fuses_gate=False)


@torch.no_grad()
def test_a_real_exporters_checkpoint(device, tmp_path):
    def dequantize(state):
        for key in [key for key in state if key.endswith("_packed")]:
            name = key.removesuffix("_packed")
            state[name] = values(g8.QuantizedTensor(state.pop(key), state.pop(name + "_scale"), "mxfp4")).float()

    shutil.copytree(EXPORT, tmp_path / "twin")
    rewrite(tmp_path / "twin", dequantize)
    edit_config(tmp_path / "twin", quantization_config=None)
    model, report = g8.hf.from_pretrained(EXPORT, dtype=torch.float32, device_map=device, output_loading_info=True)
    assert not any(report.values())
    assert_matches(logits(model), experts_logits(load_eager(tmp_path / "twin", dtype=torch.float32).to(device)))
    assert sum(each.nbytes for each in experts_of(model)[0].parameters()) == 3 * 3 * 256 * 128 * 17 // 32
    model.save_pretrained(tmp_path / "saved")
    assert_same_files(tmp_path / "saved", EXPORT)


@torch.no_grad()
def test_compressed_tensors_reads_ours_and_rounds_as_we_do(tmp_path):
    library = pytest.importorskip("compressed_tensors")
    eager = build()
    model = copy.deepcopy(eager)
    g8.hf.enable(model, "mxfp4", freeze=True)
    model.save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    (scheme,) = library.QuantizationConfig.model_validate(settings).config_groups.values()
    compressor, prefix = library.BaseCompressor.get_value_from_registry(scheme.format), "model.layers.0.mlp.experts.2."
    stored = {key: state_of(tmp_path)[f"{prefix}down_proj.{key}"] for key in ("weight_packed", "weight_scale")}
    plain = {"weight": experts_of(eager)[0].down_proj[2], "weight_scale": 2.0 ** (stored["weight_scale"] - 127.0)}
    assert torch.equal(compressor.compress(plain, scheme)["weight_packed"], stored["weight_packed"])
    expected = round_weights(experts_of(eager)[0], "mxfp4")[1][2]
    assert torch.equal(compressor.decompress(stored, scheme)["weight"].float(), expected)


@pytest.mark.parametrize("inner", [64, 128])
@torch.no_grad()
def test_gpt_oss_in_its_own_format(device, inner, tmp_path):
    """transformers' own dequantizing load is the reference. With these sizes one matrix or the other is square."""

    def pack(state):
        for key in [key for key in state if key.endswith("_proj")]:
            data, state[key + "_scales"] = quantized(state.pop(key).mT.contiguous(), "mxfp4", True, "floor")
            state[key + "_blocks"] = data.unflatten(-1, (-1, 16))

    given, saved = tmp_path / "given", tmp_path / "saved"
    build("gpt_oss", intermediate_size=inner).save_pretrained(given)
    rewrite(given, pack)
    edit_config(given, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    model, report = g8.hf.from_pretrained(given, device_map=device, output_loading_info=True)
    assert not any(report.values()) and experts_of(model)[0].down_proj.dtype == torch.uint8
    model.save_pretrained(saved)
    assert_same_files(saved, given)
    twin = load_eager(saved, quantization_config=transformers.Mxfp4Config(dequantize=True)).float()
    assert_matches(logits(model), experts_logits(twin.to(device)))


@pytest.mark.parametrize("style", ["compressed-tensors", "fine-grained"])
@torch.no_grad()
def test_dense_layers_beside_the_experts(device, style, tmp_path):
    """They are MXFP4 too in the first style. In the second, which is DeepSeek-V4's, they are unquantized or FP8."""
    twin, is_compressed = build(), style == "compressed-tensors"
    twin.save_pretrained(tmp_path / "twin")
    shutil.copytree(tmp_path / "twin", tmp_path / "packed")

    def is_kept(key):
        return not is_compressed and "self_attn" in key

    def change(state, dequantizes):
        for key in [key for key in state if key.endswith("_proj.weight") and not is_kept(key)]:
            data, scale = quantized(state.pop(key), "mxfp4", True)
            if dequantizes:
                state[key] = values(g8.QuantizedTensor(data, scale, "mxfp4")).float()
            elif is_compressed:
                state |= {key + "_packed": data, key + "_scale": scale}
            else:
                state |= {key: data.view(torch.int8), key.replace("weight", "scale"): scale.view(torch.float8_e8m0fnu)}

    rewrite(tmp_path / "twin", lambda state: change(state, True))
    rewrite(tmp_path / "packed", lambda state: change(state, False))
    compressed = json.loads((EXPORT / "config.json").read_text())["quantization_config"]
    fields = (
        {"quantization_config": compressed}
        if is_compressed
        else {"quantization_config": BLOCKWISE, "expert_dtype": "fp4"}
    )
    edit_config(tmp_path / "packed", **fields)
    model = g8.hf.from_pretrained(tmp_path / "packed", device_map=device)
    assert_matches(
        logits(model), checkpoint_logits(load_eager(tmp_path / "twin").to(device), "rowwise", is_kept, fuses_gate=False)
    )
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(g8.hf.from_pretrained(tmp_path / "saved", device_map=device)), logits(model))


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_quantizing_as_it_reads_and_undoing_it(device, name, tmp_path):
    eager = build(name)
    eager.save_pretrained(tmp_path)
    model = g8.hf.from_pretrained(tmp_path, "mxfp4", device_map=device)
    assert_matches(logits(model), reference_logits(eager.to(device), "mxfp4"))
    assert g8.hf.enable(model, "mxfp4", freeze=True) == 1 and g8.hf.disable(model) == 1
    assert all(map(torch.equal, weights_of(experts_of(model)[0]), round_weights(experts_of(eager)[0], "mxfp4")))


@torch.no_grad()
def test_updating_in_place():
    model, other = build(), build()
    g8.hf.enable(model, "mxfp4", freeze=True)
    model.load_state_dict(other.state_dict())
    matrix, prefix = torch.randn(192, 128), "model.layers.0.mlp.experts."
    data, scale = quantized(matrix, "mxfp4", True)
    pieces = {"1.up_proj.weight": matrix, "2.up_proj.weight_packed": data, "2.up_proj.weight_scale": scale}
    model.load_state_dict({prefix + key: value for key, value in pieces.items()}, strict=False)
    experts_of(other)[0].gate_up_proj[1:3, 192:] = matrix
    assert_matches(logits(model), reference_logits(other, "mxfp4"))


def test_an_adapter_trains_and_is_not_merged_into_4_bits(device):
    peft = pytest.importorskip("peft", minversion="0.22")
    model = build("gpt_oss", device)
    twin = copy.deepcopy(model)
    round_weights(experts_of(twin)[0], "mxfp4")
    g8.hf.enable(model, "mxfp4", freeze=True)
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    model, twin = (peft.get_peft_model(each, peft.LoraConfig(r=8, **targets)) for each in (model, twin))
    twin.load_state_dict({key: value for key, value in model.state_dict().items() if "lora" in key}, strict=False)
    for each in (model, twin):
        logits(each).square().mean().backward()
    pairs = [(each.grad, twin.get_parameter(key).grad) for key, each in model.named_parameters() if "lora_B" in key]
    assert len(pairs) == 3 and all((ours - exact).norm() < 0.15 * exact.norm() for ours, exact in pairs)
    with pytest.raises(ValueError, match="4 bits are too coarse"):
        model.merge_adapter()


def test_a_width_that_cuts_a_block_is_refused(tmp_path):
    model = build(moe_intermediate_size=80)
    model.save_pretrained(tmp_path)
    for convert in (
        lambda: g8.hf.enable(model, "mxfp4", freeze=True),
        lambda: g8.hf.from_pretrained(tmp_path, "mxfp4"),
    ):
        with pytest.raises(ValueError, match=r"multiple of 32 input features, got a weight \[4, 128, 80\]"):
            convert()
    assert experts_of(model)[0].gate_up_proj.dtype == torch.float32
