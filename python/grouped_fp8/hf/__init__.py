"""Runs, loads, saves and fine-tunes the experts of transformers models in FP8. docs/transformers.md is the manual."""

try:
    from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
    from transformers.integrations.moe import ExpertsInterface

    from ._enable import BACKEND, disable, enable
except ImportError as error:
    raise ImportError(
        'grouped_fp8.hf needs transformers 5.17 or later: pip install "transformers>=5.17" accelerate'
    ) from error

# Models that 0.1.0 pickled name these two.
from ._forward import dense_forward as _dense_forward  # noqa: F401
from ._forward import experts_forward as _experts_forward
from ._forward import released_llama4_forward as _llama4_forward  # noqa: F401
from ._load import from_pretrained

__all__ = ["BACKEND", "disable", "enable", "from_pretrained"]

ExpertsInterface.register(BACKEND, _experts_forward)
FP8ExpertsInterface.register(BACKEND, _experts_forward)
