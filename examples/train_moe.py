"""Trains a small mixture of experts with each recipe and with BF16, and plots the loss curves.

The task is to predict the label that a fixed random network draws for a random input.
"""

import argparse
import json
import statistics
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional

import grouped_fp8 as g8

WIDTH, HIDDEN, CLASSES, EXPERTS, TOP = 128, 256, 32, 8, 2
RECIPES = {
    **{name: g8.Recipe(name) for name in ("tensorwise", "rowwise", "blockwise", "mxfp8")},
    "mxfp8, folded": g8.Recipe("mxfp8", fold=True),
}


class Bf16GroupedLinear(g8.GroupedLinear):
    """The baseline: the same parameters, multiplied by PyTorch one group at a time."""

    def forward(self, x: Tensor, *, sizes: Tensor) -> Tensor:  # type: ignore[override]
        return torch.cat([rows @ weight.T for rows, weight in zip(x.split(sizes.tolist()), self.weight, strict=True)])


class MoeBlock(nn.Module):
    def __init__(self, recipe: g8.Recipe | None) -> None:
        super().__init__()
        linear = g8.GroupedLinear if recipe else Bf16GroupedLinear
        self.norm, self.router = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, EXPERTS)
        self.up = linear(EXPERTS, WIDTH, 2 * HIDDEN, recipe=recipe or "rowwise")
        self.down = linear(EXPERTS, HIDDEN, WIDTH, recipe=recipe or "rowwise")

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        weights, experts = self.router(normed).softmax(-1).topk(TOP)
        order, sizes = experts.flatten().argsort(stable=True), experts.flatten().bincount(minlength=EXPERTS)
        gate, up = self.up(normed[order // TOP], sizes=sizes).chunk(2, -1)
        outputs = self.down(functional.silu(gate) * up, sizes=sizes)
        return x + (outputs[order.argsort()].view(-1, TOP, WIDTH) * weights[..., None]).sum(1)


def train(recipe: g8.Recipe | None, seed: int, steps: int, batch: int, device: str) -> list[float]:
    torch.manual_seed(0)
    inner, outer = torch.randn(WIDTH, 64, device=device) / WIDTH**0.5, torch.randn(64, CLASSES, device=device) / 2
    torch.manual_seed(seed)
    model = nn.Sequential(MoeBlock(recipe), MoeBlock(recipe), nn.Linear(WIDTH, CLASSES)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps, pct_start=0.1)
    losses = []
    for _ in range(steps):
        x = torch.randn(batch, WIDTH, device=device)
        labels = torch.multinomial(((x @ inner).abs().sub(0.8) @ outer).softmax(-1), 1)[:, 0]
        with torch.autocast(device, torch.bfloat16):
            loss = functional.cross_entropy(model(x), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--batch", type=int, default=4096)
    parser.add_argument("--plot", type=Path, default=Path("loss.png"))
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    runs = {f"BF16, seed {seed}": (None, seed) for seed in (1, 2, 3)} | {name: (r, 1) for name, r in RECIPES.items()}
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, window, finals = figure.subplots(), max(1, arguments.steps // 20), {}
    for name, (recipe, seed) in runs.items():
        losses = train(recipe, seed, arguments.steps, arguments.batch, device)
        smoothed = [statistics.mean(losses[max(0, end - window) : end]) for end in range(1, len(losses) + 1)]
        axes.plot(smoothed, label=name, linewidth=1, color=None if recipe else "grey")
        finals[name] = round(smoothed[-1], 4)
    axes.set(xlabel="step", ylabel="cross-entropy", title=f"{g8.backend(device)} backend")
    axes.legend()
    figure.savefig(arguments.plot, dpi=100)
    print(json.dumps(finals, indent=1))


if __name__ == "__main__":
    main()
