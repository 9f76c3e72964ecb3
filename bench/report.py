"""Tables and a plot from a run's results."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

Results = dict[str, Any]
Row = dict[str, Any]

SUITES = ("decode", "sparse", "prefill", "dense")
DEEPGEMM = ("deepgemm", "deepgemm_masked")
PRECISE_PEERS = ("torch_precise", *DEEPGEMM)
FP8_PEERS = (*PRECISE_PEERS, "torch_fast", "mslk")


class Comparison(NamedTuple):
    ours: str
    against: str
    peers: tuple[str, ...]
    suites: tuple[str, ...]


COMPARISONS = (
    Comparison("ours_precise", "best FP8 peer", FP8_PEERS, SUITES[:2]),
    Comparison("ours_precise", "read-only kernel", ("read_only",), SUITES[:2]),
    Comparison("ours_precise", "best precise peer", PRECISE_PEERS, SUITES[2:]),
    Comparison("ours_fast", "best FP8 peer", FP8_PEERS, SUITES[2:]),
    Comparison("ours_precise", "BF16", ("torch_bf16",), SUITES),
    Comparison("ours_blockwise", "DeepGEMM", DEEPGEMM, SUITES),
    Comparison("ours_blockwise", "BF16", ("torch_bf16",), SUITES),
    Comparison("ours_mxfp8", "BF16", ("torch_bf16",), SUITES),
    Comparison("ours_mxfp8", "best MXFP8 peer", ("torchao_mxfp8", "dequantize_bf16"), SUITES),
    Comparison("ours_folded", "best FP8 peer", FP8_PEERS, SUITES[:2]),
    Comparison("ours_folded", "best precise peer", PRECISE_PEERS, SUITES[2:]),
    Comparison("ours_folded_fast", "best FP8 peer", FP8_PEERS, SUITES[2:]),
)


def speedup(row: Row, ours: str, peers: Iterable[str]) -> float | None:
    times = [row["us"][peer] for peer in peers if peer in row["us"]]
    return min(times) / row["us"][ours] if times and ours in row["us"] else None


def label(row: Row) -> str:
    return f"{row['name']}, M = {row['M']}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def _summary_rows(rows: list[Row], routings: list[str]) -> Iterator[list[str]]:
    for ours, against, peers, suites in COMPARISONS:
        for suite in suites:
            cells = []
            for routing in routings:
                chosen = [row for row in rows if (row["suite"], row["routing"]) == (suite, routing)]
                ratios = [(ratio, label(row)) for row in chosen if (ratio := speedup(row, ours, peers))]
                mean = f"{statistics.geometric_mean(ratio for ratio, _ in ratios):.2f}" if ratios else ""
                cells += [mean, "{:.2f} ({})".format(*min(ratios)) if ratios else ""]
            if any(cells):
                yield [ours.removeprefix("ours_"), against, suite, *cells]


def tables(results: Results) -> str:
    parts = [f"{results['gpu']}, " + ", ".join(f"{name} {version}" for name, version in results["versions"].items())]
    if rows := results.get("gemm"):
        names = list(dict.fromkeys(name for row in rows for name in row["us"]))
        times = ([row["suite"], label(row), row["routing"], *(row["us"].get(n, "") for n in names)] for row in rows)
        parts += ["Microseconds a call", table(["suite", "shape", "routing", *names], times)]
        routings = list(dict.fromkeys(row["routing"] for row in rows))
        header = ["ours", "against", "suite", *(cell for routing in routings for cell in (routing, "worst shape"))]
        parts += ["Speed-up, geometric mean", table(header, _summary_rows(rows, routings))]
    if sizes := results.get("bandwidth"):
        kernels = next(iter(sizes.values()))
        rates = ([name, *(f"{s[name]:.2f} ({s[name] / s['copy']:.0%})" for s in sizes.values())] for name in kernels)
        parts += ["TB/s, and the share of a copy's", table(["kernel", *sizes], rates)]
    if host := results.get("host"):
        parts += ["Host time", table(["call", "microseconds"], host.items())]
    return "\n\n".join(parts) + "\n"


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in results["gemm"] if row["routing"] == results["gemm"][0]["routing"]]
    series = {
        "grouped-fp8, precise (default)": (("ours_precise",), "#0b5cad"),
        "grouped-fp8, fast_accum": (("ours_fast",), "#6db3f2"),
        "torch, faster mode": (("torch_precise", "torch_fast"), "#bdbdbd"),
        "MSLK": (("mslk",), "#858585"),
        "DeepGEMM": (DEEPGEMM, "#e0a030"),
    }
    suites = {suite: chosen for suite in SUITES if (chosen := [row for row in rows if row["suite"] == suite])}
    figure = Figure(figsize=(13, 5), layout="constrained")
    widths = [len(chosen) for chosen in suites.values()]
    (panels,) = figure.subplots(1, len(suites), sharey=True, squeeze=False, width_ratios=widths)
    for panel, (suite, chosen) in zip(panels, suites.items(), strict=True):
        for slot, (name, (contenders, colour)) in enumerate(series.items()):
            slowdowns = [speedup(row, "torch_bf16", contenders) for row in chosen]
            places = [index + (slot - 2) * 0.17 for index in range(len(chosen))]
            panel.bar(places, [1 / ratio if ratio else 0 for ratio in slowdowns], 0.17, color=colour, label=name)
        panel.axhline(1, color="black", linewidth=0.6)
        panel.set_xticks(range(len(chosen)), map(label, chosen), rotation=50, ha="right", fontsize=8)
        panel.set_title(suite)
    panels[0].set_ylabel("speed over torch's BF16")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(series), frameon=False)
    figure.suptitle(f"Rowwise FP8 grouped GEMM on {results['gpu']}, {rows[0]['routing']} routing (higher is better)")
    figure.savefig(path, dpi=100)
