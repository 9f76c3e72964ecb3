"""Host time for one eager call."""

import statistics
import time
from collections.abc import Callable

import torch

import grouped_fp8 as g8
from grouped_fp8._tools.shapes import Shape
from grouped_fp8._tools.workload import Call, Operands, random_routing

from .contenders import CONTENDERS

_CALLS = 300  # few enough that the launch queue never fills
_ROUNDS = 15


def host_microseconds(call: Callable[[], object], calls: int = _CALLS) -> float:
    samples = []
    for _ in range(_ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        samples.append((time.perf_counter() - start) / calls * 1e6)
    return round(statistics.median(samples), 2)


def time_host(names: list[str]) -> dict[str, float]:
    shape = Shape("", 16, 64, 256, 512)
    call = Call(Operands(shape), random_routing(shape, 0))
    x, w = call.operands.quantized(g8.Recipe("rowwise"))
    calls: dict[str, Callable[[], object]] = {
        "operator": lambda: torch.ops.grouped_fp8.grouped_gemm(x.data, w.data, x.scale, w.scale, call.offs, "rowwise"),
        "grouped_linear": lambda: g8.grouped_linear(x, w, call.offs),
        "grouped_linear, plain x": lambda: g8.grouped_linear(call.operands.x, w, call.offs),
    }
    for name in ("torch_fast", "mslk"):
        if name in names and (runner := CONTENDERS[name].prepare(call)):
            calls[name] = runner.run
    return {name: host_microseconds(function) for name, function in calls.items()}
