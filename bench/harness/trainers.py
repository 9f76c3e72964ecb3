"""Whole steps of a few Qwen3-30B layers, in a training framework."""

import statistics
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from .arguments import Parser
from .machine import join_ranks
from .timing import Work, wall_seconds

FULL_LAYERS, FULL_VOCABULARY = 48, 151936
SEQUENCE = 4096
_WARM_STEPS = 2
_MAX_GAPS = {"loss": 0.01, "gradient_norm": 0.03}


class Run(NamedTuple):
    tokens_per_second: float
    peak_gib: float
    loss: float  # of the last step
    gradient_norm: float | None = None  # of the first

    def cells(self, baseline_rate: float) -> list[str]:
        rate = self.tokens_per_second
        return [f"{rate:,.0f}", f"{rate / baseline_rate:.2f}x", f"{self.peak_gib:.1f}", f"{self.loss:.4f}"]


def trainer_parser(command: str, description: str | None, output: str, layers: int, others: Collection[str]) -> Parser:
    """`others` are the contenders beside the one that they are checked against."""
    parser = Parser(command, description, output)
    parser.add_count("--layers", layers, f"of the model's {FULL_LAYERS}")
    parser.add_count("--batch", 4, f"sequences of {SEQUENCE} tokens in a micro-batch")
    parser.add_count("--steps", 3, f"that are timed, after {_WARM_STEPS} that are not")
    parser.add_names("--contenders", others)
    return parser


def cut_vocabulary(layers: int) -> int:
    """It is cut with the layers, so that the output projection keeps its share of a step."""
    return round(FULL_VOCABULARY * layers / FULL_LAYERS / 128) * 128


@contextmanager
def one_rank() -> Iterator[Path]:
    """Gives a temporary folder."""
    with tempfile.TemporaryDirectory() as folder:
        join_ranks("nccl", Path(folder))
        yield Path(folder)
        torch.distributed.destroy_process_group()


def time_steps(step: Work, steps: int, tokens: int) -> tuple[float, float]:
    """Tokens a second in the median step, and peak GiB. `step` must end by waiting for the GPU."""
    for _ in range(_WARM_STEPS):
        step()
    if torch.cuda.is_available():  # Megatron's tests run this on the CPU
        torch.cuda.reset_peak_memory_stats()
    seconds = statistics.median(wall_seconds(step) for _ in range(steps))
    return tokens / seconds, torch.cuda.max_memory_allocated() / 2**30


def check_run(runs: dict[str, Run], name: str) -> None:
    """Exits unless the run of that name follows the first run."""
    first = next(iter(runs))
    for field, max_gap in _MAX_GAPS.items():
        found, expected = getattr(runs[name], field), getattr(runs[first], field)
        if expected is not None and not abs(found / expected - 1) < max_gap:
            sys.exit(f"bench: {name}'s {field} is {found}, and {first}'s {expected}")
