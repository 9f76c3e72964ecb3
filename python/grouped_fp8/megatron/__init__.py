"""Trains the experts of Megatron-Core's models in FP8. docs/megatron.md is the manual."""

from ._version import check_version

check_version()

from ._experts import Fp8Experts  # noqa: E402
from ._spec import convert_spec  # noqa: E402

__all__ = ["Fp8Experts", "convert_spec"]
