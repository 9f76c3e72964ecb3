"""Checkpoints of small random models, for the engines to load."""

import json

import torch
import transformers
from reference import rounded
from safetensors.torch import load_file, save_file

import grouped_fp8 as g8

VOCABULARY = 512
EXPERTS = "model.layers.0.mlp.experts"
PLAIN = [f"model.layers.0.self_attn.{part}_proj" for part in "qkvo"] + ["model.layers.0.mlp.gate", "lm_head"]
FP8_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def build(expert_seed=0, hidden=256, inner=128, layers=1):
    """Only the experts depend on the seed. They add about as much to the residual stream as the embedding does."""
    sizes = {"hidden_size": hidden, "moe_intermediate_size": inner, "num_experts": 8, "num_experts_per_tok": 4}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128, "vocab_size": VOCABULARY}
    config = transformers.Qwen3MoeConfig(**sizes, num_hidden_layers=layers, norm_topk_prob=True)
    return _random_model(config, expert_seed)


def build_gpt_oss(expert_seed=0, hidden=160, inner=96, layers=1):
    """Like the real 2880, its sizes are no multiples of 128."""
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_local_experts": 8, "num_experts_per_tok": 4}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64, "vocab_size": VOCABULARY}
    return _random_model(transformers.GptOssConfig(**sizes, swiglu_limit=7.0, num_hidden_layers=layers), expert_seed)


def build_glm(expert_seed=0, hidden=256, inner=128, layers=1):
    """It has a shared expert, and scales the sum of the routed ones."""
    sizes = {"hidden_size": hidden, "moe_intermediate_size": inner, "n_routed_experts": 8, "num_experts_per_tok": 4}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128, "vocab_size": VOCABULARY}
    routing = {"n_shared_experts": 1, "routed_scaling_factor": 1.5, "first_k_dense_replace": 0}
    return _random_model(transformers.Glm4MoeConfig(**sizes, **routing, num_hidden_layers=layers), expert_seed)


def _random_model(config, expert_seed):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    model.get_input_embeddings().weight.normal_()
    torch.manual_seed(expert_seed + 1)
    for name, weight in model.named_parameters():
        if "experts." in name:  # the shared ones too
            weight.normal_(std=0.5 if "bias" in name else 1.4 / weight.shape[-1] ** 0.5)
    return model


def far_apart(model):
    """Makes one block so small that the model's MXFP8 weights cannot fold."""
    model.get_submodule(EXPERTS).down_proj[3, 5, :32] *= 2**-12
    return model


def rounded_experts(model, recipe, path=EXPERTS):
    """The values of up and down after quantization, each `[G, N, K]`."""
    experts, recipe = model.get_submodule(path), g8.Recipe(recipe) if isinstance(recipe, str) else recipe
    weights = experts.gate_up_proj, experts.down_proj
    return [rounded(weight.mT if model.config.model_type == "gpt_oss" else weight, recipe, True) for weight in weights]


def served(model, recipe):
    """As `rounded_experts`, after the folding that an engine does."""
    return rounded_experts(model, g8.Recipe(recipe, fold=recipe == "mxfp8"))


def save(model, folder, recipe=None, skip=()):
    """With our `save_pretrained` if there is a recipe, and else in BF16."""
    if recipe:
        g8.hf.enable(model, recipe, freeze=True, skip=skip)
    model.save_pretrained(folder, checkpoint_format="compressed-tensors" if recipe == "blockwise" else None)
    return str(folder)


def plain_layers(state):
    is_plain = {name: tensor.dtype == torch.bfloat16 and tensor.ndim == 2 for name, tensor in state.items()}
    return [name.removesuffix(".weight") for name in state if is_plain[name]]


def save_as_fp8(model, folder, **settings):
    """Blockwise, in the format of DeepSeek's and Qwen's checkpoints."""
    save(model, folder, "blockwise")
    state = load_file(folder / "model.safetensors")
    state = {name + "_inv" * name.endswith("weight_scale"): tensor.clone() for name, tensor in state.items()}
    rewrite(folder, state, FP8_BLOCKS | {"ignored_layers": plain_layers(state)} | settings)


def in_float32(model):
    """A quantized model, back in transformers' own code with the values that it was rounded to."""
    g8.hf.disable(model.float())
    model.set_experts_implementation("eager")
    return model.eval()


def rewrite(folder, state, settings):
    save_file(state, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
