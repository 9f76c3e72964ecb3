"""Tables from the record of `python -m bench.engine`."""

from collections.abc import Iterator
from statistics import median

from ..harness import Record, Report, Row, table

ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}


def _speeds(rounds: dict[str, list[float]]) -> list[str]:
    default, ours = rounds["default"], rounds["ours"]
    spreads = (f"{median(each):.0f} ({min(each):.0f} to {max(each):.0f})" for each in (default, ours))
    return [*spreads, f"{median(ours) / median(default):.2f}x"]


def _parts(record: Record) -> Iterator[str]:
    yield record["heading"]
    yield "Tokens a second: the median of the rounds, and their range"
    speeds, checks, failures = [], [], []
    for race in record["races"]:
        case = [ENGINES[race["engine"]], race["recipe"]]
        if "failure" in race:
            failures.append([*case, race["failure"]])
            continue
        checks.append([*case, race["model"], race["layers"], race["default_experts"], f"{race['correlation']:.4f}"])
        speeds += [[*case, load, *_speeds(rounds)] for load, rounds in race["loads"].items()]
    yield table(["engine", "recipe", "load", "its default", "grouped_fp8", "speed-up"], speeds)
    yield table(["engine", "recipe", "model", "layers", "default experts", "correlation of log-probabilities"], checks)
    if failures:
        yield table(["engine", "recipe", "not measured, because"], failures)


def overhead_table(rows: list[Row]) -> str:
    cells = ([*row.values(), f"{row['plugin'] - row['moe']:+.2f}"] for row in rows)
    return table(["recipe", "tokens", "g8.moe", "plugin", "added"], cells, "Microseconds a layer, in a CUDA graph")


REPORT = Report(_parts)
