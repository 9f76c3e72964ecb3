"""FP8, MXFP8 and MXFP4 expert layers and grouped GEMMs, for serving and training mixture-of-experts models."""

import importlib as _importlib
import typing as _typing

from ._backends.choice import backend
from ._formats.gates import ActivationName, Gate
from ._formats.recipe import Recipe, RecipeName
from ._linear.cache import WeightCache
from ._linear.function import grouped_linear
from ._linear.module import GroupedLinear
from ._moe.functions import experts, moe
from ._planning.plan import Plan, configs, override, plan
from ._planning.tuning import load_from_environment as _load_from_environment
from ._planning.tuning import load_tuning
from ._tensors.layouts import from_blocked, pad_groups, to_blocked, unpad_groups
from ._tensors.quantize import quantize, quantize_weight
from ._tensors.tensor import QuantizedTensor

# isort: split
from . import compat  # last, because it is built on the names above

__version__ = "0.3.0"

__all__ = [
    "ActivationName",
    "Gate",
    "GroupedLinear",
    "Plan",
    "QuantizedTensor",
    "Recipe",
    "RecipeName",
    "WeightCache",
    "backend",
    "compat",
    "configs",
    "experts",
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


if _typing.TYPE_CHECKING:  # a module's __getattr__ would make a type checker accept every misspelt name
    from . import hf as hf
else:

    def __getattr__(name: str) -> object:
        if name == "hf":  # on first use, because transformers is optional and slow to import
            return _importlib.import_module(".hf", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_load_from_environment()
