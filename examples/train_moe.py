"""Trains a small mixture of many experts with each recipe and with BF16, from several seeds, and plots the losses.

The task is to predict the label that a fixed random network draws for a random input.
"""

import argparse
import json
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional

import grouped_fp8 as g8

WIDTH, EXPERT_WIDTH, CLASSES = 256, 128, 32
BALANCE = 0.01  # the weight of the loss that keeps every expert in use
RECIPES = {
    "BF16": None,
    **{name: g8.Recipe(name) for name in ("tensorwise", "rowwise", "blockwise", "mxfp8")},
    "mxfp8, folded": g8.Recipe("mxfp8", fold=True),
}
Curves = dict[str, list[list[float]]]  # each recipe's losses, by seed and step


def bf16_moe(x: Tensor, w_up: Tensor, w_down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The baseline: what g8.moe computes, with PyTorch's BF16 grouped GEMM."""
    sorted_ids, order = ids.flatten().sort(stable=True)
    offs = torch.searchsorted(sorted_ids, torch.arange(len(w_up), device=x.device), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], w_up.bfloat16().mT, offs).chunk(2, -1)
    outputs = torch._grouped_mm(functional.silu(gate) * up, w_down.bfloat16().mT, offs)
    return (outputs[order.argsort()].unflatten(0, ids.shape) * weights[..., None]).sum(1).to(x.dtype)


class MoeBlock(nn.Module):
    def __init__(self, recipe: g8.Recipe | None, experts: int, top: int) -> None:
        super().__init__()
        self.layer, self.top = partial(g8.moe, recipe=recipe) if recipe else bf16_moe, top
        self.norm, self.router = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, experts)
        self.w_up = nn.Parameter(torch.randn(experts, 2 * EXPERT_WIDTH, WIDTH) / WIDTH**0.5)
        self.w_down = nn.Parameter(torch.randn(experts, WIDTH, EXPERT_WIDTH) / EXPERT_WIDTH**0.5)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The new residual stream, and a loss that is least when the router favours no expert."""
        normed = self.norm(x)
        probabilities = self.router(normed).softmax(-1)
        weights, ids = probabilities.topk(self.top)
        weights = weights / weights.sum(1, keepdim=True)
        imbalance = probabilities.mean(0).square().sum() * len(self.w_up)
        return x + self.layer(normed.bfloat16(), self.w_up, self.w_down, ids, weights), imbalance


def train(arguments: argparse.Namespace, run: tuple[str, int]) -> list[float]:
    """A seed gives every recipe the same initial weights and the same batches."""
    (name, seed), device = run, arguments.device
    torch.manual_seed(0)
    inner, outer = torch.randn(WIDTH, 128, device=device) / WIDTH**0.5, torch.randn(128, CLASSES, device=device) / 2
    torch.manual_seed(seed)
    blocks = [MoeBlock(RECIPES[name], arguments.experts, arguments.top) for _ in range(2)]
    head = nn.Linear(WIDTH, CLASSES)
    optimizer = torch.optim.AdamW(nn.ModuleList([*blocks, head]).to(device).parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=arguments.steps, pct_start=0.1)
    losses = []
    for _ in range(arguments.steps):
        x = torch.randn(arguments.batch, WIDTH, device=device)
        scores = (x @ inner).abs().sub(0.8) @ outer
        labels = (scores - torch.empty_like(scores).exponential_().log()).argmax(1)  # a draw from softmax(scores)
        imbalances = []
        for block in blocks:
            x, imbalance = block(x)
            imbalances.append(imbalance)
        loss = functional.cross_entropy(head(x), labels)
        optimizer.zero_grad()
        (loss + BALANCE * sum(imbalances)).backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def plot(curves: Curves, window: int, title: str, path: Path) -> None:
    """Each recipe's mean over the seeds, and its distance from BF16's. The band is the range of BF16's seeds."""
    smooth = {name: torch.tensor(seeds).unfold(1, window, 1).mean(2) for name, seeds in curves.items()}
    baseline = smooth["BF16"].mean(0)
    steps = range(window, window + len(baseline))
    figure = Figure(figsize=(10, 4), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    gaps.fill_between(steps, *(100 * (edge / baseline - 1) for edge in smooth["BF16"].aminmax(dim=0)), color="0.88")
    for name, seeds in smooth.items():
        colour = "black" if name == "BF16" else None
        losses.plot(steps, seeds.mean(0), label=name, linewidth=1, color=colour)
        gaps.plot(steps, 100 * (seeds.mean(0) / baseline - 1), linewidth=1, color=colour)
    losses.set(xlabel="step", ylabel="cross-entropy")
    gaps.set(xlabel="step", ylabel="% above BF16 (grey: its seeds)")
    losses.legend()
    figure.suptitle(title)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    counts = {"steps": 2000, "batch": 2048, "experts": 64, "top": 8, "seeds": 3, "processes": 1}
    for name, default in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--plot", type=Path, default=Path("loss.png"))
    arguments = parser.parse_args()
    for name in counts:
        if getattr(arguments, name) < 1:
            parser.error(f"--{name} must be positive, got {getattr(arguments, name)}")
    if arguments.top > arguments.experts:
        parser.error(f"--top must be at most --experts, got {arguments.top} and {arguments.experts}")

    runs = [(name, seed) for seed in range(1, arguments.seeds + 1) for name in RECIPES]
    curves: Curves = {name: [] for name in RECIPES}
    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn")) as pool:
        each = pool.map if arguments.processes > 1 else map
        for (name, _), losses in zip(runs, each(partial(train, arguments), runs), strict=True):
            curves[name].append(losses)
    window = max(1, arguments.steps // 20)
    title = f"{arguments.experts} experts, {arguments.top} a token; {g8.backend(arguments.device)} backend"
    plot(curves, window, title, arguments.plot)
    finals = {name: [round(statistics.mean(run[-window:]), 4) for run in seeds] for name, seeds in curves.items()}
    print(json.dumps(finals))


if __name__ == "__main__":
    main()
