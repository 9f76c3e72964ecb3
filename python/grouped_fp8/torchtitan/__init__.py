"""Trains the experts of torchtitan's models in FP8. docs/torchtitan.md is the manual.

Importing this module registers the override `fp8_experts` or, in torchtitan 0.2.2, the model converter "grouped_fp8".
"""

from ._config import NAME, Options
from ._version import uses_converters

if uses_converters():
    from torchtitan.protocols.model_converter import register_model_converter

    from ._config import JobConfig
    from ._converter import Converter

    __all__ = ["NAME", "Converter", "JobConfig", "Options"]

    register_model_converter(Converter, NAME)
else:
    from ._override import Fp8RoutedExperts, fp8_experts

    __all__ = ["NAME", "Fp8RoutedExperts", "Options", "fp8_experts"]
