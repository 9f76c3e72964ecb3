"""Tokens a second of a vLLM engine, with our backend and with its default one: python -m bench.engine"""

import argparse
import json
import statistics
import sys
import tempfile
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import grouped_fp8 as g8
from grouped_fp8.vllm import BACKEND

from ..problems import HERE, require_kernels
from ..report import table
from .model import SCHEMES, write_config
from .process import LOADS, Engine

_BACKENDS = {"default": "auto", "ours": BACKEND}
_MIN_CORRELATION = 0.98  # of the two engines' log-probabilities


def _spread(samples: list[float]) -> str:
    return f"{statistics.median(samples):.0f} ({min(samples):.0f} to {max(samples):.0f})"


def write(results: dict[str, Any], path: Path) -> str:
    """The results as JSON and, beside that, as tables."""
    rows = []
    for row in results["engine"]:
        speedup = statistics.median(row["ours"]) / statistics.median(row["default"])
        rows.append([row["recipe"], row["load"], _spread(row["default"]), _spread(row["ours"]), f"{speedup:.2f}x"])
    parts = [
        results["heading"],
        "Tokens a second: the median of the rounds, and their range",
        table(["recipe", "load", "vLLM's default", BACKEND, "speed-up"], rows),
        table(["recipe", "vLLM's default experts", "correlation of log-probabilities"], results["checks"]),
    ]
    if layers := results.get("overhead"):
        rows = [
            [row["recipe"], row["tokens"], row["moe"], row["plugin"], f"{row['plugin'] - row['moe']:+.2f}"]
            for row in layers
        ]
        parts += [
            "Microseconds a layer, in a CUDA graph",
            table(["recipe", "tokens", "g8.moe", "plugin", "added"], rows),
        ]
    text = "\n\n".join(parts) + "\n"
    path.write_text(json.dumps(results) + "\n")
    path.with_suffix(".md").write_text(text)
    return text


def _checked(recipe: str, default: Engine, ours: Engine) -> list[str]:
    correlation = statistics.correlation(default.log_probabilities, ours.log_probabilities)
    if not correlation > _MIN_CORRELATION or default.experts == ours.experts:
        sys.exit(
            f"bench: {recipe} log-probabilities of {ours.experts} and {default.experts} correlate {correlation:.4f}; "
            f"two different backends must reach {_MIN_CORRELATION}"
        )
    return [recipe, default.experts, f"{correlation:.4f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--recipes", nargs="+", choices=SCHEMES, default=list(SCHEMES), help="two engines for each")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--compile", action="store_true", help="use vLLM's compilation, which needs its own torch")
    parser.add_argument("--output", type=Path, default=HERE / "results" / "h100-engine.json")
    arguments = parser.parse_args()
    require_kernels()
    heading = (
        f"{torch.cuda.get_device_name()}, grouped-fp8 {g8.__version__}, torch {torch.__version__}, "
        f"vLLM {version('vllm')} {'with' if arguments.compile else 'without'} its compilation\n\n"
        f"{arguments.layers} layers of Qwen3-30B-A3B with random weights. The experts are FP8, and the rest BF16."
    )
    rows = [
        {"recipe": recipe, "load": load, "default": [], "ours": []} for recipe in arguments.recipes for load in LOADS
    ]
    results: dict[str, Any] = {"heading": heading, "engine": rows}
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        engines: dict[str, dict[str, Engine]] = {recipe: {} for recipe in arguments.recipes}
        for recipe, pair in engines.items():
            write_config(root / recipe, arguments.layers, recipe)
            for name, backend in _BACKENDS.items():
                pair[name] = Engine(root / recipe, backend, arguments.compile)
                stack.callback(pair[name].stop)
        from . import overhead  # here, because it imports vLLM, which takes a while

        for pair in engines.values():
            for engine in pair.values():
                engine.wait_until_ready()
        results["checks"] = [_checked(recipe, **pair) for recipe, pair in engines.items()]
        for _ in range(arguments.rounds):
            for row in results["engine"]:
                for name, engine in engines[row["recipe"]].items():
                    row[name].append(round(engine.tokens_per_second(LOADS[row["load"]]), 1))
            write(results, arguments.output)
        results["overhead"] = overhead.measure(arguments.recipes)
    print(write(results, arguments.output))


if __name__ == "__main__":
    main()
