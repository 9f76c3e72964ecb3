"""Wrote fixtures/, with release 0.1.0 (commit 501b919) on the path, torch 2.11 and transformers 5.17.

The fixtures stand for users' files, so never write them again with later code. A later release gets its own folder:

    PYTHONPATH=/path/to/the/unpacked/wheel python make_fixtures.py FOLDER
"""

import importlib
import json
import sys
from pathlib import Path

import torch
import transformers
from release_surface import surface
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

import grouped_fp8 as g8

RECIPES = {
    **{name: g8.Recipe(name) for name in ("tensorwise", "rowwise", "blockwise", "mxfp8")},
    "fast": g8.Recipe("rowwise", fast_accum=True, wgrad_bf16=True, alignment=64),
    "folded": g8.Recipe("mxfp8", rounding="floor", fold=True),
}
TINY = {"vocab_size": 16, "hidden_size": 32, "num_hidden_layers": 1, "initializer_range": 0.2, "pad_token_id": 0}
TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32, "num_experts_per_tok": 2}
FAMILIES = {
    "qwen3_moe": {"num_experts": 3, "moe_intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 3, "intermediate_size": 32},
    "llama4_text": {"num_local_experts": 3, "intermediate_size": 32, "intermediate_size_mlp": 32},
}
TOKENS = torch.arange(1, 16)[None]


def tensors_and_linears():
    x, offs = torch.randn(6, 160), torch.tensor([2, 6], dtype=torch.int32)
    tensors, states, modules = {}, {}, {}
    for name, recipe in RECIPES.items():
        rows, weight = g8.quantize(x, recipe), g8.quantize_weight(torch.randn(2, 4, 160), recipe)
        output = g8.grouped_linear(rows, weight, offs, out_dtype=torch.float32)
        tensors[name] = {"x": rows, "weight": weight, "offs": offs, "output": output, "values": weight.dequantize()}
        for kind in ("trainable", "frozen"):
            module = g8.GroupedLinear(2, 160, 4, bias=True, recipe=recipe)
            module = module.freeze() if kind == "frozen" else module
            call = {"x": x, "offs": offs, "output": module(x, offs)}
            states[f"{name}-{kind}"] = {"recipe": recipe, "state": module.state_dict(), **call}
            modules[f"{name}-{kind}"] = {"module": module, **call}
    return tensors, states, modules


def build(family, **fields):
    config = transformers.AutoConfig.for_model(family, **TINY | FAMILIES[family] | fields)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    for key, parameter in model.named_parameters():
        if key.endswith(("proj_bias", "gate.weight", "router.weight")):
            parameter.normal_(std=0.3)
    return model


def enabled(model, *arguments, **options):
    g8.hf.enable(model, *arguments, **options)
    return model


def fp8_model():
    """What loading a blockwise checkpoint gives: FP8 experts and FP8 dense layers."""
    model = build("qwen3_moe", moe_intermediate_size=128)
    replace_with_fp8_linear(model, ["lm_head"], transformers.FineGrainedFP8Config())
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.element_size() == 1:
                weight = g8.quantize_weight(0.2 * torch.randn(parameter.shape), "blockwise")
                setattr(module, name, torch.nn.Parameter(weight.data, requires_grad=False))
                setattr(module, name + "_scale_inv", torch.nn.Parameter(weight.scale, requires_grad=False))
    return enabled(model)


def with_logits(model, /, **fields):
    logits = model(TOKENS).logits
    assert logits.isfinite().all()
    return {"tokens": TOKENS, "logits": logits, **fields}


def model_states():
    states = {}
    for family, recipe in (("qwen3_moe", "blockwise"), ("gpt_oss", "mxfp8"), ("llama4_text", "rowwise")):
        model = enabled(build(family), recipe, freeze=True)
        states[family] = with_logits(model, config=TINY | FAMILIES[family], recipe=recipe, state=model.state_dict())
    return states


def whole_models():
    models = {
        "llama4": enabled(build("llama4_text"), "mxfp8"),
        "llama4-frozen": enabled(build("llama4_text"), "tensorwise", freeze=True),
        "qwen3": enabled(build("qwen3_moe"), "blockwise"),
        "qwen3-frozen": enabled(build("qwen3_moe"), "rowwise", freeze=True),
        "qwen3-fp8": fp8_model(),
    }
    return {name: with_logits(model, model=model) for name, model in models.items()}


def write_tuning(path):
    """One entry for each Hopper configuration, through the tuner's own writer."""
    common = {"gpu": "NVIDIA H100 80GB HBM3", "recipe": "rowwise", "fast_accum": False, "layout": "stacked"}
    entries = []
    for index, name in enumerate(g8.configs("H100")):
        sizes = {"m": 4096, "n": 1024 + 256 * index, "k": 2048, "g": 8}
        with g8.override(name):
            entries.append(common | sizes | {"config": name, "tokens": g8.plan(*sizes.values(), gpu="H100").tokens})
    importlib.import_module("grouped_fp8._tuning").save_entries(path, entries)


@torch.no_grad()
def main(folder):
    torch.manual_seed(0)
    saved = dict(zip(("tensors", "linear_states", "linear_modules"), tensors_and_linears(), strict=True))
    saved |= {"model_states": model_states(), "whole_models": whole_models()}
    plan = g8.plan(4096, 2048, 1024, 8, gpu="H100")
    saved["plan"] = {"plan": plan, "fields": dict(vars(plan))}
    for name, content in saved.items():
        torch.save(content, folder / f"{name}.pt")
    write_tuning(folder / "tuning.json")
    (folder / "surface.json").write_text(json.dumps(surface()) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
