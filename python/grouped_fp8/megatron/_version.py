"""The releases of Megatron-Core that the experts are written for."""

import warnings

from .._engines.releases import Releases

RELEASES = Releases("Megatron-Core", oldest=(0, 21), newest=(0, 21))


def check_version() -> None:
    """Asks the package itself, because a checkout of Megatron-LM has no metadata."""
    try:
        from megatron.core import __version__
    except ModuleNotFoundError as error:
        if error.name not in ("megatron", "megatron.core"):
            raise
        raise ImportError('grouped_fp8.megatron needs Megatron-Core; pip install "megatron-core==0.21.*"') from None
    if fault := RELEASES.fault(__version__):
        raise ImportError(fault)
    if warning := RELEASES.warning(__version__):
        warnings.warn(warning, stacklevel=3)
