"""Tiny random transformers models, against their own eager experts."""

import copy
import json

import pytest
import torch
from cases import relative_error
from reference import FP8, quantized, values
from torch.nn.utils import parametrize

import grouped_fp8 as g8

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

COMMON = {
    "vocab_size": 96,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "initializer_range": 0.1,
    "pad_token_id": 0,
}
TOP_2 = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 96}
DEEPSEEK = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0, "q_lora_rank": 32}
MODELS = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 192},
    "mixtral": TOP_2,
    "deepseek_v3": {**DEEPSEEK, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "kv_lora_rank": 32},
    "gpt_oss": TOP_2,
    "llama4_text": {**TOP_2, "intermediate_size_mlp": 64, "head_dim": 32},
}


def build(name="qwen3_moe", device="cpu", **fields):
    config = transformers.AutoConfig.for_model(name, **COMMON | MODELS[name] | fields)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for key, parameter in model.named_parameters():
        if key.endswith("proj_bias"):
            parameter.data.normal_(std=0.3)
    return model.to(device)


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def logits(model):
    return model(torch.arange(1, 81, device=model.device).view(2, 40)).logits


def assert_close(result, expected):
    """FP8 moves every token a little, and a few a lot: it tips a later router towards another expert."""
    errors = (result - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert 1e-3 < errors.median() < 0.1


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients(device, recipe, name):
    eager = build(name, device, num_hidden_layers=1)  # so that both route alike
    ours = copy.deepcopy(eager)
    assert g8.hf.enable(ours, recipe) == 1
    outputs = logits(ours), logits(eager)
    assert 1e-3 < relative_error(*outputs) < 0.08
    target = torch.randn_like(outputs[0])
    for output in outputs:
        output.backward(target)
    for (key, parameter), original in zip(ours.named_parameters(), eager.parameters(), strict=True):
        assert (parameter.grad is None) == (original.grad is None), key
        assert original.grad is None or relative_error(parameter.grad, original.grad) < 0.13, key


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_freezing(device, recipe, name):
    eager = build(name, device)
    frozen, unfrozen, other = copy.deepcopy(eager), copy.deepcopy(eager), build(name, device)
    assert g8.hf.enable(frozen, recipe, freeze=True) == g8.hf.enable(unfrozen, recipe) == 2
    assert_close(logits(frozen), logits(eager))
    assert relative_error(logits(frozen), logits(unfrozen)) < 1e-5
    large = [tensor for tensor in frozen.bfloat16().state_dict().values() if tensor.ndim == 3 and tensor.numel() > 9000]
    assert [tensor.dtype for tensor in large] == [FP8] * 4
    g8.hf.enable(other, recipe, freeze=True)
    other.bfloat16().load_state_dict(frozen.state_dict())
    assert torch.equal(logits(other), logits(frozen))
    assert frozen.generate(torch.ones(1, 3, dtype=torch.long, device=device), max_new_tokens=2).shape[1] > 3


def change_the_gate(experts):
    experts._apply_gate = lambda hidden: hidden[:, ::2] * hidden[:, 1::2].tanh()


@pytest.mark.parametrize(
    ("name", "fields", "change"),
    [
        ("gpt_oss", {}, lambda experts: setattr(experts, "limit", 0.5)),
        ("gpt_oss", {}, change_the_gate),
        ("mixtral", {"hidden_act": "gelu"}, id),
        ("mixtral", {"hidden_act": "relu"}, id),
        ("llama4_text", {"hidden_act": "tanh"}, id),
    ],
)
def test_other_gates(name, fields, change):
    eager = build(name, **fields)
    for experts in experts_of(eager):
        change(experts)
    ours = copy.deepcopy(eager)
    g8.hf.enable(ours)
    assert_close(logits(ours), logits(eager))


def test_a_rank_that_holds_some_experts(device):
    """Its tensors have fewer experts than the config, and their number marks a remote slot."""
    eager = experts_of(build(device=device))[0]
    ours = copy.deepcopy(eager)
    ours.gate_up_proj, ours.down_proj = (torch.nn.Parameter(w[:2]) for w in (eager.gate_up_proj, eager.down_proj))
    g8.hf.enable(ours)
    x, ids, weights = torch.randn(30, 128), torch.rand(30, 4).topk(2).indices, torch.rand(30, 2)
    x, ids, weights = (each.to(device) for each in (x, ids, weights))
    assert relative_error(ours(x, ids.clamp_max(2), weights), eager(x, ids, weights * (ids < 2))) < 0.08


class LowRank(torch.nn.Module):
    def __init__(self, groups, rows, columns):
        super().__init__()
        self.left = torch.nn.Parameter(torch.randn(groups, rows, 2) / 4)
        self.right = torch.nn.Parameter(torch.randn(groups, 2, columns) / 4)

    def forward(self, weight):
        return weight + self.left @ self.right


def test_an_adapter_added_later_is_used_and_trained():
    eager = build(num_hidden_layers=1)
    ours, adapters = copy.deepcopy(eager), [LowRank(4, 128, 192)]
    adapters.append(copy.deepcopy(adapters[0]))
    g8.hf.enable(ours)
    for model, adapter in zip((ours, eager), adapters, strict=True):
        parametrize.register_parametrization(experts_of(model)[0], "down_proj", adapter)
        logits(model).square().sum().backward()
    assert relative_error(adapters[0].left.grad, adapters[1].left.grad) < 0.13
    with pytest.raises(ValueError, match="merge any adapter"):
        g8.hf.enable(ours, freeze=True)
    assert "gate_up_proj" in experts_of(ours)[0]._parameters


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "llama4_text"])
@torch.no_grad()
def test_compiles_whole(name):
    model = build(name, num_hidden_layers=1)
    g8.hf.enable(model, freeze=True)
    layer = model.model.layers[0]
    block, x = layer.feed_forward if name == "llama4_text" else layer.mlp, torch.randn(1, 9, 128)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x))


def write_checkpoint(model, folder, recipe):
    """As the publishers' own: each expert's gate, up and down quantized apart. Returns its dequantized twin."""
    model.save_pretrained(folder / "fp8")
    model.save_pretrained(folder / "twin")
    twin = safetensors.load_file(folder / "twin" / "model.safetensors")
    state = dict(twin)
    for key in [key for key in twin if key.endswith("_proj.weight")]:
        data, scale = quantized(twin[key], recipe, is_weight=True)
        state |= {key: data.view(FP8), key + "_scale_inv": scale}
        twin[key] = values(g8.QuantizedTensor(state[key], scale, recipe)).float()
    for name, tensors in (("fp8", state), ("twin", twin)):
        safetensors.save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
    method = {"blockwise": ("fp8", [128, 128]), "mxfp8": ("mxfp8", [1, 32])}[recipe]
    settings = {"quant_method": method[0], "weight_block_size": method[1], "modules_to_not_convert": ["lm_head"]}
    config = json.loads((folder / "fp8" / "config.json").read_text())
    (folder / "fp8" / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "twin", experts_implementation="eager")


@pytest.mark.parametrize("recipe", ["blockwise", "mxfp8"])
@pytest.mark.parametrize(("inner", "dtype"), [(96, torch.float32), (128, torch.float32), (192, torch.bfloat16)])
def test_fp8_checkpoints(device, recipe, inner, dtype, tmp_path, monkeypatch):
    original = build(moe_intermediate_size=inner, num_hidden_layers=1)
    experts_of(original)[0].gate_up_proj.data[:, inner:] *= 4  # so that taking the gate's scale for up's shows
    twin = write_checkpoint(original, tmp_path, recipe).to(device)
    # Without a GPU, transformers would dequantize as it loads.
    quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *args, **kwargs: None)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "fp8", dtype=dtype).to(device)
    before = {key: tensor.data_ptr() for key, tensor in model.state_dict().items()}
    assert g8.hf.enable(model, freeze=True) == 1
    assert before == {key: tensor.data_ptr() for key, tensor in model.state_dict().items()}
    assert experts_of(model)[0].gate_up_proj.dtype == model.model.layers[0].self_attn.q_proj.weight.dtype == FP8
    assert_close(logits(model), logits(twin))


@pytest.mark.parametrize("block", [None, (128, 128)])
def test_one_scale_a_matrix_and_power_of_two_blocks(block):
    model = build(moe_intermediate_size=128, num_hidden_layers=1)
    eager, fp8 = copy.deepcopy(experts_of(model)[0]), transformers.integrations.finegrained_fp8
    fp8.replace_with_fp8_linear(model, ["lm_head"], transformers.FineGrainedFP8Config())
    experts = experts_of(model)[0]
    experts.block_size = block
    for name, parts in (("gate_up_proj", 2), ("down_proj", 1)):
        data, scale = torch.randn(4, parts * 128, 128).to(FP8), 2.0 ** torch.randint(-6, -2, (4, parts, 1))
        getattr(eager, name).data = data.float() * scale.repeat_interleave(128, 1)
        for key, value in {name: data, name + "_scale_inv": scale.to(torch.float8_e8m0fnu) if block else scale}.items():
            setattr(experts, key, torch.nn.Parameter(value, requires_grad=False))
    g8.hf.enable(experts)
    inputs = torch.randn(30, 128), torch.rand(30, 4).topk(2).indices, torch.rand(30, 2)
    assert relative_error(experts(*inputs), eager(*inputs)) < 0.06


def test_fp8_grouped_linear(device):
    model = build(device=device, num_hidden_layers=1)
    model.extra = linear = transformers.integrations.finegrained_fp8.FP8GroupedLinear(128, 384, 3, (128, 128))
    w, x = g8.quantize_weight(torch.randn(384, 128, device=device), "blockwise"), torch.randn(2, 5, 3, 128).to(device)
    linear.weight.data, linear.weight_scale_inv.data = w.data, w.scale
    g8.hf.enable(model)
    assert relative_error(linear(x), torch.einsum("abgk,gnk->abgn", x.double(), values(w).view(3, 128, 128))) < 0.04


def test_what_cannot_be_converted_is_named():
    with pytest.raises(ValueError, match="no mixture-of-experts layer in Linear"):
        g8.hf.enable(torch.nn.Linear(2, 2))
    model = build()
    g8.hf.enable(model, freeze=True)
    with pytest.raises(ValueError, match="frozen as"):
        g8.hf.enable(model, "mxfp8")
