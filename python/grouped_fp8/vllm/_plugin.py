"""Telling vLLM about the backend. Both hooks do nothing until it is named."""

from contextlib import suppress
from functools import partial, wraps
from typing import Any

from .._engines import BACKEND, is_on_command_line
from ._offer import FLAG, offered, version_fault


def _choose_for_each_layer() -> None:
    """Wraps the method in which every expert layer, quantized or not, gets its quantization method.

    vLLM's registries of layers and of quantization configs would swap classes for every user, and neither reaches
    all layers: one goes by the exact class, and the other misses a model that is not quantized.
    """
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    stock = RoutedExperts._get_quant_method
    if hasattr(stock, "is_grouped_fp8"):
        return

    @wraps(stock)
    def get_quant_method(layer: Any, *arguments: Any, **keywords: Any) -> Any:
        build = partial(stock, layer, *arguments, **keywords)
        if getattr(getattr(layer, "moe_config", None), "moe_backend", None) != BACKEND:
            return build()
        from ._choice import choose_method

        return choose_method(layer, build)

    vars(get_quant_method)["is_grouped_fp8"] = True
    RoutedExperts._get_quant_method = get_quant_method


def register() -> None:
    """Adds the backend to those of vLLM's platform. It is the wheel's `vllm.general_plugins` entry point.

    A platform plugin could do the same, but only one of those may be active, and it would be active for everyone.
    """
    from vllm.platforms import current_platform

    fault = version_fault()
    if fault and is_on_command_line(FLAG):
        raise RuntimeError(f"{FLAG}: {fault}")
    if not hasattr(type(current_platform), "get_moe_backends"):  # new in 0.35
        return
    # An untested release may lack the method. Then the name is left unknown, and vLLM refuses it.
    with suppress(ImportError, AttributeError):
        if not fault:
            _choose_for_each_layer()
        others = current_platform.get_moe_backends
        current_platform.get_moe_backends = lambda: {**others(), **offered()}
