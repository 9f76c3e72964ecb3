"""The vLLM plugin behind `--moe-backend grouped_fp8`. docs/vllm.md is the manual.

vLLM calls `register` in each of its processes. Importing this package does not import vLLM.
"""

from ._plugin import BACKEND, register

__all__ = ["BACKEND", "register"]
