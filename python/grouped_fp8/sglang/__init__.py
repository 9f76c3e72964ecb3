"""The SGLang plugin behind `--moe-runner-backend grouped_fp8`. docs/sglang.md is the manual.

SGLang calls `register` in each of its processes. Importing this package does not import SGLang.
"""

from .._engines import BACKEND
from ._plugin import register

__all__ = ["BACKEND", "register"]
