"""Races g8.moe against vLLM's expert layers and Humming, and writes JSON, a report and a plot."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict

import torch

from ..harness import Contender, Parser, Row, free_memory, is_installed, new_record, positive, save
from ..problems import ROUTINGS
from .layers import LAYERS, MAIN_LAYERS, PEER_FORMATS, RECIPES, TOKENS, Batch, Field, Weights, our_contenders
from .measure import Heat, host_time, profile
from .report import RACES, REPORT


def parse_arguments() -> argparse.Namespace:
    parser = Parser("bench.serving", __doc__, output="-serving.json")
    parser.add_layers(LAYERS, "G,TOP_K,H,I", "gpt_oss", default=MAIN_LAYERS)
    parser.add_argument("--tokens", nargs="+", type=positive, default=list(TOKENS), help="default: %(default)s")
    parser.add_names("--routing", ROUTINGS)
    parser.add_names("--recipes", RECIPES, default=["rowwise", "blockwise"], help="ours; default: %(default)s")
    parser.add_names("--peers", PEER_FORMATS, default=None, help="their weights' formats; default: those ours race")
    parser.add_only_ours()
    parser.add_flag("--profile", "also time each of our kernels, with the first routing")
    parser.add_argument("--warm-seconds", type=float, default=1800, help="leave out the peers not compiled by then")
    arguments = parser.parse_for_gpu()
    formats = arguments.peers or [theirs for ours, theirs in RACES if ours in arguments.recipes]
    arguments.peers = [] if arguments.only_ours else formats
    for package in ["vllm", "humming"] if arguments.peers else []:
        if not is_installed(package):
            parser.error(f"{package} is not installed; see bench/README.md, or pass --only-ours")
    return arguments


def _rows(weights: Weights, ours: list[Contender], field: Field | None, arguments: argparse.Namespace) -> Iterator[Row]:
    for tokens in arguments.tokens:
        peers, left_out = field(weights.layer, tokens) if field else ([], {})
        heat = Heat(Batch(weights, tokens), ours + peers, left_out)
        for routing in arguments.routing:
            yield {"layer": weights.layer.name, "tokens": tokens, "routing": routing, **heat.run(routing)}
        del heat
        free_memory()


def _profiles(weights: Weights, ours: list[Contender], arguments: argparse.Namespace) -> Iterator[tuple[str, list]]:
    for tokens in arguments.tokens:
        batch = Batch(weights, tokens)
        batch.route(arguments.routing[0])
        for contender in ours:
            yield f"{weights.layer.name}, {tokens}, {contender}", profile(contender, batch)


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    ours = our_contenders(arguments.recipes)
    field: Field | None = None
    if arguments.peers:
        from .peers.warm import warm

        field = warm(arguments.layers, arguments.tokens, arguments.peers, arguments.warm_seconds)
        from .peers.vllm_layers import session
    peers = ["vllm", "humming-kernels"] if field else []
    record = new_record(*peers, layers=[asdict(layer) for layer in arguments.layers], serving=[], host={}, kernels={})

    torch.manual_seed(0)
    for layer in arguments.layers:
        weights = Weights(layer)
        for contender in ours:
            record["host"][f"{layer.name}, {contender}"] = host_time(contender, Batch(weights, 1))
        with session(torch.device("cuda", torch.cuda.current_device())) if field else nullcontext():
            for row in _rows(weights, ours, field, arguments):
                record["serving"].append(row)
                save(record, arguments.output)
                print(row["layer"], row["tokens"], row["routing"], row["us"], file=sys.stderr)
    for layer in arguments.layers if arguments.profile else []:
        record["kernels"].update(_profiles(Weights(layer), ours, arguments))
        save(record, arguments.output)
    print(REPORT.write(record, arguments.output))


if __name__ == "__main__":
    main()
