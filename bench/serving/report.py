"""Tables and a plot from the record of `python -m bench.serving`."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from ..harness import Record, Report, Rows, heading, host_table, plotting, table
from ..report import main

# Each of ours races the peers whose weights have this format.
RACES = (
    ("rowwise", "rowwise"),
    ("blockwise", "blockwise"),
    ("fast", "rowwise"),
    ("rowwise", "bf16"),
    ("mxfp8", "mxfp8"),
    ("folded", "mxfp8"),
    ("mxfp4", "mxfp4"),
)
_LIBRARIES = {
    "ours": ("grouped-fp8", "#0b5cad"),
    "humming": ("Humming", "#e0a030"),
    "triton": ("vLLM Triton", "#858585"),
    "cutlass": ("vLLM CUTLASS", "#bdbdbd"),
    "deepgemm": ("vLLM DeepGEMM", "#5a9e6f"),
}


def _rows(record: Record) -> Rows:
    columns = {"layer": "{layer}", "tokens": "{tokens}", "routing": "{routing}"}
    return Rows(record["serving"], "us", "{layer}, {tokens}", columns)


def _peers(rows: Rows, weight_format: str) -> list[str]:
    return [name for name in rows.names if name.endswith(f"_{weight_format}") and not name.startswith("ours")]


def _summary(rows: Rows, sizes: list[int]) -> Iterator[list[str]]:
    for (ours, weight_format), routing in product(RACES, rows.distinct("routing")):
        chosen, race = rows.where(routing=routing), (f"ours_{ours}", _peers(rows, weight_format))
        if any(overall := chosen.mean_and_worst(*race)):
            means = (chosen.where(tokens=size).mean_and_worst(*race)[0] for size in sizes)
            yield [ours, weight_format, routing, *means, *overall]


def _parts(record: Record) -> Iterator[str]:
    rows = _rows(record)
    sizes, names = rows.distinct("tokens"), sorted(rows.names, key=lambda name: (not name.startswith("ours"), name))
    yield heading(record)
    if summary := list(_summary(rows, sizes)):
        header = ["ours", "peers", "routing", *map(str, sizes), "all", "worst row"]
        yield table(header, summary, "The best peer's time over ours, by tokens: geometric mean over the layers")
    yield rows.by_contender("Microseconds a layer, in a CUDA graph", lambda row, name: row["us"][name], names)
    if sizes:
        peaks = {row["layer"]: row["megabytes"] for row in rows.where(tokens=max(sizes)).rows}
        lines = ([name, *peak.values()] for name, peak in peaks.items())
        title = f"Peak megabytes at {max(sizes)} tokens, with the result"
        yield table(["layer", *rows.rows[0]["megabytes"]], lines, title)
    yield host_table("Host time for one token, eager", record)
    if profiles := record.get("kernels"):
        steps = ([call, "; ".join(f"`{name}` {us}" for name, us in kernels)] for call, kernels in profiles.items())
        yield table(["call", "kernels"], steps, "Microseconds from the end of each kernel to the end of the next")
    yield rows.left_out()


def _draw_panel(panel: Any, rows: Rows, weight_format: str) -> None:
    for routing, style in zip(rows.distinct("routing"), ("o-", ".--"), strict=False):
        for library, (label, colour) in _LIBRARIES.items():
            ratios = rows.where(routing=routing).speedups(f"{library}_{weight_format}", _peers(rows, weight_format))
            if points := [(row["tokens"], ratio) for ratio, row in ratios]:
                panel.plot(*zip(*points, strict=True), style, color=colour, markersize=4, label=label)
    if not panel.lines:
        panel.text(0.5, 0.5, "no peer", transform=panel.transAxes, ha="center", color="grey")
    panel.set_xscale("log")
    panel.grid(axis="y", linewidth=0.4)


def _plot(record: Record, path: Path) -> None:
    """Each library's speed over the best peer's: solid for the first routing, and dashed for the second."""
    rows = _rows(record)
    if not _peers(rows, "rowwise"):
        return
    layers, sizes, routings = map(rows.distinct, ("layer", "tokens", "routing"))
    styles = ", ".join(f"{name} routing {style}" for name, style in zip(routings, ("solid", "dashed"), strict=False))
    title = f"An FP8 expert layer on {record['gpu']} ({styles}; higher is better)"
    with plotting(path, (max(3.2 * len(layers), 8), 6), title) as figure:
        grid = figure.subplots(2, len(layers), sharex=True, sharey=True, squeeze=False)
        for panels, weight_format in zip(grid, ("rowwise", "blockwise"), strict=True):
            panels[0].set_ylabel(f"{weight_format}\nspeed over the best peer")
            for panel, layer in zip(panels, layers, strict=True):
                _draw_panel(panel, rows.where(layer=layer), weight_format)
        for top, bottom, layer in zip(*grid, layers, strict=True):
            top.set_title(layer)
            bottom.set_xticks(sizes, map(str, sizes))
            bottom.minorticks_off()
            bottom.set_xlabel("tokens")


REPORT = Report(_parts, _plot)

if __name__ == "__main__":
    main()
