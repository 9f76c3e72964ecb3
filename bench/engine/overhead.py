"""What the plugin and vLLM's modular kernel add to a layer in a CUDA graph."""

from contextlib import nullcontext
from typing import Any

from vllm.platforms import current_platform

from grouped_fp8._tools.timing import race
from grouped_fp8.vllm import BACKEND, register

from ..reference import LAYER_ERROR, check
from ..serving.layers import LAYERS, Batch, Weights, our_contenders
from ..serving.measure import LayerGraph
from ..serving.peers import vllm_layers
from .process import BATCHES

_ROUNDS = 25


def measure(recipes: list[str]) -> list[dict[str, Any]]:
    register()
    experts, weights, rows = current_platform.get_moe_backends()[BACKEND], Weights(LAYERS["qwen3-30b"]), []
    for recipe, direct in zip(recipes, our_contenders(recipes), strict=True):
        for tokens in BATCHES:
            batch = Batch(weights, tokens)
            with vllm_layers.session(weights.device):
                plugin = vllm_layers._build(experts, recipe, tokens, nullcontext, weights)
                graphs = {"moe": LayerGraph(direct.build(weights), batch), "plugin": LayerGraph(plugin, batch)}
                check("the plugin", graphs["plugin"].result, batch.expected(batch.calls - 1), LAYER_ERROR)
                rows.append({"recipe": recipe, "tokens": tokens, **race(graphs, _ROUNDS)})
    return rows
