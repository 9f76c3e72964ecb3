"""The layers that are raced, their weights and inputs, and our own contenders."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

import grouped_fp8 as g8

from .. import reference
from ..harness import LAYER_ERROR, MXFP4_LAYER_ERROR, Contender, Layer, recipes
from ..problems import expert_loads

TOKENS = (1, 4, 16, 128, 1024, 8192)
ACTIVATIONS = {"swiglu": reference.swiglu, "gpt_oss": reference.gpt_oss}
RECIPES = recipes("rowwise", "blockwise", "fast", "tensorwise", "mxfp8", "folded", "mxfp4")
PEER_FORMATS = ("rowwise", "blockwise", "bf16", "mxfp8", "mxfp4")

Forward = Callable[[Tensor, Tensor, Tensor], Tensor]  # x, expert ids and routing weights, to the layer's result
# The peers that can run on a layer at so many tokens, and why each other one cannot.
Field = Callable[[Layer, int], tuple[list[Contender], dict[str, str]]]

MAIN_LAYERS = (
    Layer("qwen3-30b", 128, 8, 2048, 768),
    Layer("deepseek-v3-tp8", 256, 8, 7168, 256),
    Layer("mixtral-tp2", 8, 2, 4096, 7168),
    Layer("gpt-oss-20b", 32, 4, 2880, 2880, "gpt_oss"),
)
LAYERS = {layer.name: layer for layer in (*MAIN_LAYERS, Layer("minimax-m3-tp8", 128, 4, 6144, 384))}


class Weights:
    """One layer's random BF16 weights, and the forms that contenders make of them."""

    def __init__(self, layer: Layer, device: str = "cuda") -> None:
        self.layer, self.device = layer, torch.device(device)
        self._quantized: dict[str, list[g8.QuantizedTensor]] = {}
        self.peer_forms: dict[str, Any] = {}  # kept here, so that they are freed with the layer

    @cached_property
    def plain(self) -> list[Tensor]:
        """Up and down."""
        with self.device:
            return reference.random_weights(self.layer.experts, self.layer.hidden, self.layer.intermediate)

    def quantized(self, recipe: str) -> list[g8.QuantizedTensor]:
        """`recipe` is a recipe's name, or "folded"."""
        if recipe not in self._quantized:
            quantized = (g8.quantize_weight(weight, RECIPES[recipe].name) for weight in self.plain)
            self._quantized[recipe] = [weight.fold() if RECIPES[recipe].fold else weight for weight in quantized]
        return self._quantized[recipe]


class Batch:
    """The inputs of the calls in one graph. Each call has its own routing, so that its weights are not in L2."""

    def __init__(self, weights: Weights, tokens: int) -> None:
        self.weights, layer = weights, weights.layer
        self.calls = 16 if tokens < 16 else 8 if tokens <= 128 else 4 if tokens <= 1024 else 2
        with weights.device:
            self.x = reference.random_values(tokens, layer.hidden)
            self.ids = [torch.empty(tokens, layer.top_k, dtype=torch.int32) for _ in range(self.calls)]
            self.scores = [torch.randn(tokens, layer.top_k).softmax(1) for _ in range(self.calls)]
        self.route("uniform")

    def route(self, routing: str) -> None:
        """Draws new picks in place, so that graphs need no second capture. Every run draws the same ones."""
        layer = self.weights.layer
        for call, ids in enumerate(self.ids):
            generator = torch.Generator().manual_seed(call)
            loads = expert_loads(routing, layer.experts, call, generator)
            ids.copy_(loads.expand(len(ids), -1).multinomial(layer.top_k, generator=generator))

    def inputs(self, call: int) -> tuple[Tensor, Tensor, Tensor]:
        return self.x, self.ids[call], self.scores[call]

    def expected(self, call: int) -> Tensor:
        (up, down), activation = self.weights.plain, ACTIVATIONS[self.weights.layer.activation]
        return reference.layer_result(self.x, up, down, self.ids[call], self.scores[call], activation)


def format_of(name: str) -> str:
    """A contender's name is its library and its weights' format, joined by "_"."""
    return name.partition("_")[2]


def contender(name: str, build: Callable[[Weights], Forward], variant: str = "") -> Contender[Forward]:
    max_error = MXFP4_LAYER_ERROR if format_of(name) == "mxfp4" else LAYER_ERROR
    return Contender(name, build, max_error, name.startswith("ours"), variant)


def _ours(recipe: g8.Recipe, weights: Weights) -> Forward:
    (up, down), activation = weights.quantized("folded" if recipe.fold else recipe.name), weights.layer.activation
    return lambda x, ids, scores: g8.moe(x, up, down, ids, scores, activation=activation, recipe=recipe)


def our_contenders(names: list[str]) -> list[Contender[Forward]]:
    return [contender(f"ours_{name}", partial(_ours, RECIPES[name])) for name in names]
