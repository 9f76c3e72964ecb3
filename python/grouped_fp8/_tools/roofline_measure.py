"""The observed times that go beside the roofline's."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from .._formats.gates import ACTIVATIONS, ActivationName
from .._formats.recipe import Recipe
from .._linear.function import grouped_linear
from .._tensors.quantize import quantize
from .candidates import runner
from .roofline_model import INPUT_WIDTH
from .shapes import Shape
from .timing import Graph, race
from .workload import Call, make_calls, random_routing, random_values

_MAX_ERROR = 0.06  # against BF16; quantizing both operands costs about 0.038


def _activate(x: Tensor, activation: str | None) -> Tensor:
    return ACTIVATIONS[activation](x) if activation else x


def _bf16_layer(x: Tensor, w: Tensor, offs: Tensor, activation: str | None) -> Tensor:
    x = _activate(x, activation)
    return x @ w[0].T if len(w) == 1 else torch._grouped_mm(x, w.mT, offs)


@cache
def _compiled() -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    return torch.compile(_activate, dynamic=False), torch.compile(_bf16_layer, dynamic=False)


def measure(shape: Shape, recipe: Recipe, activation: ActivationName | None) -> dict[str, float]:
    """Microseconds, keyed as the roofline's columns."""
    if shape.G > 1 and (shape.N % 8 or shape.K % 8):
        raise ValueError(f"torch's BF16 grouped GEMM needs n and k to be multiples of 8, got {shape.N} and {shape.K}")
    activate, bf16_layer = _compiled()
    calls = make_calls(shape, random_routing)
    inputs = {call.operands: call.operands.x for call in calls}
    if INPUT_WIDTH[activation] > 1:
        inputs = {operands: random_values(shape.M, INPUT_WIDTH[activation] * shape.K) for operands in inputs}
    for x in inputs.values():
        torch._dynamo.maybe_mark_dynamic(x, 0)

    def linear(call: Call, fused: bool) -> Tensor:
        x, w = inputs[call.operands], call.operands.quantized(recipe)[1]
        if activation and fused:
            return grouped_linear(quantize(x, recipe, activation=activation), w, call.offs, recipe=recipe)
        return grouped_linear(activate(x, activation) if activation else x, w, call.offs, recipe=recipe)

    runs: dict[str, list[Callable[[], Tensor]]] = {
        "bf16_us": [
            partial(bf16_layer, inputs[call.operands], call.operands.w, call.offs, activation) for call in calls
        ],
        "fp8_gemm_us": [runner(call, recipe, "stacked") for call in calls],
        "fp8_us": [partial(linear, call, True) for call in calls],
    }
    if activation:
        runs["unfused_us"] = [partial(linear, call, False) for call in calls]
    # Each weight shape is compiled on its own, and there may be more of those than torch allows by default.
    with torch._dynamo.config.patch(recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20):
        first = calls[0].operands
        expected = bf16_layer(inputs[first], first.multiplied_weight(recipe), calls[0].offs, activation).float()
        for name in runs.keys() - {"bf16_us", "fp8_gemm_us"}:
            if not (runs[name][0]() - expected).norm() <= _MAX_ERROR * expected.norm():
                raise RuntimeError(f"the FP8 layer disagrees with BF16 on {shape}")
        pool = torch.cuda.graph_pool_handle()
        return race({name: Graph(each, pool) for name, each in runs.items()})
