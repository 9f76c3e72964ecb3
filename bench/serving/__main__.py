"""Races g8.moe against vLLM's expert layers and Humming, and writes JSON, a report and a plot."""

import argparse
import gc
import importlib.util
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import partial
from importlib import metadata
from pathlib import Path

import torch

import grouped_fp8 as g8

from ..problems import HERE, require_kernels
from ..report import Results, Row
from . import report
from .layers import LAYERS, PEER_FORMATS, RECIPES, ROUTINGS, TOKENS, Batch, Contender, Layer, Weights, our_contenders
from .measure import Heat, host_time, profile

# The peers that can run on a layer at so many tokens, and why each other one cannot.
Field = Callable[[Layer, int], tuple[list[Contender], dict[str, str]]]

_LAYER_FORM = "NAME=G,TOP_K,H,I"
_MAX_PROCESSES = 14  # each holds a layer and its scratch memory, up to 5 GB of the GPU


def parse_layer(text: str) -> Layer:
    if text in LAYERS:
        return LAYERS[text]
    match = re.fullmatch(r"([\w.-]+)=((?:[1-9]\d*,){3}[1-9]\d*)(,gpt_oss)?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(LAYERS)}, or {_LAYER_FORM}, got {text!r}")
    experts, top_k, hidden, intermediate = map(int, match[2].split(","))
    if top_k > experts:
        raise argparse.ArgumentTypeError(f"TOP_K must be at most G, got {text!r}")
    return Layer(match[1], experts, top_k, hidden, intermediate, "gpt_oss" if match[3] else "swiglu")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.serving", description=__doc__)
    add, others = (
        parser.add_argument,
        f"{', '.join(LAYERS)}; or any other as {_LAYER_FORM}, with ,gpt_oss for that gate",
    )
    add("--layers", nargs="+", type=parse_layer, default=list(LAYERS.values()), metavar="LAYER", help=others)
    add("--tokens", nargs="+", type=int, default=list(TOKENS), help="default: %(default)s")
    add("--routing", nargs="+", choices=ROUTINGS, default=list(ROUTINGS))
    add("--recipes", nargs="+", choices=RECIPES, default=["rowwise", "blockwise"], help="ours; default: %(default)s")
    add("--peers", nargs="+", choices=PEER_FORMATS, help="their weights' formats; default: those that ours race")
    add("--only-ours", action="store_true", help="no peers, for bench.compare")
    add("--profile", action="store_true", help="also time each of our kernels, with the first routing")
    add("--warm-seconds", type=float, default=1800, help="leave out the peers that have not compiled by then")
    add("--output", type=Path, help="the JSON file (default: bench/results/<GPU>-serving.json)")
    arguments = parser.parse_args()
    if min(arguments.tokens) < 1:
        parser.error(f"--tokens must be positive, got {min(arguments.tokens)}")
    if arguments.only_ours and not arguments.output:
        parser.error("--only-ours needs --output, so that it does not replace the saved race")
    arguments.peers = arguments.peers or [theirs for ours, theirs in report.RACES if ours in arguments.recipes]
    return arguments


def _warmed_peers(arguments: argparse.Namespace) -> tuple[Field, Callable[[], AbstractContextManager]]:
    """The peers, and the context that they run in."""
    if arguments.only_ours:
        return lambda *_: ([], {}), nullcontext
    for package in ("vllm", "humming"):
        if not importlib.util.find_spec(package):
            sys.exit(f"bench: {package} is not installed; see bench/README.md, or pass --only-ours")
    from .peers.warm import contenders, warm

    start, processes = time.monotonic(), max(min(len(os.sched_getaffinity(0)) - 2, _MAX_PROCESSES), 1)
    outcomes = warm(arguments.layers, arguments.tokens, arguments.peers, processes, arguments.warm_seconds)
    ran = sum(error is None for error in outcomes.values())
    print(f"{ran} of the peers' {len(outcomes)} first calls ran, in {time.monotonic() - start:.0f} s", file=sys.stderr)
    from .peers.vllm_layers import session

    def field(layer: Layer, tokens: int) -> tuple[list[Contender], dict[str, str]]:
        late = "not compiled within --warm-seconds, or its process died"
        peers = contenders(layer, tokens, arguments.peers)
        errors = {peer: outcomes.get((layer.name, tokens, str(peer)), late) for peer in peers}
        return [peer for peer in errors if not errors[peer]], {str(peer): why for peer, why in errors.items() if why}

    return field, partial(session, torch.device("cuda", torch.cuda.current_device()))


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _rows(weights: Weights, ours: list[Contender], field: Field, arguments: argparse.Namespace) -> Iterator[Row]:
    for tokens in arguments.tokens:
        peers, left_out = field(weights.layer, tokens)
        heat = Heat(Batch(weights, tokens), ours + peers, left_out)
        for routing in arguments.routing:
            yield {"layer": weights.layer.name, "tokens": tokens, "routing": routing, **heat.run(routing)}
        del heat
        _free_memory()


def _profiles(weights: Weights, ours: list[Contender], arguments: argparse.Namespace) -> Iterator[tuple[str, list]]:
    for tokens in arguments.tokens:
        batch = Batch(weights, tokens)
        batch.route(arguments.routing[0])
        for contender in ours:
            yield f"{weights.layer.name}, {tokens}, {contender}", profile(contender, batch)


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    require_kernels()
    gpu, ours = torch.cuda.get_device_name(), our_contenders(arguments.recipes)
    output = arguments.output or HERE / "results" / f"{gpu.split()[1].lower()}-serving.json"
    output.parent.mkdir(parents=True, exist_ok=True)
    field, session = _warmed_peers(arguments)
    packages = ["torch"] if arguments.only_ours else ["torch", "vllm", "humming-kernels"]
    versions = {"grouped-fp8": g8.__version__, **{name: metadata.version(name) for name in packages}}
    layers = [asdict(layer) for layer in arguments.layers]
    results: Results = {"gpu": gpu, "versions": versions, "layers": layers, "serving": [], "host": {}, "kernels": {}}

    def save() -> None:
        draft = output.with_suffix(".draft")
        draft.write_text(json.dumps(results) + "\n")
        draft.replace(output)

    torch.manual_seed(0)
    for layer in arguments.layers:
        weights = Weights(layer)
        for contender in ours:
            results["host"][f"{layer.name}, {contender}"] = host_time(contender, Batch(weights, 1))
        with session():
            for row in _rows(weights, ours, field, arguments):
                results["serving"].append(row)
                save()
                print(row["layer"], row["tokens"], row["routing"], row["us"], file=sys.stderr)
    # Last, because a process that has run the profiler launches its kernels more slowly.
    for layer in arguments.layers if arguments.profile else []:
        results["kernels"].update(_profiles(Weights(layer), ours, arguments))
        save()
    report.write(results, output)


if __name__ == "__main__":
    main()
