"""What races, and how it is checked before it is timed."""

import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

import grouped_fp8 as g8

Built = TypeVar("Built", covariant=True)
Result = TypeVar("Result")

# Relative to the unquantized result. Quantizing both operands of one product to e4m3 costs about 0.038.
GEMM_ERROR, LAYER_ERROR = 0.05, 0.09
MXFP4_LAYER_ERROR = 0.27  # 4-bit weights cost a layer about 0.21

RECIPES = {
    **{name: g8.Recipe(name) for name in ("tensorwise", "rowwise", "blockwise", "mxfp8", "mxfp4")},
    "fast": g8.Recipe("rowwise", fast_accum=True),
    "folded": g8.Recipe("mxfp8", fold=True),
    "folded_fast": g8.Recipe("mxfp8", fold=True, fast_accum=True),
    "wgrad_bf16": g8.Recipe("rowwise", wgrad_bf16=True),
    "kept": g8.Recipe("rowwise", keep_weight=True),
    "blockwise_kept": g8.Recipe("blockwise", keep_weight=True),
}


def recipes(*names: str) -> dict[str, g8.Recipe]:
    return {name: RECIPES[name] for name in names}


def check(name: str, result: Tensor, expected: Tensor, max_error: float) -> float:
    """The relative error, which must be under `max_error`."""
    norm = torch.linalg.vector_norm
    error = (norm(result - expected, dtype=torch.float32) / norm(expected, dtype=torch.float32)).item()
    if not error < max_error:
        raise RuntimeError(f"{name} is wrong: its relative error is {error:.3g}, and the limit {max_error}")
    return error


@dataclass(frozen=True)
class Contender(Generic[Built]):
    """`build` takes a benchmark's inputs, and gives what is run on them. Of one name's variants, the fastest counts."""

    name: str
    build: Callable[[Any], Built]
    max_error: float
    is_ours: bool = False
    variant: str = ""
    module: str = "torch"  # that must be installed

    def __str__(self) -> str:
        return f"{self.name} ({self.variant})" if self.variant else self.name

    def check(self, what: str, result: Tensor, expected: Tensor) -> float:
        return round(check(f"{self}'s {what}", result, expected, self.max_error), 4)


def failure(error: Exception) -> str:
    """Prints the end of the traceback, and returns the reason for a record."""
    traceback.print_exception(error, limit=-4)
    return f"{type(error).__name__}: {error}"


def attempt_each(
    contenders: Iterable[Contender[Built]],
    step: Callable[[Contender[Built]], Result],
    left_out: dict[str, str],
    ours_raise: bool = True,
) -> dict[Contender[Built], Result]:
    """What `step` gives for each contender. One that fails, or is wrong, goes into `left_out` with the reason."""
    results = {}
    for contender in contenders:
        try:
            results[contender] = step(contender)
        except Exception as error:
            if contender.is_ours and ours_raise:
                raise
            left_out[str(contender)] = failure(error)
    return results
