"""What the releases' generators share. It runs under each of them, so it uses only what 0.1.0 had.

The fixtures stand for users' files, so never write them again. A new release gets a generator and a folder of its own:

    PYTHONPATH=/path/to/the/unpacked/wheel python make_X_Y_Z.py fixtures/X.Y.Z
"""

import json
import os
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


def tensors_and_linears(recipes):
    x, offs = torch.randn(6, 160), torch.tensor([2, 6], dtype=torch.int32)
    tensors, states, modules = {}, {}, {}
    for name, recipe in recipes.items():
        rows, weight = g8.quantize(x, recipe), g8.quantize_weight(torch.randn(2, 4, 160), recipe)
        output = g8.grouped_linear(rows, weight, offs, out_dtype=torch.float32)
        tensors[name] = {"x": rows, "weight": weight, "offs": offs, "output": output, "values": weight.dequantize()}
        for kind in ("trainable", "frozen"):
            module = g8.GroupedLinear(2, 160, 4, bias=True, recipe=recipe)
            module = module.freeze() if kind == "frozen" else module
            call = {"x": x, "offs": offs, "output": module(x, offs)}
            states[f"{name}-{kind}"] = {"recipe": recipe, "state": module.state_dict(), **call}
            modules[f"{name}-{kind}"] = {"module": module, **call}
    return {"tensors": tensors, "linear_states": states, "linear_modules": modules}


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


def write_release(write_files, recipes, modules):
    """Fills the folder that the command line names. `write_files` adds a release's own, and returns more to save."""
    print(f"Writing with {Path(g8.__file__).parent}")
    Path(sys.argv[1]).mkdir()  # fails if this release has its fixtures
    os.chdir(sys.argv[1])  # so that the files hold no absolute path
    torch.manual_seed(0)
    with torch.no_grad():
        saved = tensors_and_linears(recipes) | write_files()
    plan = g8.plan(4096, 2048, 1024, 8, gpu="H100")
    saved["plan"] = {"plan": plan, "fields": dict(vars(plan))}
    for name, content in saved.items():
        torch.save(content, f"{name}.pt")
    Path("surface.json").write_text(json.dumps(surface(modules)) + "\n")
