"""The results as JSON and as tables."""

import json
import statistics
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import grouped_fp8 as g8

from ..report import table

ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}


def heading(engines: set[str], is_compiled: bool, sglang_attention: str) -> str:
    releases = ", ".join(f"{name} {version(engine)}" for engine, name in ENGINES.items() if engine in engines)
    settings = [
        "Compilation is at each engine's default."
        if is_compiled
        else "Nothing is compiled. Decoding runs in CUDA graphs, and prefill runs eagerly.",
        *([f"SGLang's attention backend is `{sglang_attention}`."] if "sglang" in engines else []),
    ]
    return (
        f"{torch.cuda.get_device_name()}, grouped-fp8 {g8.__version__}, torch {torch.__version__}, {releases}\n\n"
        f"The weights are random, and BF16 outside the experts. {' '.join(settings)}"
    )


def _spread(samples: list[float]) -> str:
    return f"{statistics.median(samples):.0f} ({min(samples):.0f} to {max(samples):.0f})"


def write(results: dict[str, Any], path: Path) -> str:
    speeds, checks, failures = [], [], []
    for race in results["races"]:
        case = [ENGINES[race["engine"]], race["recipe"]]
        if "failure" in race:
            failures.append([*case, race["failure"]])
            continue
        checks.append([*case, race["model"], race["layers"], race["default_experts"], f"{race['correlation']:.4f}"])
        for load, rounds in race["loads"].items():
            speedup = statistics.median(rounds["ours"]) / statistics.median(rounds["default"])
            speeds.append([*case, load, _spread(rounds["default"]), _spread(rounds["ours"]), f"{speedup:.2f}x"])
    parts = [
        results["heading"],
        "Tokens a second: the median of the rounds, and their range",
        table(["engine", "recipe", "load", "its default", "grouped_fp8", "speed-up"], speeds),
        table(["engine", "recipe", "model", "layers", "default experts", "correlation of log-probabilities"], checks),
        *([table(["engine", "recipe", "not measured, because"], failures)] if failures else []),
    ]
    text = "\n\n".join(parts) + "\n"
    path.write_text(json.dumps(results) + "\n")
    path.with_suffix(".md").write_text(text)
    return text
