"""Trains the experts of torchtitan's models in FP8. docs/torchtitan.md is the manual.

Importing this module registers the model converter "grouped_fp8".
"""

from ._version import check_version

check_version()

from torchtitan.protocols.model_converter import register_model_converter  # noqa: E402

from ._config import JobConfig, Options  # noqa: E402
from ._converter import NAME, Converter  # noqa: E402

__all__ = ["NAME", "Converter", "JobConfig", "Options"]

register_model_converter(Converter, NAME)
