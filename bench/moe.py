"""One Qwen3-30B-A3B expert layer against transformers' BF16 backends: python -m bench.moe"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import grouped_fp8 as g8
import grouped_fp8.hf
from grouped_fp8._tools.shapes import QWEN3_30B as LAYER
from grouped_fp8._tools.timing import ROUNDS, Graph, race
from grouped_fp8._tools.workload import random_values

from .problems import HERE, require_kernels
from .report import table

TOKENS = (1, 64, 512, 4096)
RECIPES = {
    **{name: g8.Recipe(name) for name in ("rowwise", "tensorwise", "blockwise", "mxfp8")},
    "folded": g8.Recipe("mxfp8", fold=True),
}
_CALLS = 8  # each with its own routing; even one token a call then passes 300 MB of weights
_MAX_BATCHED_TOKENS = 64  # batched_mm copies an expert for each slot
_MAX_ERROR = 0.09  # against BF16, after two quantized GEMMs

Inputs = tuple[Tensor, Tensor, Tensor]
Layer = Callable[[Tensor, Tensor, Tensor], Tensor]


def _bf16_layers() -> dict[str, Any]:
    sizes = {"hidden_size": LAYER.hidden, "moe_intermediate_size": LAYER.intermediate, "num_experts": LAYER.count}
    with torch.device("meta"):
        layers = {
            name: Qwen3MoeExperts(transformers.Qwen3MoeConfig(**sizes, experts_implementation=name))
            for name in ("grouped_mm", "batched_mm")
        }
    state = {
        name: random_values(*w.shape, std=w.shape[2] ** -0.5) for name, w in layers["grouped_mm"].named_parameters()
    }
    for layer in layers.values():
        layer.load_state_dict(state, assign=True)
    return layers


def _moe(up: g8.QuantizedTensor, down: g8.QuantizedTensor, recipe: g8.Recipe, x: Tensor, *routing: Tensor) -> Tensor:
    return g8.moe(x, up, down, *routing, recipe=recipe)


def _our_layers(original: Any) -> tuple[dict[str, Layer], Any]:
    layers: dict[str, Layer] = {}
    for name, recipe in RECIPES.items():
        module = copy.deepcopy(original)
        grouped_fp8.hf.enable(module, recipe, freeze=True)
        layers[name] = partial(_moe, module.gate_up_proj.operand(), module.down_proj.operand(), recipe)
        if name == "rowwise":
            layers["rowwise, hf.enable"] = rowwise = module
    return layers, rowwise


def _draw(tokens: int) -> Inputs:
    weights, ids = random_values(tokens, LAYER.count).float().topk(LAYER.top_k)
    return random_values(tokens, LAYER.hidden), ids, weights.softmax(-1).bfloat16()


def _gemms_alone(module: Any, inputs: Inputs) -> Callable[[], object]:
    ids = inputs[1].flatten()
    offs = ids.bincount(minlength=LAYER.count).cumsum(0).int()
    pairs = [
        (g8.quantize(random_values(len(ids), linear.in_features), "rowwise"), linear)
        for linear in (module.gate_up_proj, module.down_proj)
    ]
    return lambda: [linear(rows, offs) for rows, linear in pairs]


def _eager_microseconds(layer: Layer, calls: list[Inputs]) -> float:
    samples = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for inputs in calls:
            layer(*inputs)
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) / len(calls) * 1e6)
    return statistics.median(samples)


@torch.no_grad()
def _measure() -> tuple[dict[int, dict[str, float]], dict[int, dict[str, float]]]:
    peers = _bf16_layers()
    ours, rowwise = _our_layers(peers["grouped_mm"])
    graphed, eager = {}, {}
    for tokens in TOKENS:
        calls = [_draw(tokens) for _ in range(_CALLS)]
        layers = {name: peer for name, peer in peers.items() if name != "batched_mm" or tokens <= _MAX_BATCHED_TOKENS}
        layers |= ours
        expected = peers["grouped_mm"](*calls[0]).float()
        for name, layer in layers.items():
            if not (layer(*calls[0]) - expected).norm() < _MAX_ERROR * expected.norm():
                raise RuntimeError(f"{name} is wrong at {tokens} tokens")
        graphs = {name: Graph([partial(layer, *inputs) for inputs in calls]) for name, layer in layers.items()}
        gemms = [_gemms_alone(rowwise, inputs) for inputs in calls]
        graphed[tokens] = race(graphs | {"gemms": Graph(gemms)})
        eager[tokens] = {name: _eager_microseconds(layer, calls) for name, layer in layers.items()}
    return graphed, eager


def _times_table(times: dict[int, dict[str, float]]) -> str:
    baseline = [min(us["grouped_mm"], us.get("batched_mm", us["grouped_mm"])) for us in times.values()]
    rows = [["transformers BF16, its faster backend", *(f"{us:.0f}" for us in baseline), ""]]
    for name in (*RECIPES, "rowwise, hf.enable"):
        ours = [us[name] for us in times.values()]
        ratios = [theirs / own for theirs, own in zip(baseline, ours, strict=True)]
        cells = (f"{own:.0f} ({ratio:.2f}x)" for own, ratio in zip(ours, ratios, strict=True))
        rows.append([name, *cells, f"{statistics.geometric_mean(ratios):.2f}x"])
    if "gemms" in times[TOKENS[0]]:
        rows.append(
            ["rowwise, outside the two GEMMs", *(f"{us['rowwise'] - us['gemms']:.0f}" for us in times.values()), ""]
        )
    return table(["tokens", *map(str, times), "geometric mean"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.moe", description=__doc__)
    parser.add_argument("--output", type=Path, default=HERE / "results" / "h100-moe.md")
    arguments = parser.parse_args()
    require_kernels()
    torch.manual_seed(0)
    graphed, eager = _measure()
    title = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}"
    sections = ("Microseconds in a CUDA graph", _times_table(graphed), "Microseconds, eager", _times_table(eager))
    arguments.output.write_text("\n\n".join((title, *sections)) + "\n")
    print(arguments.output.read_text())


if __name__ == "__main__":
    main()
