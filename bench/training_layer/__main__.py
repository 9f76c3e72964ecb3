"""Races g8.moe, forward and backward, against SonicMoE and compiled BF16, and writes JSON, a report and a plot."""

import argparse
import importlib.util
import json
import os
import re
import sys
import traceback
from collections.abc import Iterator
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import torch

import grouped_fp8 as g8

from ..problems import HERE, require_kernels
from ..report import Results, Row
from . import measure, report
from .contenders import PEERS, RECIPES, Contender, build
from .layers import LAYERS, ROUTINGS, Batch, Layer
from .warm import warm

_LAYER_FORM = "NAME=T,H,I,G,TOP_K"
_DEFAULT_RECIPES = ["rowwise", "cached", "blockwise", "folded"]


def parse_layer(text: str) -> Layer:
    if text in LAYERS:
        return LAYERS[text]
    match = re.fullmatch(r"([\w.-]+)=((?:[1-9]\d*,){4}[1-9]\d*)", text)
    if not match:
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(LAYERS)}, or {_LAYER_FORM}, got {text!r}")
    tokens, hidden, intermediate, experts, top_k = map(int, match[2].split(","))
    if top_k > experts:
        raise argparse.ArgumentTypeError(f"TOP_K must be at most G, got {text!r}")
    return Layer(match[1], tokens, hidden, intermediate, experts, top_k)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.training_layer", description=__doc__)
    add, others = parser.add_argument, f"{', '.join(LAYERS)}; or any other as {_LAYER_FORM}"
    add("--layers", nargs="+", type=parse_layer, default=list(LAYERS.values()), metavar="LAYER", help=others)
    add("--routing", nargs="+", choices=ROUTINGS, default=list(ROUTINGS))
    add(
        "--recipes", nargs="+", choices=RECIPES, help=f"default: {' '.join(_DEFAULT_RECIPES)}; with peers, compiled too"
    )
    add("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    add("--only-ours", dest="peers", action="store_const", const=[], help="no peers: a few seconds a layer")
    add("--profile", action="store_true", help="also list each contender's kernels, with the first routing")
    processes = min(max(len(os.sched_getaffinity(0)) - 2, 1), 14)
    add("--warm-processes", type=int, default=processes, help="that compile the peers first; 0 if that has been done")
    add("--warm-only", action="store_true", help="fill the compilation caches, and time nothing")
    add("--output", type=Path, help="the JSON file (default: bench/results/<GPU>-training-layer.json)")
    arguments = parser.parse_args()
    if arguments.warm_processes < arguments.warm_only:
        parser.error(f"--warm-processes must be at least {arguments.warm_only:d}, got {arguments.warm_processes}")
    if not arguments.peers and not arguments.output:
        parser.error("--only-ours needs --output, so that it does not replace the saved race")
    if "sonic" in arguments.peers and not importlib.util.find_spec("sonicmoe"):
        parser.error("sonic-moe is not installed; see bench/README.md, or pass --peers bf16 or --only-ours")
    arguments.recipes = arguments.recipes or _DEFAULT_RECIPES + (["compiled"] if arguments.peers else [])
    return arguments


def _checked_rows(layer: Layer, names: list[str], routings: list[str]) -> Iterator[Row]:
    """Errors, memory and wall time. A contender that fails or is wrong is left out, with the reason."""
    batch = Batch(layer)
    for routing in routings:
        batch.route(routing)
        expected = batch.expected()
        row: Row = {"layer": layer.name, "routing": routing, "errors": {}, "left_out": {}, "kernel_ms": {}}
        right: dict[str, Contender] = {}
        for name in names:
            try:
                contender = build(name, batch)
                row["errors"][name] = measure.errors(name, contender, expected)
                right[name] = contender
            except Exception as error:
                traceback.print_exc(limit=-4)
                row["left_out"][name] = f"{type(error).__name__}: {error}"
        row["bytes"] = {name: measure.memory(contender) for name, contender in right.items()}
        yield row | {"wall_ms": measure.wall_milliseconds(right)}


def _add_kernel_times(layer: Layer, results: Results, keep_kernels: bool) -> None:
    batch = Batch(layer)
    for place, row in enumerate(row for row in results["steps"] if row["layer"] == layer.name):
        batch.route(row["routing"])
        steps = measure.median_steps({name: build(name, batch) for name in row["wall_ms"]})
        row["kernel_ms"] = {name: measure.total_milliseconds(step) for name, step in steps.items()}
        if keep_kernels and not place:
            results["kernels"] |= {f"{layer.name}, {name}": step for name, step in steps.items()}


def main() -> None:
    arguments = parse_arguments()
    require_kernels()
    names = [*arguments.peers, *arguments.recipes]
    if arguments.warm_only or (arguments.peers and arguments.warm_processes):
        warm(arguments.layers, names, arguments.warm_processes)
    if arguments.warm_only:
        return
    gpu = torch.cuda.get_device_name()
    output = arguments.output or HERE / "results" / f"{gpu.split()[1].lower()}-training-layer.json"
    output.parent.mkdir(parents=True, exist_ok=True)
    packages = ["torch", "sonic-moe", "quack-kernels"] if "sonic" in names else ["torch"]
    versions = {"grouped-fp8": g8.__version__, **{name: metadata.version(name) for name in packages}}
    layers = [asdict(layer) for layer in arguments.layers]
    results: Results = {"gpu": gpu, "versions": versions, "layers": layers, "steps": [], "kernels": {}}

    for layer in arguments.layers:
        for row in _checked_rows(layer, names, arguments.routing):
            results["steps"].append(row)
            output.write_text(json.dumps(results) + "\n")
            print(row["layer"], row["routing"], "wall ms", row["wall_ms"], file=sys.stderr)
    # Last, because a process that has run the profiler launches its kernels more slowly.
    for layer in arguments.layers:
        _add_kernel_times(layer, results, arguments.profile)
        output.write_text(json.dumps(results) + "\n")
    report.write(results, output)
    if failed := {name for row in results["steps"] for name in row["left_out"] if name not in PEERS}:
        sys.exit(f"bench: {', '.join(sorted(failed))} failed or gave a wrong result")


if __name__ == "__main__":
    main()
