"""Wrote fixtures/0.2.0, with that release (commit c622df6), torch 2.11, transformers 5.17, PEFT 0.22, torchtitan 0.2.2.

Stored outputs are float32, whose last bits matter least.
"""

import importlib
import itertools
import json
import tempfile
from pathlib import Path

import peft
import torch
from release_writing import FAMILIES, RECIPES, TINY, TOKENS, build, enabled, fp8_model, with_logits, write_release
from safetensors.torch import load_file, save_file

import grouped_fp8 as g8

RECIPES = RECIPES | {"mxfp4": g8.Recipe("mxfp4"), "mxfp4-floor": g8.Recipe("mxfp4", rounding="floor")}
MODULES = [
    "grouped_fp8",
    *(f"grouped_fp8.{name}" for name in ("compat", "compat.functional", "hf", "vllm", "torchtitan")),
]
WIDE, OBLONG = {"moe_intermediate_size": 128}, {"intermediate_size": 64}
# Each model's family, recipe and config. With no OBLONG, down_proj is square and does not show which way it lies.
FROZEN = {
    **{f"qwen3-{name}": ("qwen3_moe", name, {}) for name in RECIPES if name != "mxfp4-floor"},
    "qwen3-blockwise": ("qwen3_moe", "blockwise", WIDE),
    "qwen3-shared-block": ("qwen3_moe", "blockwise", {"moe_intermediate_size": 96}),
    "qwen3-bfloat16": ("qwen3_moe", "rowwise", {"dtype": "bfloat16"}),
    "qwen3-skipped": ("qwen3_moe", "rowwise", {"num_hidden_layers": 2}),
    "gpt_oss-rowwise": ("gpt_oss", "rowwise", OBLONG),
    "gpt_oss-square": ("gpt_oss", "tensorwise", {}),
    "gpt_oss-mxfp8": ("gpt_oss", "mxfp8", {}),
    "gpt_oss-blockwise": ("gpt_oss", "blockwise", {"intermediate_size": 96}),
    "gpt_oss-mxfp4": ("gpt_oss", "mxfp4", OBLONG),
    "llama4-rowwise": ("llama4_text", "rowwise", {}),
    "llama4-mxfp8": ("llama4_text", "mxfp8", OBLONG),
    "llama4-mxfp4": ("llama4_text", "mxfp4", OBLONG),
}
# Models from FP8 checkpoints, whose gate and up have scales of their own and whose dense layers are FP8 too.
APART = {"apart-tensorwise": ("tensorwise", None), "apart-blockwise": ("blockwise", [128, 128])}
ADAPTED = ["qwen3-rowwise", "qwen3-mxfp4", "gpt_oss-square", "gpt_oss-mxfp4", "llama4-mxfp8", "apart-blockwise"]


def from_fp8_checkpoint(recipe, block):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        build("qwen3_moe").save_pretrained(folder)
        weights, config = Path(folder, "model.safetensors"), Path(folder, "config.json")
        state = {key: value.clone() for key, value in load_file(weights).items()}
        for key in [key for key in state if key.endswith("_proj.weight")]:
            weight = g8.quantize_weight(state[key], recipe)
            state |= {key: weight.data, key + "_scale_inv": weight.scale.contiguous()}
        save_file(state, weights, {"format": "pt"})
        settings = {"quant_method": "fp8", "weight_block_size": block, "modules_to_not_convert": ["lm_head"]}
        config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))
        model = g8.hf.from_pretrained(Path(folder).name)
    assert model.model.layers[0].mlp.experts.fp8_storage.apart
    return model


def frozen_models():
    """Each model, with the arguments that freeze another like it, if `enable` can."""
    for name, (family, recipe, fields) in FROZEN.items():
        options = {"recipe": RECIPES[recipe], "skip": ["model.layers.0"] * (name == "qwen3-skipped")}
        how = {"family": family, "config": TINY | FAMILIES[family] | fields, "options": options}
        yield name, enabled(build(family, **fields), freeze=True, **options), how
    for name, arguments in APART.items():
        yield name, from_fp8_checkpoint(*arguments), {}


def write_models():
    cases = {}
    for name, model, how in frozen_models():
        model.save_pretrained(Path("folders", name))
        state = {key: value.clone() for key, value in model.state_dict().items()}
        loaded = g8.hf.from_pretrained(f"folders/{name}", dtype=torch.float32)
        cases[name] = case = with_logits(loaded, state=state, dtype=model.dtype, **how)
        assert model.dtype != torch.float32 or model(TOKENS).logits.equal(case["logits"]), name
        g8.hf.disable(loaded)
        case["disabled_logits"] = loaded(TOKENS).logits
    return cases


def with_lora(model):
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=2, lora_alpha=1, target_modules=["q_proj"], target_parameters=experts)
    model = peft.get_peft_model(model, config).eval()
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.normal_(std=0.3)
    return model


def write_adapters():
    cases = {}
    for name in ADAPTED:
        model = with_lora(g8.hf.from_pretrained(f"folders/{name}"))
        model.save_pretrained(f"adapters/{name}")
        Path("adapters", name, "README.md").unlink()  # an empty model card
        cases[name] = with_logits(model)
        g8.hf.disable(model)
        cases[name]["merged_logits"] = model.merge_and_unload()(TOKENS).logits
    return cases


def whole_models():
    models = {
        "qwen3": enabled(build("qwen3_moe"), "blockwise"),
        "qwen3-frozen": enabled(build("qwen3_moe"), RECIPES["folded"], freeze=True),
        "qwen3-fp8": fp8_model(),
        "gpt_oss": enabled(build("gpt_oss"), "rowwise"),
        "gpt_oss-frozen": enabled(build("gpt_oss"), "mxfp4", freeze=True),
        "llama4": enabled(build("llama4_text"), "mxfp8"),
        "llama4-frozen": enabled(build("llama4_text"), "tensorwise", freeze=True),
        "loaded-gpt_oss": g8.hf.from_pretrained("folders/gpt_oss-square"),
        "loaded-apart": g8.hf.from_pretrained("folders/apart-blockwise"),
    }
    return {name: with_logits(model, model=model) for name, model in models.items()}


def layers():
    """Modules as a user writes them around `g8.moe`, each with a gate and a cache that has been used."""
    cases, x = {}, torch.randn(8, 32)
    weights, ids = torch.randn(8, 3).softmax(-1).topk(2)
    gates = {"plain": g8.Gate("gelu"), "clamped": g8.Gate(alpha=1.702, limit=0.5, up_bias=1, interleaved=True)}
    for name, gate in gates.items():
        layer = torch.nn.Module()
        layer.up, layer.down = g8.GroupedLinear(3, 32, 64), g8.GroupedLinear(3, 32, 32)
        layer.gate, layer.cache = gate, g8.WeightCache()
        output = g8.moe(x, layer.up.weight, layer.down.weight, ids, weights, activation=gate, cache=layer.cache)
        call = {"x": x, "ids": ids, "weights": weights, "output": output}
        cases[name] = {"layer": layer, "gate": dict(vars(gate)), "keys": list(layer.state_dict()), **call}
    return cases


def write_tuning(path):
    """Every tile of every recipe that has kernels of its own, through the tuner's own writer."""
    core, tuning = (importlib.import_module(f"grouped_fp8.{name}") for name in ("_core", "_planning.tuning"))
    entries, widths = [], itertools.count(1024, 256)
    for gpu, recipe in itertools.product(("H100", "B200"), ("rowwise", "blockwise", "mxfp8", "mxfp4")):
        common = {"gpu": core.named_gpu(gpu).name, "recipe": recipe, "fast_accum": False, "layout": "stacked"}
        common |= {"m": 4096, "n": 1024, "k": 2048, "g": 8}
        for config, tokens in dict(core.candidates(tuning.problem_of(common), core.named_gpu(gpu))).items():
            entries.append(common | {"n": next(widths), "config": config, "tokens": tokens, "us": 50.0})
    tuning.save_entries(path, entries)


def write_files():
    write_tuning(Path("tuning.json"))
    saved = {"models": write_models(), "adapters": write_adapters(), "whole_models": whole_models(), "layers": layers()}
    adapted = with_lora(g8.hf.from_pretrained("folders/apart-tensorwise"))
    return saved | {"peft_model": with_logits(adapted, model=adapted)}


if __name__ == "__main__":
    write_release(write_files, RECIPES, MODULES)
