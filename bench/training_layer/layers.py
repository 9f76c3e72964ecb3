"""The layers that are raced, their inputs, and the results that every contender must give."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import reference
from ..problems import skewed_loads

ROUTINGS = ("uniform", "skewed")


@dataclass(frozen=True)
class Layer:
    name: str
    tokens: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    suite: str = "other"

    @property
    def input_and_preactivation_bytes(self) -> int:
        """In BF16. It is the least that a BF16 layer can keep for backward, unless it repeats a GEMM."""
        return 2 * self.tokens * (self.hidden + 2 * self.top_k * self.intermediate)


LAYERS = {
    layer.name: layer
    for layer in (
        Layer("qwen3-30b", 16384, 2048, 768, 128, 8, "main"),
        Layer("olmoe", 32768, 2048, 1024, 64, 8, "main"),
        Layer("sonic-7b", 24576, 1536, 256, 128, 8, "main"),
        Layer("mixtral", 8192, 4096, 14336, 8, 2, "main"),
        Layer("deepseek-v3-ep32", 32768, 7168, 2048, 8, 1, "main"),
        Layer("deepseek-v2-lite", 16384, 2048, 1408, 64, 6),
        Layer("gpt-oss-20b", 8192, 2880, 2880, 32, 4),  # its sizes, with SwiGLU and no bias
        Layer("granite-1b", 16384, 1024, 512, 32, 8),
    )
}


class Outcome(NamedTuple):
    """The layer's result, and the gradient of each input. Gate is the first half of `up`."""

    result: Tensor
    x: Tensor
    up: Tensor
    down: Tensor
    scores: Tensor


class Batch:
    """One layer's random BF16 weights, tokens, routing and incoming gradient."""

    def __init__(self, layer: Layer, device: str = "cuda") -> None:
        self.layer = layer
        T, H, inner, G = layer.tokens, layer.hidden, layer.intermediate, layer.experts
        torch.manual_seed(0)
        with torch.device(device):
            self.x, self.dy = reference.random_values(T, H).requires_grad_(), reference.random_values(T, H)
            self.up = reference.random_values(G, 2 * inner, H, std=H**-0.5).requires_grad_()
            self.down = reference.random_values(G, H, inner, std=inner**-0.5).requires_grad_()
            self.scores = torch.rand(T, layer.top_k).div(layer.top_k).requires_grad_()
        self.route("uniform")

    def route(self, routing: str) -> None:
        """Draws new picks. Every run draws the same ones."""
        layer, device = self.layer, self.x.device
        loads = torch.ones(layer.experts)
        if routing == "skewed":
            loads = skewed_loads(layer.experts, 0, torch.Generator().manual_seed(0))
        generator = torch.Generator(device).manual_seed(0)
        self.ids = loads.to(device).expand(layer.tokens, -1).multinomial(layer.top_k, generator=generator)

    def expected(self) -> Outcome:
        # Unbound, so that backward makes each weight's gradient once and not once an expert.
        weights: list[Any] = [self.up.unbind(), self.down.unbind()]
        result = reference.layer_result(self.x, weights[0], weights[1], self.ids, self.scores)
        leaves = self.x, self.up, self.down, self.scores
        return Outcome(result.detach(), *torch.autograd.grad(result, leaves, self.dy.float()))
