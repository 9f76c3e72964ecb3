"""The layers that are raced, their inputs, and the results that every contender must give."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import reference
from ..harness import Layer
from ..problems import expert_loads

_LAYERS = (
    Layer("qwen3-30b", 128, 8, 2048, 768, tokens=16384, suite="main"),
    Layer("olmoe", 64, 8, 2048, 1024, tokens=32768, suite="main"),
    Layer("sonic-7b", 128, 8, 1536, 256, tokens=24576, suite="main"),
    Layer("mixtral", 8, 2, 4096, 14336, tokens=8192, suite="main"),
    Layer("deepseek-v3-ep32", 8, 1, 7168, 2048, tokens=32768, suite="main"),
    Layer("deepseek-v2-lite", 64, 6, 2048, 1408, tokens=16384),
    Layer("gpt-oss-20b", 32, 4, 2880, 2880, tokens=8192),  # its sizes, with SwiGLU and no bias
    Layer("fine-grained", 256, 8, 2048, 512, tokens=16384),
    Layer("granite-1b", 32, 8, 1024, 512, tokens=16384),
)
LAYERS = {layer.name: layer for layer in _LAYERS}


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
            self.up, self.down = (weight.requires_grad_() for weight in reference.random_weights(G, H, inner))
            self.scores = torch.rand(T, layer.top_k).div(layer.top_k).requires_grad_()
        self.route("uniform")

    def route(self, routing: str) -> None:
        """Draws new picks. Every run draws the same ones."""
        layer, device = self.layer, self.x.device
        loads = expert_loads(routing, layer.experts, 0, torch.Generator().manual_seed(0))
        generator = torch.Generator(device).manual_seed(0)
        self.ids = loads.to(device).expand(layer.tokens, -1).multinomial(layer.top_k, generator=generator)

    def expected(self) -> Outcome:
        # Unbound, so that backward makes each weight's gradient once and not once an expert.
        weights: list[Any] = [self.up.unbind(), self.down.unbind()]
        result = reference.layer_result(self.x, weights[0], weights[1], self.ids, self.scores)
        leaves = self.x, self.up, self.down, self.scores
        return Outcome(result.detach(), *torch.autograd.grad(result, leaves, self.dy.float()))
