"""Seeing and steering the choice of tile, and tuning files."""

from .plan import Plan

__all__ = ["Plan"]  # pickles name it here
