"""Writes the Markdown report and the plot of a run of `python -m bench.serving`, beside its JSON. Needs no GPU."""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..report import Results, Row, table

# Each of ours races the peers whose weights have this format.
RACES = (
    ("rowwise", "rowwise"),
    ("blockwise", "blockwise"),
    ("fast", "rowwise"),
    ("rowwise", "bf16"),
    ("mxfp4", "mxfp4"),
)
_COLOURS = {"ours": "#0b5cad", "humming": "#e0a030", "triton": "#858585", "cutlass": "#bdbdbd", "deepgemm": "#5a9e6f"}
_LIBRARIES = {"ours": "grouped-fp8", "humming": "Humming", "triton": "vLLM Triton"}
_LIBRARIES |= {"cutlass": "vLLM CUTLASS", "deepgemm": "vLLM DeepGEMM"}


def _distinct(rows: Iterable[Row], field: str) -> list:
    return list(dict.fromkeys(row[field] for row in rows))


def best_peer(row: Row, weight_format: str) -> float | None:
    times = [us for name, us in row["us"].items() if name.endswith(f"_{weight_format}") and not name.startswith("ours")]
    return min(times, default=None)


def _summary(rows: list[Row]) -> Iterator[list[str]]:
    for ours, weight_format in RACES:
        for routing in _distinct(rows, "routing"):
            ratios = {
                (row["layer"], row["tokens"]): peer / row["us"][f"ours_{ours}"]
                for row in rows
                if row["routing"] == routing and f"ours_{ours}" in row["us"] and (peer := best_peer(row, weight_format))
            }
            if ratios:
                by_size = [[ratios[key] for key in ratios if key[1] == size] for size in _distinct(rows, "tokens")]
                means = [
                    f"{statistics.geometric_mean(each):.2f}" if each else "" for each in [*by_size, ratios.values()]
                ]
                worst = min(ratios, key=ratios.__getitem__)
                yield [ours, weight_format, routing, *means, f"{ratios[worst]:.2f} ({worst[0]}, {worst[1]})"]


def _left_out(rows: list[Row]) -> list[list[str]]:
    places: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for row in rows:
        for name, reason in row["left_out"].items():
            places[name, " ".join(reason.replace("|", "/").split())[:160]][f"{row['layer']} at {row['tokens']}"] = None
    return [[name, ", ".join(where), reason] for (name, reason), where in places.items()]


def tables(results: Results) -> str:
    rows, versions = results["serving"], ", ".join(f"{name} {each}" for name, each in results["versions"].items())
    parts = [f"{results['gpu']}, {versions}"]
    if summary := list(_summary(rows)):
        header = ["ours", "peers", "routing", *map(str, _distinct(rows, "tokens")), "all", "worst row"]
        parts += ["The best peer's time over ours, by tokens: geometric mean over the layers", table(header, summary)]
    names = sorted({name for row in rows for name in row["us"]}, key=lambda name: (not name.startswith("ours"), name))
    times = (
        [row["layer"], row["tokens"], row["routing"], *(row["us"].get(name, "") for name in names)] for row in rows
    )
    parts += ["Microseconds a layer, in a CUDA graph", table(["layer", "tokens", "routing", *names], times)]
    if rows:
        largest = max(_distinct(rows, "tokens"))
        peaks = {row["layer"]: row["megabytes"] for row in rows if row["tokens"] == largest}
        memory = table(["layer", *rows[0]["megabytes"]], ([name, *peak.values()] for name, peak in peaks.items()))
        parts += [f"Peak megabytes at {largest} tokens, with the result", memory]
    if host := results.get("host"):
        parts += ["Host time for one token, eager", table(["call", "microseconds"], host.items())]
    if profiles := results.get("kernels"):
        steps = ([call, "; ".join(f"`{name}` {us}" for name, us in kernels)] for call, kernels in profiles.items())
        parts += ["Microseconds from the end of each kernel to the end of the next", table(["call", "kernels"], steps)]
    if left_out := _left_out(rows):
        parts += ["Peers that were left out", table(["peer", "where", "why"], left_out)]
    return "\n\n".join(parts) + "\n"


def plot(results: Results, path: Path) -> None:
    """Each library's speed over the best peer's: solid for the first routing, and dashed for the second."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    rows = results["serving"]
    layers, sizes, routings = (_distinct(rows, field) for field in ("layer", "tokens", "routing"))
    figure = Figure(figsize=(max(3.2 * len(layers), 8), 6), layout="constrained")
    lines: dict[str, Line2D] = {}
    grid = figure.subplots(2, len(layers), sharex=True, sharey=True, squeeze=False)
    for panels, weight_format in zip(grid, ("rowwise", "blockwise"), strict=True):
        panels[0].set_ylabel(f"{weight_format}\nspeed over the best peer")
        for panel, layer in zip(panels, layers, strict=True):
            for routing, style in zip(routings, ("o-", ".--"), strict=False):
                chosen = [row for row in rows if (row["layer"], row["routing"]) == (layer, routing)]
                for library, colour in _COLOURS.items():
                    name = f"{library}_{weight_format}"
                    points = [
                        (row["tokens"], peer / row["us"][name])
                        for row in chosen
                        if name in row["us"] and (peer := best_peer(row, weight_format))
                    ]
                    if points:
                        (line,) = panel.plot(*zip(*points, strict=True), style, color=colour, markersize=4)
                        lines.setdefault(_LIBRARIES[library], line)
            if not panel.lines:
                panel.text(0.5, 0.5, "no peer", transform=panel.transAxes, ha="center", color="grey")
            panel.set_xscale("log")
            panel.grid(axis="y", linewidth=0.4)
    for top, bottom, layer in zip(*grid, layers, strict=True):
        top.set_title(layer)
        bottom.set_xticks(sizes, map(str, sizes))
        bottom.minorticks_off()
        bottom.set_xlabel("tokens")
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=len(lines), frameon=False)
    styles = ", ".join(f"{name} routing {style}" for name, style in zip(routings, ("solid", "dashed"), strict=False))
    figure.suptitle(f"An FP8 expert layer on {results['gpu']} ({styles}; higher is better)")
    figure.savefig(path, dpi=100)


def write(results: Results, path: Path) -> None:
    text = tables(results)
    print(text)
    path.with_suffix(".md").write_text(text)
    if any(best_peer(row, "rowwise") for row in results["serving"]):
        plot(results, path.with_suffix(".png"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.serving.report", description=__doc__)
    parser.add_argument("results", type=Path, help="the run's JSON file")
    source = parser.parse_args().results
    write(json.loads(source.read_bytes()), source)
