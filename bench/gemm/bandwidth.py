"""The memory-bound kernels, against a plain copy."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import grouped_fp8 as g8
from grouped_fp8._tools.shapes import Shape
from grouped_fp8._tools.workload import random_routing

from ..harness import Graph, race

SIZES = ((16384, 5120), (65536, 1536))
_INPUTS = 4  # rotated, so that L2 is cold
_ACTIVATIONS: "tuple[g8.ActivationName | None, ...]" = (None, "relu", "relu2", "gelu", "silu", "swiglu", "geglu")
_GROUPS = 32


def _bytes(*values: Tensor | g8.QuantizedTensor) -> int:
    parts = ([value] if isinstance(value, Tensor) else [value.data, value.scale] for value in values)
    return sum(tensor.nbytes for each in parts for tensor in each)


def _race_size(rows: int, columns: int) -> dict[str, float]:
    inputs = [torch.randn(rows, columns, dtype=torch.bfloat16, device="cuda") for _ in range(_INPUTS)]
    offs = random_routing(Shape("", _GROUPS, rows, 0, 0), 0).cumsum(0).int().cuda()
    mx = [g8.quantize(x, "mxfp8") for x in inputs]
    padded = [g8.pad_groups(x, offs)[0] for x in inputs]
    graphs, moved = {}, {}

    def enter(name: str, function: Callable[..., Tensor | g8.QuantizedTensor], sources: list, read: int = 0) -> None:
        graphs[name] = Graph([partial(function, source) for source in sources])
        moved[name] = (read or _bytes(sources[0])) + _bytes(function(sources[0]))

    enter("copy", torch.clone, inputs)
    for recipe in ("rowwise", "blockwise", "mxfp8"):
        for activation in _ACTIVATIONS:
            name = f"{recipe} {activation}" if activation else recipe
            enter(name, partial(g8.quantize, recipe=recipe, activation=activation), inputs)
    enter("tensorwise", partial(g8.quantize, recipe="tensorwise"), inputs)
    enter("blockwise weight", partial(g8.quantize_weight, recipe="blockwise"), inputs)
    enter("mxfp8 with fold", lambda x: torch.ops.grouped_fp8.quantize(x, "mxfp8", fold=True)[0], inputs)
    enter("fold", g8.QuantizedTensor.fold, mx)
    enter("pad_groups", lambda x: g8.pad_groups(x, offs)[0], inputs)
    enter("unpad_groups", lambda x: g8.unpad_groups(x, offs, 32, rows), padded, read=_bytes(inputs[0]))
    return {name: round(moved[name] / microseconds / 1e6, 3) for name, microseconds in race(graphs).items()}


def race_bandwidth() -> dict[str, dict[str, float]]:
    """Terabytes per second, counting each input and output once."""
    return {f"{rows} x {columns}": _race_size(rows, columns) for rows, columns in SIZES}
