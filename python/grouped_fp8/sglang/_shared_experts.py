"""Keeping an unquantized shared expert out of a layer of quantized ones.

On a GPU, SGLang fuses the shared expert of some models into the routed ones without looking at its format. It would
then cast the weights to FP8, and leave their scales unloaded.
"""

import logging
import re
from typing import Any

from ._name import FLAG, is_named

_SHARED_EXPERT = re.compile(r"shared_(experts?|mlp)\b")  # but not `shared_expert_gate`

_logger = logging.getLogger("grouped_fp8.sglang")


def _has_another_format(quant_config: Any) -> bool:
    """SGLang's own check covers compressed-tensors, but not these formats' lists of unquantized layers."""
    plain = [name for field in ("ignored_layers", "exclude_modules") for name in getattr(quant_config, field, ()) or ()]
    return any(map(_SHARED_EXPERT.search, plain)) or not quant_config.can_fuse_shared_expert()


def after_shared_experts(layout: Any, model_class: type, hf_config: Any, quant_config: Any) -> Any:
    """`layout` is SGLang's choice of how many shared experts to fuse."""
    if not (layout.num_fused_shared_experts and quant_config and is_named() and _has_another_format(quant_config)):
        return layout
    _logger.info("%s: the shared expert is not fused, as it is not quantized like the routed ones", FLAG)
    return type(layout)(fusion_disabled=True, appended_by_layer=layout.appended_by_layer)
