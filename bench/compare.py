"""Compares two runs of `python -m bench` or `python -m bench.serving` on the same card, before and after a change."""

import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from .gemm.report import PLACE
from .harness import Parser, Record, document, load, table

Key = tuple[str, str, str]  # the contender, the suite and the problem


def _times(record: Record) -> Iterator[tuple[Key, float]]:
    for row in record.get("gemm", []):
        for name, us in row["us"].items():
            yield (name, f"{row['suite']}, {row['routing']}", PLACE.format(**row)), us
    for row in record.get("serving", []):
        for name, us in row["us"].items():
            yield (name, f"T = {row['tokens']}", f"{row['layer']}, {row['routing']}"), us
    for size, rates in record.get("bandwidth", {}).items():
        for kernel, rate in rates.items():
            yield ("us a gigabyte", size, kernel), 1e3 / rate
    for call, us in record.get("host", {}).items():
        yield ("host time", "eager", call), us


def compare(before: Record, after: Record, percent: float) -> str:
    if before["gpu"] != after["gpu"]:
        raise ValueError(f"the runs are from different cards: {before['gpu']} and {after['gpu']}")
    old, new = dict(_times(before)), dict(_times(after))
    ratios = {key: new[key] / old[key] for key in old if key in new}
    if not ratios:
        raise ValueError("the runs have no row in common")
    changed = sorted((key for key in ratios if abs(ratios[key] - 1) > percent / 100), key=lambda key: -ratios[key])
    suites = defaultdict(list)
    for (name, suite, _), ratio in ratios.items():
        suites[name, suite].append(ratio)
    means = (
        [*key, *(f"{summary(values):.3f}" for summary in (statistics.geometric_mean, min, max))]
        for key, values in sorted(suites.items(), key=lambda item: item[0][0])
    )
    rows = ([*key, f"{old[key]:.1f}", f"{new[key]:.1f}", f"{ratios[key]:.3f}"] for key in changed)
    return document(
        f"{len(changed)} of {len(ratios)} rows are more than {percent:g}% apart. Over 1, B is slower.",
        table(["contender", "suite", "problem", "A, us", "B, us", "B / A"], rows),
        table(["contender", "suite", "geometric mean", "best", "worst"], means),
        f"All rows: {statistics.geometric_mean(ratios.values()):.3f}. "
        f"Only in A: {len(old) - len(ratios)}. Only in B: {len(new) - len(ratios)}.",
    )


def main() -> None:
    parser = Parser("bench.compare", __doc__)
    parser.add_argument("A", type=Path, help="the JSON file from before")
    parser.add_argument("B", type=Path, help="the one from after")
    parser.add_argument("--percent", type=float, default=2, help="list rows further apart (default: %(default)s)")
    arguments = parser.parse_args()
    try:
        print(compare(load(arguments.A), load(arguments.B), arguments.percent))
    except ValueError as error:
        sys.exit(f"compare: {error}")


if __name__ == "__main__":
    main()
