"""Fits the cost model to the sweep's fitted models, and scores it on the held-out ones.

It rewrites csrc/core/sm90/costs.def, and needs no GPU. With --score it only scores the planner as it is built.
"""

import csv
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import grouped_fp8 as g8
from grouped_fp8 import _core
from grouped_fp8._planning.plan import problem_for

from .harness import Parser, table
from .problems import HERE
from .sweep import FITTED, RECIPES, sweep_path

COSTS = HERE.parent / "csrc" / "core" / "sm90" / "costs.def"
_CYCLES_PER_MICROSECOND = 1980
_SHARPNESS = 100  # estimates within about 1% of each other share the choice, which smooths the loss
_LARGE_LOSS_WEIGHT = 20
_TIME_WEIGHT = 0.15  # keeps the estimates near the times, so that they carry to other shapes


@dataclass
class Record:
    name: str
    sizes: tuple[int, int, int, int]  # M, N, K, G
    layout: Any
    recipe: g8.Recipe
    times: dict[tuple[str, int], float]

    @property
    def is_held_out(self) -> bool:
        return self.name.rpartition("-")[0] not in {model.name for model in FITTED}

    def loss(self, gpu: str) -> float:
        """How far the planner's choice is behind the best."""
        plan = g8.plan(*self.sizes, self.recipe, gpu=gpu, layout=self.layout)
        return self.times[plan.name, plan.tokens] / min(self.times.values()) - 1


def read_sweep(path: Path) -> list[Record]:
    records = []
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            cells = (re.split("[/=]", cell) for cell in row["microseconds"].split())
            times = {(config, int(tokens)): float(us) for config, tokens, us in cells}
            sizes = int(row["m"]), int(row["n"]), int(row["k"]), int(row["g"])
            records.append(Record(row["name"], sizes, row["layout"], RECIPES[row["recipe"]], times))
    return records


class Objective:
    """The time lost against the best tile, as a function of the constants."""

    def __init__(self, records: list[Record], names: list[str]) -> None:
        self._gpu, self._names = _core.named_gpu("H100"), names
        self._problems = [problem_for("fit", *each.sizes, each.recipe, each.layout) for each in records]
        times = [
            [each.times[choice] for choice in _core.candidates(problem, self._gpu)]
            for each, problem in zip(records, self._problems, strict=True)
        ]
        self._counts = np.array([len(each) for each in times])
        self._firsts, self._times = np.cumsum(self._counts) - self._counts, np.concatenate(times)
        self._behind = self._above_least(self._times)

    def _above_least(self, values: np.ndarray) -> np.ndarray:
        return values / np.repeat(np.minimum.reduceat(values, self._firsts), self._counts) - 1

    def __call__(self, values: np.ndarray) -> float:
        costs = _core.Costs()
        for name, value in zip(self._names, values, strict=True):
            setattr(costs, name, value)
        estimates = np.array(_core.candidate_cycles(self._problems, self._gpu, costs)) / _CYCLES_PER_MICROSECOND
        shares = np.exp(-_SHARPNESS * self._above_least(estimates))
        losses = shares * (self._behind + _LARGE_LOSS_WEIGHT * self._behind**2)
        lost = np.add.reduceat(losses, self._firsts) / np.add.reduceat(shares, self._firsts)
        error = np.average(np.abs(np.log(estimates / self._times)), weights=1 / (1 + self._behind) ** 2)
        return float(lost.mean() + _TIME_WEIGHT * error)


def fit(records: list[Record], steps: int, prefixes: tuple[str, ...]) -> None:
    """A random descent from the present values of the constants whose names start with one of `prefixes`."""
    text = COSTS.read_text()
    start = {name: float(value) for name, value in re.findall(r"G8_COST\((\w+), ([^)]+)\)", text)}
    start = {name: value for name, value in start.items() if name.startswith(prefixes)}
    objective, random = Objective(records, list(start)), np.random.default_rng(0)
    best = np.array(list(start.values()))
    least = objective(best)
    for _ in range(steps):
        is_moved = random.random(len(best)) < 3 / len(best)
        trial = best * np.exp(is_moved * random.normal(0, random.choice([0.01, 0.05, 0.3]), len(best)))
        if (loss := objective(trial)) < least:
            best, least = trial, loss
    for name, value in zip(start, best, strict=True):
        text = re.sub(rf"G8_COST\({name}, [^)]+\)", f"G8_COST({name}, {float(f'{value:.3g}'):g})", text)
    COSTS.write_text(text)
    print(f"Wrote {COSTS}, at a loss of {least:.4f}. Rebuild, then run this with --score.")


def scores() -> str:
    h100 = read_sweep(sweep_path("H100"))
    sets = (
        ("H100", "fitted", [each for each in h100 if not each.is_held_out]),
        ("H100", "held out", [each for each in h100 if each.is_held_out]),
        ("H100", "unseen", read_sweep(sweep_path("H100", unseen=True))),
        ("H200", "a seventh of both", read_sweep(sweep_path("H200"))),
    )
    rows = []
    for gpu, name, records in sets:
        losses = [[each.loss(gpu) for each in records if each.layout == layout] for layout in ("stacked", "wgrad")]
        problems = len({(each.name, each.sizes) for each in records})
        rows.append([gpu, name, problems, *(f"{np.mean(each):.1%} ({max(each):.1%})" for each in losses)])
    return table(["GPU", "set", "problems", "forward", "weight gradient"], rows)


def main() -> None:
    parser = Parser("bench.fit", __doc__)
    parser.add_flag("--score", "print the mean and worst losses")
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--only", nargs="+", default=[""], metavar="PREFIX", help="fit only the constants named so")
    arguments = parser.parse_args()
    if arguments.score:
        print(scores())
    else:
        fitted = [each for each in read_sweep(sweep_path("H100")) if not each.is_held_out]
        fit(fitted, arguments.steps, tuple(arguments.only))


if __name__ == "__main__":
    main()
