"""Telling SGLang about the backend. The hook does nothing until it is named."""

from collections.abc import Callable
from typing import Any

from .._engines import BACKEND, is_on_command_line
from ._name import FLAG, RELEASES

_FP8_CAPABILITY = 89


def _runner_core(config: Any) -> Any:
    from ._runner import GroupedFp8RunnerCore

    return GroupedFp8RunnerCore(config)


def _is_named() -> bool:
    from sglang.srt.layers.moe.utils import get_moe_runner_backend

    return get_moe_runner_backend().value == BACKEND


def _after_min_capability(capability: int, config: Any) -> int:
    """SGLang refuses an MXFP8 checkpoint before Blackwell, where it has no kernel of its own for the experts."""
    return min(capability, _FP8_CAPABILITY) if config.use_mxfp8 and _is_named() else capability


def _around_layer(construct: Callable[..., None], layer: Any, *arguments: Any, **keywords: Any) -> None:
    if not _is_named():
        construct(layer, *arguments, **keywords)
        return
    from ._choice import choose_method, own_backend

    with own_backend():
        construct(layer, *arguments, **keywords)
    choose_method(layer)


def register() -> None:
    """Adds the backend to SGLang's. It is the wheel's `sglang.srt.plugins` entry point."""
    from sglang import __version__

    if fault := RELEASES.fault(__version__):
        if is_on_command_line(FLAG):
            raise SystemExit(f"{FLAG}: {fault}")  # SGLang would log an Exception, and go on
        return
    from sglang.srt import server_args
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
    from sglang.srt.layers.moe.moe_runner import register_moe_runner_core
    from sglang.srt.layers.quantization.fp8 import Fp8Config
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(f"{FusedMoE.__module__}.FusedMoE.__init__", _around_layer, HookType.AROUND)
    HookRegistry.register(f"{Fp8Config.__module__}.Fp8Config.get_min_capability", _after_min_capability, HookType.AFTER)
    register_moe_runner_core(BACKEND, _runner_core)
    server_args.add_moe_runner_backend_choices([BACKEND])
    server_args.add_mxfp8_moe_runner_backend_choices([BACKEND])  # or SGLang replaces our name for such a model
