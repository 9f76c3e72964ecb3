"""Where pickles look for GroupedLinear."""

from ._linear.module import GroupedLinear

__all__ = ["GroupedLinear"]
