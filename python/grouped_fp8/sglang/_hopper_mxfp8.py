"""Letting SGLang load an MXFP8 checkpoint before Blackwell, where it has no MXFP8 kernel of its own."""

import copy
import logging
from collections.abc import Callable
from functools import cache
from typing import Any

from ._name import FLAG, is_named

_FP8_CAPABILITY = 89
_BLACKWELL = 10

_logger = logging.getLogger("grouped_fp8.sglang")


def after_min_capability(capability: int, config: Any) -> int:
    return min(capability, _FP8_CAPABILITY) if config.use_mxfp8 and is_named() else capability


def _is_before_blackwell() -> bool:
    from sglang.srt.model_loader.loader import get_device_capability

    return (get_device_capability()[0] or _BLACKWELL) < _BLACKWELL


def around_dense_method(construct: Callable[..., None], method: Any, quant_config: Any) -> None:
    """Has SGLang convert a dense layer to 128 x 128 blocks, as it does unasked for ModelOpt's mixed checkpoints."""
    if getattr(quant_config, "use_mxfp8", False) and is_named() and _is_before_blackwell():
        _warn_once()
        quant_config = copy.copy(quant_config)
        quant_config.convert_mxfp8_to_block_fp8 = True
    construct(method, quant_config)


@cache
def _warn_once() -> None:
    _logger.warning("%s: SGLang rounds the dense MXFP8 layers to blockwise FP8, which this GPU can multiply", FLAG)
