"""Tiny random transformers models, and their own eager code as a reference that rounds where FP8 does."""

import copy
import json
from pathlib import Path

import pytest
import torch
from layers import gates_into_blocks
from reference import FP8, quantized, rounded, values
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import grouped_fp8 as g8

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

EXPORTED = Path(__file__).with_name("checkpoints")
COMMON = {
    "vocab_size": 96,
    "hidden_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "initializer_range": 0.1,
    "pad_token_id": 0,
}
MATRICES = ("_proj.weight", "w1.weight", "w2.weight", "w3.weight")
TOP_2 = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 96}
DEEPSEEK = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0, "q_lora_rank": 32}
MODELS = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 192},
    "mixtral": TOP_2 | {"intermediate_size": 128},
    "deepseek_v3": {**DEEPSEEK, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "kv_lora_rank": 32},
    "granitemoe": TOP_2,
    "gpt_oss": TOP_2,
    "llama4_text": {**TOP_2, "intermediate_size_mlp": 64, "head_dim": 32},
}


def build(name="qwen3_moe", device="cpu", **fields):
    config = transformers.AutoConfig.for_model(name, **COMMON | MODELS[name] | fields)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for key, parameter in model.named_parameters():
        if key.endswith(("proj_bias", "proj.bias", "gate.weight", "router.weight")):
            parameter.data.normal_(std=0.3)
    return model.to(device).eval()


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def frozen(model, recipe="rowwise"):
    model = copy.deepcopy(model)
    g8.hf.enable(model, recipe, freeze=True)
    return model


def files_of(folder):
    return {key: each for path in folder.glob("*.safetensors") for key, each in safetensors.load_file(path).items()}


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def logits(model):
    return model(torch.arange(1, 81, device=model.get_input_embeddings().weight.device).view(2, 40) % 60).logits


def routed(hidden=128, groups=4, tokens=30, device="cpu"):
    inputs = torch.randn(tokens, hidden), torch.rand(tokens, groups).topk(2).indices, torch.rand(tokens, 2)
    return [each.to(device) for each in inputs]


def is_transposed(experts):
    return getattr(experts, "is_transposed", type(experts).__name__ == "Llama4TextExperts")


def weights_of(experts):
    return [getattr(experts, name) for name in ("gate_up_proj", "up_proj", "down_proj") if hasattr(experts, name)]


def stored_bytes(module):
    return sum(tensor.numel() * tensor.element_size() for tensor in (*module.parameters(), *module.buffers()))


class _RoundedInputs(TorchFunctionMode):
    def __init__(self, weights, recipe, maxima, fuses_gate):
        super().__init__()
        self.recipe, self.maxima, self.last_width = recipe, maxima, 0
        self.experts = {weight.untyped_storage().data_ptr() for weight in weights if weight.ndim == 3 and fuses_gate}
        self.seen = {weight.untyped_storage().data_ptr(): 0.0 for weight in weights}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_product = function in (functional.linear, torch.bmm, torch.mm, torch.matmul, torch.Tensor.matmul)
        if is_product and (weight := args[1].untyped_storage().data_ptr()) in self.seen and args[0].numel():
            rows = args[0].reshape(-1, args[0].shape[-1])
            self.seen[weight] = max(self.seen[weight], rows.abs().max().item())
            rows = torch.cat([rows, torch.full_like(rows[:1], self.maxima.get(weight, 0.0))])
            is_gated = weight in self.experts and self.last_width == 2 * rows.shape[1]
            if is_gated and gates_into_blocks(self.recipe, "swiglu", rows.device):
                rows = rounded(rows.bfloat16(), g8.Recipe("blockwise"))
            else:
                rows = rounded(rows, self.recipe)
            result = function(rows[:-1].view(args[0].shape).to(args[0].dtype), *args[1:], **kwargs or {})
            self.last_width = result.shape[-1] * (weight in self.experts)
            return result
        return function(*args, **kwargs or {})


@torch.no_grad()
def with_rounded_inputs(weights, recipe, function, *arguments, fuses_gate=True):
    """Calls `function`, quantizing whatever it multiplies by one of `weights` or by a view of one.

    `fuses_gate` says that any gate is one that the kernels compute, whose result may be in blocks.
    """
    weights, recipe, maxima = list(weights), g8.Recipe(recipe) if isinstance(recipe, str) else recipe, {}
    # A tensorwise scale spans all experts' rows, so each pass learns that of one more projection.
    for _ in range(3 if recipe.name == "tensorwise" else 1):
        with _RoundedInputs(weights, recipe, maxima, fuses_gate) as mode:
            result, maxima = function(*arguments), mode.seen
    return result


@torch.no_grad()
def round_weights(experts, recipe):
    recipe = g8.Recipe(recipe) if isinstance(recipe, str) else recipe
    for weight in weights_of(experts):
        weight = weight.mT if is_transposed(experts) else weight
        weight.copy_(rounded(weight, recipe, is_weight=True))
    return weights_of(experts)


@torch.no_grad()
def reference_logits(model, recipe, layers=None, fuses_gate=True):
    """The unconverted model's logits, with the operands of its experts' products rounded."""
    twin = copy.deepcopy(model)
    chosen = [each for index, each in enumerate(experts_of(twin)) if layers is None or index in layers]
    weights = [weight for experts in chosen for weight in round_weights(experts, recipe)]
    return with_rounded_inputs(weights, recipe, logits, twin, fuses_gate=fuses_gate)


def assert_matches(result, expected):
    """A last bit can tip one FP8 rounding and so move a single token. A GPU's coarser sums tip more of them."""
    errors = (result.detach() - expected).flatten(0, -2).norm(dim=-1) / expected.flatten(0, -2).norm(dim=-1)
    assert errors.median() < (0.03 if result.is_cuda else 1e-3), errors.median()
    assert errors.quantile(0.8) < (0.1 if result.is_cuda else 0.02), errors.max()


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def rewrite(folder, change):
    state = {key: value.clone() for key, value in safetensors.load_file(folder / "model.safetensors").items()}
    change(state)
    safetensors.save_file(state, folder / "model.safetensors", {"format": "pt"})


def write_checkpoint(model, folder, recipe, settings, suffix="_scale_inv", keep=lambda key: False):
    """As publishers do, with each matrix quantized apart. Returns the dequantized twin and its FP8 weights."""
    for name in ("fp8", "twin"):
        model.save_pretrained(folder / name)
    twin = safetensors.load_file(folder / "twin" / "model.safetensors")
    state = dict(twin)
    for key in [key for key in twin if key.endswith(MATRICES) and not keep(key)]:
        data, scale = quantized(twin[key], recipe, is_weight=True)
        twin[key] = values(g8.QuantizedTensor(data.view(FP8), scale, recipe)).float()
        state |= {key: data.view(FP8), key + suffix: scale[:, None] if recipe == "rowwise" else scale}
    for name, tensors in (("fp8", state), ("twin", twin)):
        safetensors.save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
    edit_config(folder / "fp8", quantization_config=settings | {"modules_to_not_convert": ["lm_head"]})
    return load_eager(folder / "twin")


def load_eager(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager", **options)


@torch.no_grad()
def checkpoint_logits(twin, recipe, keep=lambda key: False, fuses_gate=True):
    """With the inputs of every projection rounded, as in a checkpoint whose dense layers are FP8 too."""
    ends = ("_proj", "_proj.weight")
    weights = [weight for key, weight in twin.named_parameters() if key.endswith(ends) and not keep(key)]
    return with_rounded_inputs(weights, recipe, logits, twin, fuses_gate=fuses_gate)


BLOCKWISE = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def load_natively(folder, monkeypatch, **options):
    """Into transformers' own FP8 modules. Without a GPU, it would dequantize as it loads."""
    quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *args, **kwargs: None)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
