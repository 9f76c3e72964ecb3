"""Runs, loads, saves and fine-tunes the experts of transformers models in FP8. docs/transformers.md is the manual."""

import typing as _typing

try:
    from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
    from transformers.integrations.moe import ExpertsInterface

    from ._convert import BACKEND, disable
except ImportError as error:
    raise ImportError(
        'grouped_fp8.hf needs transformers 5.17 or later: pip install "transformers>=5.17" accelerate'
    ) from error

from ._enable import enable
from ._forward import experts_forward as _experts_forward
from ._pickles import pickled as _pickled
from ._quantizer import GroupedFp8Config, from_pretrained

__all__ = ["BACKEND", "GroupedFp8Config", "disable", "enable", "from_pretrained"]

if not _typing.TYPE_CHECKING:  # a module's __getattr__ would make a type checker accept every misspelt name
    __getattr__ = _pickled

ExpertsInterface.register(BACKEND, _experts_forward)
FP8ExpertsInterface.register(BACKEND, _experts_forward)
