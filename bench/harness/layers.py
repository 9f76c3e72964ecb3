"""An expert layer's sizes, and how a command line gives them."""

import re
from argparse import ArgumentTypeError
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_FIELDS = {"G": "experts", "TOP_K": "top_k", "H": "hidden", "I": "intermediate", "T": "tokens"}


@dataclass(frozen=True)
class Layer:
    name: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    activation: Any = "swiglu"  # a name that g8.moe takes
    tokens: int = 0  # of a training step; serving has several
    suite: str = "other"


def parse_layer(known: Mapping[str, Layer], letters: str, text: str, gates: tuple[str, ...] = ()) -> Layer:
    """One of `known`; or NAME=, the sizes that `letters` lists, and perhaps one of `gates` in place of SwiGLU."""
    if text in known:
        return known[text]
    fields = [_FIELDS[letter] for letter in letters.split(",")]
    match = re.fullmatch(r"([\w.-]+)=" + ",".join([r"([1-9]\d*)"] * len(fields)) + r"(?:,(?P<gate>\w+))?", text)
    if not match or match["gate"] not in (None, *gates):
        raise ArgumentTypeError(f"must be one of {', '.join(known)}, or NAME={letters}, got {text!r}")
    sizes: dict[str, Any] = {field: int(size) for field, size in zip(fields, match.groups()[1:-1], strict=True)}
    layer = Layer(match[1], activation=match["gate"] or "swiglu", **sizes)
    if layer.top_k > layer.experts:
        raise ArgumentTypeError(f"TOP_K must be at most G, got {text!r}")
    return layer
