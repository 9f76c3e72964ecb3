"""Checkpoints of a small random Qwen3-MoE."""

import torch
import transformers

import grouped_fp8 as g8

VOCABULARY = 512


def build(expert_seed=0, hidden=256, inner=128, layers=1):
    """Only the experts depend on the seed. They add about as much to the residual stream as the embedding does."""
    sizes = {"hidden_size": hidden, "moe_intermediate_size": inner, "num_experts": 8, "num_experts_per_tok": 4}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128, "vocab_size": VOCABULARY}
    config = transformers.Qwen3MoeConfig(**sizes, num_hidden_layers=layers, norm_topk_prob=True)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    model.get_input_embeddings().weight.normal_()
    torch.manual_seed(expert_seed + 1)
    for name, weight in model.named_parameters():
        if ".experts." in name:
            weight.normal_(std=1.4 / weight.shape[-1] ** 0.5)
    return model


def save(model, folder, recipe=None):
    """With our `save_pretrained` if there is a recipe, and else in BF16."""
    if recipe:
        g8.hf.enable(model, recipe, freeze=True)
    model.save_pretrained(folder)
    return str(folder)
