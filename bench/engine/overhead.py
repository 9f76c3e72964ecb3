"""What the plugin and vLLM's modular kernel add to a layer in a CUDA graph: python -m bench.engine.overhead"""

from contextlib import nullcontext

from . import settings  # noqa: F401

# isort: split
from vllm.platforms import current_platform

from grouped_fp8.vllm import BACKEND, register

from ..harness import LAYER_ERROR, check, race, require_kernels
from ..serving.layers import LAYERS, Batch, Weights, our_contenders
from ..serving.measure import LayerGraph
from ..serving.peers import vllm_layers
from .loads import BATCHES
from .report import overhead_table

_ROUNDS = 25


def main() -> None:
    require_kernels()
    recipes = ["rowwise", "blockwise"]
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
    print(overhead_table(rows))


if __name__ == "__main__":
    main()
