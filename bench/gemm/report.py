"""Tables and a plot from the record of `python -m bench`."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..harness import Record, Report, Rows, heading, host_table, plotting, table

PLACE = "{name}, M = {M}"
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


def _rows(record: Record) -> Rows:
    return Rows(record["gemm"], "us", PLACE, {"suite": "{suite}", "shape": PLACE, "routing": "{routing}"})


def _summary(rows: Rows, routings: list[str]) -> Iterator[list[str]]:
    for ours, against, peers, suites in COMPARISONS:
        for suite in suites:
            cells = [c for each in routings for c in rows.where(suite=suite, routing=each).mean_and_worst(ours, peers)]
            if any(cells):
                yield [ours.removeprefix("ours_"), against, suite, *cells]


def _parts(record: Record) -> Iterator[str]:
    rows = _rows(record)
    yield heading(record)
    if routings := rows.distinct("routing"):
        yield rows.by_contender("Microseconds a call", lambda row, name: row["us"][name])
        header = ["ours", "against", "suite", *(cell for routing in routings for cell in (routing, "worst shape"))]
        yield table(header, _summary(rows, routings), "Speed-up, geometric mean")
    if sizes := record.get("bandwidth"):
        kernels = next(iter(sizes.values()))
        rates = ([name, *(f"{s[name]:.2f} ({s[name] / s['copy']:.0%})" for s in sizes.values())] for name in kernels)
        yield table(["kernel", *sizes], rates, "TB/s, and the share of a copy's")
    yield host_table("Host time", record)


def _plot(record: Record, path: Path) -> None:
    if "torch_bf16" not in _rows(record).names:
        return
    routing = record["gemm"][0]["routing"]
    series = {
        "grouped-fp8, precise (default)": (("ours_precise",), "#0b5cad"),
        "grouped-fp8, fast_accum": (("ours_fast",), "#6db3f2"),
        "torch, faster mode": (("torch_precise", "torch_fast"), "#bdbdbd"),
        "MSLK": (("mslk",), "#858585"),
        "DeepGEMM": (DEEPGEMM, "#e0a030"),
    }
    suites = {suite: rows for suite in SUITES if (rows := _rows(record).where(suite=suite, routing=routing)).rows}
    title = f"Rowwise FP8 grouped GEMM on {record['gpu']}, {routing} routing (higher is better)"
    with plotting(path, (13, 5), title) as figure:
        widths = [len(rows.rows) for rows in suites.values()]
        (panels,) = figure.subplots(1, len(suites), sharey=True, squeeze=False, width_ratios=widths)
        for panel, (suite, rows) in zip(panels, suites.items(), strict=True):
            for slot, (name, (contenders, colour)) in enumerate(series.items()):
                ratios = list(rows.speedups("torch_bf16", contenders))
                places = [rows.rows.index(row) + (slot - 2) * 0.17 for _, row in ratios]
                panel.bar(places, [1 / ratio for ratio, _ in ratios], 0.17, color=colour, label=name if ratios else "")
            panel.axhline(1, color="black", linewidth=0.6)
            labels = [PLACE.format(**row) for row in rows.rows]
            panel.set_xticks(range(len(labels)), labels, rotation=50, ha="right", fontsize=8)
            panel.set_title(suite)
        panels[0].set_ylabel("speed over torch's BF16")


REPORT = Report(_parts, _plot)
