"""The release of torchtitan that the converter is written for."""

from importlib import metadata

SUPPORTED = "0.2.2"


def check_version() -> None:
    """Reads the version without importing torchtitan, whose other releases may not import on this torch."""
    try:
        found = metadata.version("torchtitan")
    except metadata.PackageNotFoundError:
        found = "none"
    if found.partition("+")[0] != SUPPORTED:
        raise ImportError(
            f"grouped_fp8.torchtitan needs torchtitan {SUPPORTED}, because its hooks change between releases, and "
            f"found {found}: pip install torchtitan=={SUPPORTED}"
        )
