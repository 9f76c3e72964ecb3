"""Telling SGLang about the backend. The hooks do nothing until it is named."""

from collections.abc import Callable
from typing import Any

from .._engines import BACKEND, is_on_command_line
from ._hopper_mxfp8 import after_min_capability, around_dense_method
from ._name import FLAG, RELEASES, is_named
from ._shared_experts import after_shared_experts


def _runner_core(config: Any) -> Any:
    from ._runner import GroupedFp8RunnerCore

    return GroupedFp8RunnerCore(config)


def _around_layer(construct: Callable[..., None], layer: Any, *arguments: Any, **keywords: Any) -> None:
    if not is_named():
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
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(f"{FusedMoE.__module__}.FusedMoE.__init__", _around_layer, HookType.AROUND)
    fp8 = "sglang.srt.layers.quantization.fp8"
    HookRegistry.register(f"{fp8}.Fp8Config.get_min_capability", after_min_capability, HookType.AFTER)
    HookRegistry.register(f"{fp8}.Fp8LinearMethod.__init__", around_dense_method, HookType.AROUND)
    layout = "sglang.srt.layers.moe.utils.resolve_shared_experts_config"
    HookRegistry.register(layout, after_shared_experts, HookType.AFTER)
    register_moe_runner_core(BACKEND, _runner_core)
    server_args.add_moe_runner_backend_choices([BACKEND])
    server_args.add_mxfp8_moe_runner_backend_choices([BACKEND])  # or SGLang replaces our name for such a model
