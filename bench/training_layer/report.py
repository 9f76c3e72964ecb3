"""Tables and a plot from the record of `python -m bench.training_layer`."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from operator import attrgetter
from pathlib import Path

from ..harness import Layer, Record, Report, Row, Rows, heading, plotting, table
from .contenders import PEERS

_SERIES = {
    "bf16": ("compiled BF16", "#bdbdbd"),
    "rowwise": ("rowwise", "#0b5cad"),
    "cached": ("rowwise, WeightCache", "#6db3f2"),
    "kept": ("rowwise, keep_weight", "#6a51a3"),
    "blockwise": ("blockwise", "#5a9e6f"),
    "blockwise_kept": ("blockwise, keep_weight", "#1b5e35"),
    "folded": ("MXFP8, folded", "#e0a030"),
}
_BAR_WIDTH = 0.85 / len(_SERIES)


def _rows(record: Record) -> Rows:
    suite_of = {layer["name"]: layer["suite"] for layer in record["layers"]}
    rows = [row | {"suite": suite_of[row["layer"]]} for row in record["steps"]]
    return Rows(rows, "kernel_ms", "{layer}", {"layer": "{layer}", "routing": "{routing}"})


def _summary(rows: Rows) -> Iterator[list[str]]:
    ours = [name for name in rows.names if name not in PEERS]
    for peer, name, suite, routing in product(PEERS, ours, rows.distinct("suite"), rows.distinct("routing")):
        if any(cells := rows.where(suite=suite, routing=routing).mean_and_worst(name, [peer])):
            yield [name, peer, suite, routing, *cells]


def _parts(record: Record) -> Iterator[str]:
    rows, layers = _rows(record), {layer["name"]: Layer(**layer) for layer in record["layers"]}

    def time(row: Row, name: str) -> str:
        kernel, wall = row["kernel_ms"].get(name), row["wall_ms"][name]
        return f"{kernel:.2f} ({wall:.2f})" if kernel else f"({wall:.2f})"

    def saved(row: Row, name: str) -> str:
        size, layer = row["bytes"][name]["saved"], layers[row["layer"]]
        least = 2 * layer.tokens * (layer.hidden + 2 * layer.top_k * layer.intermediate)  # unless a GEMM is repeated
        return f"{size / 2**20:.0f} ({size / least:.2f}x)"

    def peak(row: Row, name: str) -> str:
        size, bf16 = row["bytes"][name]["peak"], row["bytes"].get("bf16")
        return f"{size / 2**20:.0f}" + (f" ({size / bf16['peak']:.2f}x)" if bf16 else "")

    yield heading(record)
    if summary := list(_summary(rows)):
        header = ["ours", "peer", "layers", "routing", "geometric mean", "worst layer"]
        yield table(header, summary, "The peer's kernel time over ours, forward and backward")
    sizes = attrgetter("name", "tokens", "hidden", "intermediate", "experts", "top_k", "suite")
    yield table(["layer", "T", "H", "I", "G", "top-k", "suite"], map(sizes, layers.values()))
    grid, no_cache = replace(rows, times="wall_ms").by_contender, "A filled cache is not counted"
    yield grid("Milliseconds a step: kernel time (wall time)", time)
    yield grid(f"MiB kept for backward (over the BF16 bytes of x and the pre-activation). {no_cache}", saved)
    yield grid(f"Peak MiB, with the result and the gradients (over compiled BF16's). {no_cache}", peak)
    title = "The largest relative error among the result and the gradients"
    yield grid(title, lambda row, name: f"{max(row['errors'][name].values()):.3f}")
    if steps := record["kernels"]:
        lines = ([call, "; ".join(f"`{name}` {us:.0f}" for name, us in steps[call] if us >= 20)] for call in steps)
        yield table(["step", "kernels"], lines, "Microseconds of each kernel that takes 20 or more, in order")
    yield replace(rows, place="{layer}, {routing}").left_out()


def _plot(record: Record, path: Path) -> None:
    """Speed over SonicMoE: bars for the first routing, and marks for the others."""
    rows, layers = _rows(record), [layer["name"] for layer in record["layers"]]
    if "sonic" not in rows.names:
        return
    routings = rows.distinct("routing")
    title = f"An expert layer, forward and backward, on {record['gpu']} (kernel time; higher is better)"
    with plotting(path, (max(1.6 * len(layers), 9), 4.2), title) as figure:
        axes = figure.subplots()
        for (slot, (name, (label, colour))), routing in product(enumerate(_SERIES.items()), routings):
            ratios = rows.where(routing=routing).speedups(name, ["sonic"])
            points = {
                layers.index(row["layer"]) + (slot - (len(_SERIES) - 1) / 2) * _BAR_WIDTH: ratio
                for ratio, row in ratios
            }
            if points and routing == routings[0]:
                axes.bar(list(points), list(points.values()), _BAR_WIDTH, color=colour, label=label)
            else:
                axes.plot(list(points), list(points.values()), "k_", label=None if slot else f"{routing} routing")
        axes.axhline(1, color="black", linewidth=0.6)
        axes.set_xticks(range(len(layers)), layers)
        axes.set_ylabel("speed over SonicMoE's BF16")


REPORT = Report(_parts, _plot)
