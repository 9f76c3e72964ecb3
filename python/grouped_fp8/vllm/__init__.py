"""The vLLM plugin behind `--moe-backend grouped_fp8`. docs/vllm.md is the manual.

vLLM calls `register` in each of its processes. Importing this package does not import vLLM.
"""

from .._engines import BACKEND
from ._plugin import register

__all__ = ["BACKEND", "register"]
