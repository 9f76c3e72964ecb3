"""Wrote fixtures/0.1.0, with that release (commit 501b919), torch 2.11 and transformers 5.17."""

import importlib
from pathlib import Path

from release_writing import FAMILIES, RECIPES, TINY, build, enabled, fp8_model, with_logits, write_release

import grouped_fp8 as g8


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


def write_files():
    write_tuning(Path("tuning.json"))
    return {"model_states": model_states(), "whole_models": whole_models()}


if __name__ == "__main__":
    write_release(write_files, RECIPES, ["grouped_fp8", "grouped_fp8.compat", "grouped_fp8.hf"])
