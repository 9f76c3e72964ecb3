"""Races g8.moe, forward and backward, against SonicMoE and compiled BF16, and writes JSON, a report and a plot."""

import argparse
import sys
from dataclasses import asdict

from ..harness import Contender, Parser, Record, Row, attempt_each, is_installed, new_record, save, worker_count
from ..problems import ROUTINGS
from . import measure
from .contenders import CONTENDERS, OURS, PEERS, Trainable
from .layers import LAYERS, Batch
from .report import REPORT
from .warm import warm

_DEFAULT_RECIPES = ["rowwise", "cached", "kept", "blockwise", "blockwise_kept", "folded"]


def parse_arguments() -> argparse.Namespace:
    parser = Parser("bench.training_layer", __doc__, output="-training-layer.json")
    parser.add_layers(LAYERS, "T,H,I,G,TOP_K", default=list(LAYERS.values()))
    parser.add_names("--routing", ROUTINGS)
    parser.add_names("--recipes", OURS, default=None, help=f"default: {_DEFAULT_RECIPES}; with peers, compiled too")
    parser.add_names("--peers", PEERS)
    parser.add_only_ours()
    parser.add_flag("--profile", "also list each contender's kernels, with the first routing")
    parser.add_argument("--warm-processes", type=int, default=worker_count(), help="that compile the peers first, or 0")
    parser.add_flag("--warm-only", "fill the compilation caches, and time nothing")
    arguments = parser.parse_for_gpu()
    arguments.peers = [] if arguments.only_ours else arguments.peers
    if arguments.warm_processes < arguments.warm_only:
        parser.error(f"--warm-processes must be at least {arguments.warm_only:d}, got {arguments.warm_processes}")
    if "sonic" in arguments.peers and not is_installed(CONTENDERS["sonic"].module):
        parser.error("sonic-moe is not installed; see bench/README.md, or pass --peers bf16 or --only-ours")
    arguments.recipes = arguments.recipes or _DEFAULT_RECIPES + (["compiled"] if arguments.peers else [])
    return arguments


def _checked_row(batch: Batch, routing: str, names: list[str]) -> Row:
    """Errors, memory and wall time. Any contender that fails or is wrong is left out, so the others' figures stay."""
    batch.route(routing)
    expected = batch.expected()
    row: Row = {"layer": batch.layer.name, "routing": routing, "errors": {}, "left_out": {}, "kernel_ms": {}}

    def checked(contender: Contender[Trainable]) -> Trainable:
        layer = contender.build(batch)
        row["errors"][contender.name] = measure.errors(contender, layer, expected)
        return layer

    built = attempt_each((CONTENDERS[name] for name in names), checked, row["left_out"], ours_raise=False)
    right = {contender.name: layer for contender, layer in built.items()}
    row["bytes"] = {name: measure.memory(layer) for name, layer in right.items()}
    return row | {"wall_ms": measure.wall_milliseconds(right)}


def _add_kernel_times(batch: Batch, record: Record, keep_kernels: bool) -> None:
    for place, row in enumerate(row for row in record["steps"] if row["layer"] == batch.layer.name):
        batch.route(row["routing"])
        steps = measure.median_steps({name: CONTENDERS[name].build(batch) for name in row["wall_ms"]})
        row["kernel_ms"] = {name: measure.total_milliseconds(step) for name, step in steps.items()}
        if keep_kernels and not place:
            record["kernels"] |= {f"{row['layer']}, {name}": step for name, step in steps.items()}


def main() -> None:
    arguments = parse_arguments()
    names = [*arguments.peers, *arguments.recipes]
    if arguments.warm_only or (arguments.peers and arguments.warm_processes):
        warm(arguments.layers, names, arguments.warm_processes)
    if arguments.warm_only:
        return
    peers = ["sonic-moe", "quack-kernels"] if "sonic" in names else []
    record = new_record(*peers, layers=[asdict(layer) for layer in arguments.layers], steps=[], kernels={})

    for layer in arguments.layers:
        batch = Batch(layer)
        for routing in arguments.routing:
            record["steps"].append(row := _checked_row(batch, routing, names))
            save(record, arguments.output)
            print(row["layer"], row["routing"], "wall ms", row["wall_ms"], file=sys.stderr)
        del batch
    for layer in arguments.layers:
        _add_kernel_times(Batch(layer), record, arguments.profile)
        save(record, arguments.output)
    print(REPORT.write(record, arguments.output))
    if failed := {name for row in record["steps"] for name in row["left_out"] if name not in PEERS}:
        sys.exit(f"bench: {', '.join(sorted(failed))} failed or gave a wrong result")


if __name__ == "__main__":
    main()
