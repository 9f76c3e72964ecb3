"""Writes the Markdown report and the plot of a run of `python -m bench.training_layer`. Needs no GPU."""

import argparse
import json
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

from ..report import Results, Row, table
from .contenders import PEERS
from .layers import Layer

_SERIES = {
    "bf16": ("compiled BF16", "#bdbdbd"),
    "rowwise": ("rowwise", "#0b5cad"),
    "cached": ("rowwise, WeightCache", "#6db3f2"),
    "blockwise": ("blockwise", "#5a9e6f"),
    "folded": ("MXFP8, folded", "#e0a030"),
}


def speedup(row: Row, name: str, peer: str) -> float | None:
    times = row["kernel_ms"]
    return times[peer] / times[name] if name in times and peer in times else None


def _summary(results: Results, ours: list[str]) -> Iterator[list[str]]:
    suite_of = {layer["name"]: layer["suite"] for layer in results["layers"]}
    for peer in PEERS:
        for name in ours:
            groups: dict[tuple[str, str], list[tuple[float, str]]] = {}
            for row in results["steps"]:
                if ratio := speedup(row, name, peer):
                    groups.setdefault((suite_of[row["layer"]], row["routing"]), []).append((ratio, row["layer"]))
            for (suite, routing), ratios in groups.items():
                mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
                yield [name, peer, suite, routing, f"{mean:.2f}", "{:.2f} ({})".format(*min(ratios))]


def tables(results: Results) -> str:
    rows, layers = results["steps"], {layer["name"]: Layer(**layer) for layer in results["layers"]}
    names = list(dict.fromkeys(name for row in rows for name in row["wall_ms"]))

    def grid(cell: Callable[[Row, str], str]) -> str:
        cells = ([cell(row, name) if name in row["wall_ms"] else "" for name in names] for row in rows)
        lines = ([row["layer"], row["routing"], *line] for row, line in zip(rows, cells, strict=True))
        return table(["layer", "routing", *names], lines)

    def time(row: Row, name: str) -> str:
        kernel, wall = row["kernel_ms"].get(name), row["wall_ms"][name]
        return f"{kernel:.2f} ({wall:.2f})" if kernel else f"({wall:.2f})"

    def saved(row: Row, name: str) -> str:
        size = row["bytes"][name]["saved"]
        return f"{size / 2**20:.0f} ({size / layers[row['layer']].input_and_preactivation_bytes:.2f}x)"

    def peak(row: Row, name: str) -> str:
        size, bf16 = row["bytes"][name]["peak"], row["bytes"].get("bf16")
        return f"{size / 2**20:.0f}" + (f" ({size / bf16['peak']:.2f}x)" if bf16 else "")

    parts = [f"{results['gpu']}, " + ", ".join(f"{name} {each}" for name, each in results["versions"].items())]
    if summary := list(_summary(results, [name for name in names if name not in PEERS])):
        header = ["ours", "peer", "layers", "routing", "geometric mean", "worst layer"]
        parts += ["The peer's kernel time over ours, forward and backward", table(header, summary)]
    parts += [
        table(["layer", "T", "H", "I", "G", "top-k", "suite"], (list(layer.values()) for layer in results["layers"])),
        "Milliseconds a step: kernel time (wall time)",
        grid(time),
        "MiB kept for backward (over the BF16 bytes of x and the pre-activation). A filled cache is not counted",
        grid(saved),
        "Peak MiB, with the result and the gradients (over compiled BF16's). A filled cache is not counted",
        grid(peak),
        "The largest relative error among the result and the gradients",
        grid(lambda row, name: f"{max(row['errors'][name].values()):.3f}"),
    ]
    if steps := results["kernels"]:
        lines = (
            [call, "; ".join(f"`{name}` {us:.0f}" for name, us in step if us >= 20)] for call, step in steps.items()
        )
        parts += ["Microseconds of each kernel that takes 20 or more, in order", table(["step", "kernels"], lines)]
    left_out = [
        [name, row["layer"], row["routing"], " ".join(reason.replace("|", "/").split())[:200]]
        for row in rows
        for name, reason in row["left_out"].items()
    ]
    if left_out:
        parts += ["Left out", table(["contender", "layer", "routing", "why"], left_out)]
    return "\n\n".join(parts) + "\n"


def plot(results: Results, path: Path) -> None:
    """Speed over SonicMoE: bars for the first routing, and marks for the others."""
    from matplotlib.figure import Figure

    rows, layers = results["steps"], [layer["name"] for layer in results["layers"]]
    routings = list(dict.fromkeys(row["routing"] for row in rows))
    figure = Figure(figsize=(max(1.6 * len(layers), 9), 4.2), layout="constrained")
    axes = figure.subplots()
    for slot, (name, (label, colour)) in enumerate(_SERIES.items()):
        for routing in routings:
            points = {
                layers.index(row["layer"]) + (slot - 2) * 0.17: ratio
                for row in rows
                if row["routing"] == routing and (ratio := speedup(row, name, "sonic"))
            }
            if points and routing == routings[0]:
                axes.bar(list(points), list(points.values()), 0.17, color=colour, label=label)
            else:
                axes.plot(list(points), list(points.values()), "k_", label=None if slot else f"{routing} routing")
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(range(len(layers)), layers)
    axes.set_ylabel("speed over SonicMoE's BF16")
    figure.legend(loc="outside lower center", ncols=len(_SERIES) + 1, frameon=False)
    figure.suptitle(f"An expert layer, forward and backward, on {results['gpu']} (kernel time; higher is better)")
    figure.savefig(path, dpi=100)


def write(results: Results, path: Path) -> None:
    text = tables(results)
    print(text)
    path.with_suffix(".md").write_text(text)
    if any("sonic" in row["kernel_ms"] for row in results["steps"]):
        plot(results, path.with_suffix(".png"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.training_layer.report", description=__doc__)
    parser.add_argument("results", type=Path, help="the run's JSON file")
    source = parser.parse_args().results
    write(json.loads(source.read_bytes()), source)
