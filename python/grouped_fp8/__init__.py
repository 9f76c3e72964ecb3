"""FP8 and MXFP8 grouped GEMM for mixture-of-experts models."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from . import compat
from ._layout import from_blocked, pad_groups, to_blocked, unpad_groups
from ._linear import grouped_linear
from ._module import GroupedLinear
from ._moe import moe
from ._native import backend
from ._planning import Plan, configs, override, plan
from ._quantize import quantize, quantize_weight
from ._recipe import Recipe
from ._tensor import QuantizedTensor
from ._tuning import load_from_environment as _load_from_environment
from ._tuning import load_tuning

__version__ = "0.1.0"

__all__ = [
    "GroupedLinear",
    "Plan",
    "QuantizedTensor",
    "Recipe",
    "backend",
    "compat",
    "configs",
    "from_blocked",
    "grouped_linear",
    "load_tuning",
    "moe",
    "override",
    "pad_groups",
    "plan",
    "quantize",
    "quantize_weight",
    "to_blocked",
    "unpad_groups",
]


def __getattr__(name: str) -> _ModuleType:
    if name == "hf":  # on first use, because transformers is optional and slow to import
        return _importlib.import_module(".hf", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_load_from_environment()
