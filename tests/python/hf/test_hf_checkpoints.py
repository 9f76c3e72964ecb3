"""Loading checkpoints, by `from_pretrained` or by transformers and then `enable`."""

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
    load_natively,
    logits,
    reference_logits,
    rewrite,
    safetensors,
    transformers,
    with_rounded_inputs,
    write_checkpoint,
)
from reference import E4M3, E8M0, FP8, quantized, raw, rounded, values
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import grouped_fp8 as g8

EXPORTERS = {
    "compressed-tensors-block": "blockwise",
    "compressed-tensors-channel": "rowwise",
    "compressed-tensors-mxfp8": "mxfp8",
    "modelopt-block": "blockwise",
    "modelopt-channel": "rowwise",
    "modelopt-tensor": "tensorwise",
}
SETTINGS = {
    "blockwise": BLOCKWISE,
    "mxfp8": {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
    "rowwise": {"quant_method": "fbgemm_fp8"},
}


def dequantized_twin(name, folder):
    def dequantize(state):
        for key in [key for key, tensor in state.items() if tensor.dtype == FP8]:
            data, scale = E4M3[raw(state[key]).long()], state.pop(key + "_scale")
            scale = E8M0[scale.long()] if scale.dtype == torch.uint8 else scale.double()
            scale = scale.reshape(len(scale) if scale.ndim else 1, -1)
            blocks = data.view(len(scale), -1, scale.shape[1], data.shape[1] // scale.shape[1])
            state[key] = (blocks * scale[:, None, :, None]).view(data.shape).float()
            state.pop(key.replace("weight", "input_scale"), None)

    shutil.copytree(EXPORTED / name, folder)
    rewrite(folder, dequantize)
    edit_config(folder, quantization_config=None)
    return load_eager(folder, dtype=torch.float32)


@pytest.mark.parametrize("name", EXPORTERS)
@torch.no_grad()
def test_real_exporters(device, name, tmp_path):
    options = {"dtype": torch.float32, "device_map": device, "output_loading_info": True}
    model, report = g8.hf.from_pretrained(EXPORTED / name, **options)
    assert not any(report.values())
    assert_matches(
        logits(model), checkpoint_logits(dequantized_twin(name, tmp_path / "twin").to(device), EXPORTERS[name])
    )
    assert sum(parameter.dtype == FP8 for parameter in model.parameters()) == 6

    model.save_pretrained(tmp_path / "saved")
    given, saved = (safetensors.load_file(each / "model.safetensors") for each in (EXPORTED / name, tmp_path / "saved"))
    assert saved.keys() == {key for key in given if not key.endswith("input_scale")}
    for key, tensor in saved.items():
        assert torch.equal(tensor.float().flatten(), given[key].float().flatten()), key


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_quantizes_as_it_reads(device, recipe, name, tmp_path):
    eager = build(name)
    eager.save_pretrained(tmp_path, max_shard_size="300KB")
    model, report = g8.hf.from_pretrained(tmp_path, recipe, device_map=device, output_loading_info=True)
    assert not any(report.values())
    assert_matches(logits(model), reference_logits(eager.to(device), recipe))
    assert not any(each.requires_grad for key, each in experts_of(model)[0].named_parameters() if "bias" not in key)


class PeakOfPlainTensors(TorchDispatchMode):
    """The most bytes that were alive at once in large bfloat16 tensors which some operator made."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dtype == torch.bfloat16 and result.is_cpu and result.ndim == 3:
            self.alive[StorageWeakRef(result.untyped_storage())] = result.numel() * 2
            self.peak = max(self.peak, sum(size for storage, size in self.alive.items() if not storage.expired()))
        return result


@pytest.mark.parametrize("name", ["qwen3_moe", "granitemoe"])
def test_holds_less_than_one_layer_unquantized(name, tmp_path):
    eager = build(name, num_hidden_layers=3).bfloat16()
    eager.save_pretrained(tmp_path)
    layer_bytes = sum(parameter.nbytes for parameter in experts_of(eager)[0].parameters())
    with PeakOfPlainTensors() as watch:
        g8.hf.from_pretrained(tmp_path)
    assert 0 < watch.peak < layer_bytes


@torch.no_grad()
def test_skip_and_options_for_transformers(tmp_path):
    eager = build(num_hidden_layers=2)
    eager.config.save_pretrained(tmp_path)
    torch.save(eager.state_dict(), tmp_path / "pytorch_model.bin")
    model = g8.hf.from_pretrained(tmp_path, skip="*.0.mlp", use_cache=False, attn_implementation="eager")
    assert [each.down_proj.dtype for each in experts_of(model)] == [torch.float32, FP8]
    assert not model.config.use_cache and model.config._attn_implementation == "eager"
    assert_matches(logits(model), reference_logits(eager, "rowwise", layers=[1]))
    bare = g8.hf.from_pretrained(tmp_path, model_class=transformers.AutoModel)
    assert torch.equal(raw(experts_of(bare)[1].down_proj), raw(experts_of(model)[1].down_proj))


def published(folder, recipe, inner=128, **options):
    original = build(moe_intermediate_size=inner, attention_bias=True, **options.pop("fields", {}))
    experts_of(original)[0].gate_up_proj.data[:, inner:] *= 4  # so that taking the gate's scale for up's shows
    suffix = "_scale" if recipe == "rowwise" else "_scale_inv"
    return write_checkpoint(original, folder, recipe, SETTINGS[recipe], suffix, **options)


@pytest.mark.parametrize(("recipe", "inner"), [("blockwise", 96), ("blockwise", 192), ("mxfp8", 96), ("rowwise", 96)])
@torch.no_grad()
def test_published_formats(device, recipe, inner, tmp_path):
    expected = checkpoint_logits(published(tmp_path, recipe, inner).to(device), recipe)
    model = g8.hf.from_pretrained(tmp_path / "fp8", device_map=device)
    assert_matches(logits(model), expected)
    for is_original in (True, False):
        model.save_pretrained(tmp_path / "saved", save_original_format=is_original)
        assert torch.equal(logits(g8.hf.from_pretrained(tmp_path / "saved", device_map=device)), logits(model))


@pytest.mark.parametrize(("recipe", "inner"), [("blockwise", 96), ("blockwise", 128), ("mxfp8", 96)])
@torch.no_grad()
def test_enable_on_a_checkpoint_that_transformers_loaded(device, recipe, inner, tmp_path, monkeypatch):
    if inner == 96 and recipe == "blockwise" and not transformers.__version__.startswith("5.17."):
        inner = 256  # later versions do not size the scales of gate and up apart
    twin = published(tmp_path, recipe, inner).to(device)
    model = load_natively(tmp_path / "fp8", monkeypatch).to(device)
    before = {key: tensor.data_ptr() for key, tensor in model.state_dict().items()}
    assert g8.hf.enable(model, freeze=True) == 1
    assert before == {key: tensor.data_ptr() for key, tensor in model.state_dict().items()}
    assert_matches(logits(model), checkpoint_logits(twin, recipe))
    model.bfloat16()
    assert experts_of(model)[0].gate_up_proj.dtype == model.model.layers[0].self_attn.q_proj.weight.dtype == FP8


@pytest.mark.parametrize("natively", [False, True])
@torch.no_grad()
def test_a_checkpoint_takes_the_options_of_its_own_recipe(natively, tmp_path, monkeypatch):
    recipe = g8.Recipe("mxfp8", rounding="floor")
    expected = checkpoint_logits(published(tmp_path, "mxfp8"), recipe)
    if natively:
        g8.hf.enable(model := load_natively(tmp_path / "fp8", monkeypatch), recipe)
    else:
        model = g8.hf.from_pretrained(tmp_path / "fp8", recipe)
    assert_matches(logits(model), expected)


def test_a_checkpoint_overrules_another_recipe():
    with pytest.warns(UserWarning, match="is blockwise and stays so"):
        g8.hf.from_pretrained(EXPORTED / "modelopt-block", "rowwise")


@pytest.mark.parametrize("natively", [False, True])
@torch.no_grad()
def test_what_a_checkpoint_left_unquantized_stays_so(natively, tmp_path, monkeypatch):
    def keep(key):
        return "layers.0." in key

    twin = published(tmp_path, "blockwise", keep=keep, fields={"num_hidden_layers": 2})
    edit_config(
        tmp_path / "fp8", quantization_config=BLOCKWISE | {"modules_to_not_convert": ["lm_head", "model.layers.0"]}
    )
    model = load_natively(tmp_path / "fp8", monkeypatch) if natively else g8.hf.from_pretrained(tmp_path / "fp8")
    assert g8.hf.enable(model, freeze=True) == 1
    assert_matches(logits(model), checkpoint_logits(twin, "blockwise", keep))


def blocks_of(weight, block):
    """FP8 data under random power-of-two scales, and the values that they stand for."""
    *groups, rows, columns = weight.shape
    exponents = torch.randint(-6, -2, (*groups, -(-rows // block[0]), -(-columns // block[1])))
    data = torch.randn(weight.shape).to(FP8)
    scale = (2.0**exponents).repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :columns]
    return data, (exponents + 127).byte().view(torch.float8_e8m0fnu), data.float() * scale


def with_fp8_experts(model, block):
    """Sets transformers' own FP8 experts, in the plain ones' order, as loading a checkpoint does."""
    eager = experts_of(model)[0]
    fp8 = transformers.integrations.finegrained_fp8
    fp8.replace_with_fp8_linear(model, [r".*(proj|router|lm_head)"], transformers.FineGrainedFP8Config())
    experts, plain = experts_of(model)[0], {}
    experts.block_size = block
    for name in ("gate_up_proj", "down_proj"):
        shape = getattr(eager, name).shape
        data, scale, plain[name] = blocks_of(torch.empty(shape), block or (128, 128))
        for key, value in {name: data, name + "_scale_inv": scale if block else scale.float()}.items():
            setattr(experts, key, torch.nn.Parameter(value, requires_grad=False))
    return plain


@pytest.mark.parametrize(("block", "recipe"), [(None, "tensorwise"), ((128, 128), "blockwise"), ((32, 32), "mxfp8")])
@pytest.mark.parametrize("name", ["mixtral", "llama4_text"])
@torch.no_grad()
def test_other_blocks_and_orders_in_transformers_own_experts(name, block, recipe):
    twin, model = (build(name, intermediate_size=128) for _ in range(2))
    model.load_state_dict(twin.state_dict())
    experts_of(twin)[0].load_state_dict(with_fp8_experts(model, block))
    assert g8.hf.enable(model) == 1
    expected = with_rounded_inputs(experts_of(twin)[0].parameters(), recipe, logits, twin)
    assert_matches(logits(model), expected)


@pytest.mark.parametrize(
    ("block", "recipe", "settings"),
    [
        ((128, 128), "blockwise", BLOCKWISE),
        ((32, 32), "mxfp8", BLOCKWISE | {"weight_block_size": [32, 32]}),
        ((1024, 1), "rowwise", SETTINGS["rowwise"]),
    ],
)
@torch.no_grad()
def test_llama4_checkpoints(block, recipe, settings, tmp_path):
    """They stack the experts, as [G, K, N]. FBGEMM's has a scale for each of N."""
    twin = build("llama4_text", intermediate_size=256)
    twin.save_pretrained(tmp_path)

    def quantize(state):
        for key in [key for key in state if key.endswith("_proj")]:
            state[key], scale, twin.get_parameter(key).data = blocks_of(state[key], block)
            if recipe == "rowwise":
                state[key + "_scale"] = (scale.mT if "down" in key else scale).float().contiguous()
            else:
                state[key + "_scale_inv"] = scale

    rewrite(tmp_path, quantize)
    edit_config(tmp_path, quantization_config=settings)
    expected = with_rounded_inputs(experts_of(twin)[0].parameters(), recipe, logits, twin)
    assert_matches(logits(g8.hf.from_pretrained(tmp_path)), expected)

    if recipe == "rowwise":
        own = transformers.integrations.fbgemm_fp8.FbgemmFp8Llama4TextExperts(twin.config)
        saved = safetensors.load_file(tmp_path / "model.safetensors")
        own.load_state_dict({key.split("experts.")[1]: value for key, value in saved.items() if ".experts." in key})
        twin.model.layers[0].feed_forward.experts = own
        assert g8.hf.enable(twin) == 1
        assert_matches(logits(twin), expected)


@torch.no_grad()
def test_fp8_grouped_linear(device):
    model = build(device=device)
    model.extra = linear = transformers.integrations.finegrained_fp8.FP8GroupedLinear(
        128, 384, 3, (128, 128), has_bias=True
    )
    data, scale = quantized(torch.randn(384, 128), "blockwise", is_weight=True)
    w, x = g8.QuantizedTensor(data.view(FP8), scale, "blockwise").to(device), torch.randn(2, 5, 3, 128).to(device)
    linear.weight.data, linear.weight_scale_inv.data, linear.bias.data = (
        w.data,
        w.scale,
        torch.randn(384).to(device) * 9,
    )
    g8.hf.enable(model)
    product = torch.einsum("abgk,gnk->abgn", rounded(x, g8.Recipe("blockwise")), values(w).view(3, 128, 128))
    assert_matches(linear(x), product + linear.bias.view(3, 128))
