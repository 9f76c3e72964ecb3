"""The benchmark's problems and routings."""

import csv
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from grouped_fp8._tools.shapes import Shape
from grouped_fp8._tools.workload import Routing, random_routing, route

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Problem(Shape):
    suite: str


def read_problems(path: Path) -> list[Problem]:
    with path.open(newline="") as file:
        return [
            Problem(row["name"], int(row["G"]), int(row["M"]), int(row["N"]), int(row["K"]), row["suite"])
            for row in csv.DictReader(file)
        ]


@cache
def _real_routings() -> list[Tensor]:
    with (HERE / "routing.csv").open(newline="") as file:
        return [torch.tensor([float(n) for n in row["rows_per_expert"].split()]) for row in csv.DictReader(file)]


def skewed_loads(groups: int, call: int, generator: torch.Generator) -> Tensor:
    """Stretches a real layer's spread of loads over the groups, in a new order."""
    loads = _real_routings()[call % len(_real_routings())].sort().values
    quantiles = ((torch.arange(groups) + 0.5) * len(loads) / groups).long()
    return loads[quantiles][torch.randperm(groups, generator=generator)]


def expert_loads(routing: str, experts: int, call: int, generator: torch.Generator) -> Tensor:
    """How likely a token is to pick each expert, under one of ROUTINGS."""
    return skewed_loads(experts, call, generator) if routing == "skewed" else torch.ones(experts)


def _skewed_routing(shape: Shape, call: int) -> Tensor:
    generator = torch.Generator().manual_seed(call)
    return route(shape, skewed_loads(shape.G, call, generator), generator)


def _hot_routing(shape: Shape, call: int) -> Tensor:
    """Every row goes to one group, which is another in each call."""
    return (torch.arange(shape.G) == call % shape.G) * shape.M


ROUTINGS: dict[str, Routing] = {"uniform": random_routing, "skewed": _skewed_routing}  # those that run unasked
ALL_ROUTINGS = ROUTINGS | {"hot": _hot_routing}
