"""The releases of torchtitan that are accepted."""

import re
import warnings
from importlib import metadata

from .._engines.releases import Releases

WITH_CONVERTERS = "0.2.2"  # the newest that runs on torch 2.11
WITH_OVERRIDES = Releases("torchtitan", oldest=(0, 4), newest=(0, 4))


def uses_converters() -> bool:
    """Raises for a release that is refused. It does not import torchtitan, which may not import on this torch."""
    try:
        found = metadata.version("torchtitan")
    except metadata.PackageNotFoundError:
        found = "none"
    if found.partition("+")[0] == WITH_CONVERTERS:
        return True
    if re.match(r"none|0\.[123]\.", found):
        raise ImportError(
            f"grouped_fp8.torchtitan needs torchtitan {WITH_CONVERTERS} or 0.4, because its hooks change between "
            f'releases, and found {found}: pip install torchtitan=={WITH_CONVERTERS}, or "torchtitan==0.4.*" on torch '
            "2.15 or later"
        )
    if fault := WITH_OVERRIDES.fault(found):
        raise ImportError(fault)
    if warning := WITH_OVERRIDES.warning(found):
        warnings.warn(warning, stacklevel=3)
    return False
