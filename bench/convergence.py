"""Compares each recipe's training with BF16's, from the same seed and data. Needs no GPU.

An expert layer learns to copy a random one, from noisy targets. The routing is given, so runs from one seed stay close,
and a small difference shows.
"""

import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import mse_loss, silu

import grouped_fp8 as g8

from .harness import Parser, recipes, table

EXPERTS, PICKS, HIDDEN, INNER, TOKENS = 4, 2, 128, 128, 256
LEARNING_RATE, HELD_OUT_BATCHES = 0.004, 16
NOISE = 0.3  # of the targets' own deviation
LIKENESS = 0.8  # the correlation of the first weights with the teacher's, as in fine-tuning
RECIPES = recipes("tensorwise", "rowwise", "blockwise", "mxfp8", "folded")
Layer = Callable[..., Tensor]


class Losses(NamedTuple):
    """Mean squared errors on held-out tokens, over the variance of the teacher's result."""

    as_trained: float
    in_float32: float  # of the same weights, which leaves only what training did to them


def plain_layer(dtype: torch.dtype, x: Tensor, w_up: Tensor, w_down: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
    """Every expert takes every token, and those that were not picked count for nothing."""
    gate, up = (x.to(dtype) @ w_up.to(dtype).mT).chunk(2, -1)
    shares = scores.new_zeros(len(x), EXPERTS).scatter(1, ids, scores)
    return ((silu(gate) * up @ w_down.to(dtype).mT).float() * shares.T[..., None]).sum(0)


def fp8_layer(recipe: g8.Recipe, x: Tensor, *rest: Tensor) -> Tensor:
    return g8.moe(x.bfloat16(), *rest, recipe=recipe).float()


def train(layer: Layer, seed: int, steps: int, device: str) -> Losses:
    generator, exact = torch.Generator().manual_seed(seed), partial(plain_layer, torch.float32)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    def weights() -> list[Tensor]:
        return [normal(EXPERTS, 2 * INNER, HIDDEN) / HIDDEN**0.5, normal(EXPERTS, HIDDEN, INNER) / INNER**0.5]

    def batch() -> tuple[Tensor, Tensor, Tensor]:
        logits, ids = normal(TOKENS, EXPERTS).topk(PICKS)
        return normal(TOKENS, HIDDEN).bfloat16().float(), ids, logits.softmax(1)

    teacher = weights()
    pairs = zip(teacher, weights(), strict=True)
    student = [(LIKENESS * own + (1 - LIKENESS**2) ** 0.5 * other).requires_grad_() for own, other in pairs]
    optimizer = torch.optim.Adam(student, LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in range(steps):
        x, *routing = batch()
        target = exact(x, *teacher, *routing)
        optimizer.zero_grad()
        mse_loss(layer(x, *student, *routing), target + NOISE * target.std() * normal(*target.shape)).backward()
        optimizer.step()
        schedule.step()

    held_out = [batch() for _ in range(HELD_OUT_BATCHES)]

    @torch.no_grad()
    def error(run: Layer) -> float:
        pairs = ((run(x, *student, *routing), exact(x, *teacher, *routing)) for x, *routing in held_out)
        return statistics.mean((mse_loss(found, target) / target.var()).item() for found, target in pairs)

    return Losses(error(layer), error(exact))


def _cell(ours: list[float], bf16: list[float]) -> str:
    ratios = [own / other for own, other in zip(ours, bf16, strict=True)]
    return f"{statistics.mean(ours):.2%} ({min(ratios):.2f}x to {max(ratios):.2f}x)"


def main() -> None:
    parser = Parser("bench.convergence", __doc__)
    parser.add_names("--recipes", RECIPES)
    parser.add_count("--steps", 400, "of each run")
    parser.add_count("--seeds", 3, "runs of each recipe")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    layers: dict[str, Layer] = {"BF16": partial(plain_layer, torch.bfloat16)}
    layers |= {name: partial(fp8_layer, RECIPES[name]) for name in arguments.recipes}
    seeds = range(1, arguments.seeds + 1)
    runs = {name: [train(layers[name], seed, arguments.steps, arguments.device) for seed in seeds] for name in layers}
    by_measure = {name: list(map(list, zip(*losses, strict=True))) for name, losses in runs.items()}
    rows = ([name, *map(_cell, measures, by_measure["BF16"])] for name, measures in by_measure.items())
    title = f"Mean loss (each seed's over BF16's), on the {g8.backend(arguments.device)} backend"
    print(table(["recipe", "as trained", "the same weights in float32"], rows, title))


if __name__ == "__main__":
    main()
