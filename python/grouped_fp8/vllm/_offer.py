"""The experts class that vLLM's platform lists under our name. This loads beside any release."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .._engines import BACKEND
from .._engines.releases import Releases

FLAG = f"--moe-backend {BACKEND}"
RELEASES = Releases("vLLM", oldest=(0, 35), newest=(0, 36))

_forced: ContextVar[dict[str, type] | None] = ContextVar("forced", default=None)


def version_fault() -> str | None:
    from vllm import __version__

    return RELEASES.fault(__version__)


class _WrongVersion:
    """Stands in for the experts, which another vLLM may not even import, and declines every layer."""

    @staticmethod
    def is_supported_config(*arguments: object, **keywords: object) -> tuple[bool, str | None]:
        return False, version_fault()


def _is_named(config: Any) -> bool:
    """By the model, or by its draft model, whose settings are checked while the model's are current."""
    return any(
        getattr(getattr(config, part, None), "moe_backend", None) == BACKEND
        for part in ("kernel_config", "speculative_config")
    )


def offered() -> dict[str, type]:
    from vllm.config import get_current_vllm_config_or_none

    if (forced := _forced.get()) is not None:
        return forced
    # With no config, vLLM is checking the backend's name. With one it is choosing, and "auto" would try ours first.
    config = get_current_vllm_config_or_none()
    if config is not None and not _is_named(config):
        return {}
    if version_fault():
        return {BACKEND: _WrongVersion}
    from ._experts import experts_class

    return {BACKEND: experts_class(config is not None and config.parallel_config.use_batched_dp_moe)}


@contextmanager
def offering(experts: type | None) -> Iterator[None]:
    """Has vLLM choose for a layer with this class as ours or, given None, as if we were not installed."""
    token = _forced.set({BACKEND: experts} if experts else {})
    try:
        yield
    finally:
        _forced.reset(token)
