"""Telling vLLM about the backend, and only when it is asked for."""

import sys
from typing import Any

from ._name import BACKEND

_SERIES = "0.35"  # the experts' base class is not a stable interface, and changes with most releases


def _version_fault() -> str | None:
    from vllm import __version__

    if __version__.startswith(f"{_SERIES}."):
        return None
    return f'grouped-fp8 needs vLLM {_SERIES}, got {__version__}; pip install "vllm=={_SERIES}.*"'


class _WrongVersion:
    """Stands in for the experts, which another vLLM may not even import, and declines every layer."""

    @staticmethod
    def is_supported_config(*arguments: object, **keywords: object) -> tuple[bool, str | None]:
        return False, _version_fault()


def _is_named(config: Any) -> bool:
    """By the model, or by its draft model, whose settings are checked while the model's are current."""
    return any(
        getattr(getattr(config, part, None), "moe_backend", None) == BACKEND
        for part in ("kernel_config", "speculative_config")
    )


def _offered() -> dict[str, type]:
    from vllm.config import get_current_vllm_config_or_none

    # With no config, vLLM is checking the backend's name. With one it is choosing, and "auto" would try ours first.
    config = get_current_vllm_config_or_none()
    if config is not None and not _is_named(config):
        return {}
    if _version_fault():
        return {BACKEND: _WrongVersion}
    from ._experts import GroupedFp8BatchedExperts, GroupedFp8Experts

    is_batched = config is not None and config.parallel_config.use_batched_dp_moe
    return {BACKEND: GroupedFp8BatchedExperts if is_batched else GroupedFp8Experts}


def _is_on_command_line() -> bool:
    words = " ".join(sys.argv).lower().replace("-", "_").replace("=", " ")
    return f"moe_backend {BACKEND} " in f"{words} "


def register() -> None:
    """Adds the backend to those of vLLM's platform. It is the wheel's `vllm.general_plugins` entry point.

    A platform plugin could do the same, but only one of those may be active, and it would be active for everyone.
    """
    from vllm.platforms import current_platform

    if (fault := _version_fault()) and _is_on_command_line():
        raise RuntimeError(f"--moe-backend {BACKEND}: {fault}")
    if hasattr(type(current_platform), "get_moe_backends"):  # new in 0.35
        others = current_platform.get_moe_backends
        current_platform.get_moe_backends = lambda: {**others(), **_offered()}
