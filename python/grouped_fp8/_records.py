"""Records of tensors, and the flat lists that autograd wants in their place."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor

T = TypeVar("T")


class Record:
    """An object whose fields may hold tensors, directly or inside tuples and other records."""

    __match_args__: ClassVar[tuple[str, ...]]  # the fields, which a dataclass lists by itself


class _Gap:
    """Where a tensor was."""


_GAP = _Gap()


def _replaced(value: Any, kind: type, replace: Callable[[Any], object]) -> Any:
    """A copy, in which each instance of `kind` has gone through `replace`."""
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, Record):
        copy = object.__new__(type(value))
        for name in value.__match_args__:
            field = getattr(value, name)
            setattr(copy, name, field if field is None else _replaced(field, kind, replace))
        return copy
    if isinstance(value, tuple):
        items = [_replaced(item, kind, replace) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value


def _add_counterparts(value: Any, other: Any, found: list[Tensor | None]) -> None:
    if isinstance(value, _Gap):
        found.append(other)
    elif isinstance(value, Record):
        for name in value.__match_args__:
            if (field := getattr(value, name)) is not None:
                _add_counterparts(field, getattr(other, name, None), found)
    elif isinstance(value, tuple):
        for index, item in enumerate(value):
            _add_counterparts(item, None if other is None else other[index], found)


class Outline(Generic[T]):
    """A record without its tensors."""

    def __init__(self, emptied: object) -> None:
        self.emptied = emptied

    def filled(self, tensors: Iterable[Tensor]) -> T:
        remaining = iter(tensors)
        return _replaced(self.emptied, _Gap, lambda _: next(remaining))

    def counterparts(self, other: object) -> list[Tensor | None]:
        """For each of the record's tensors, what `other` holds under the same names, or None."""
        found: list[Tensor | None] = []
        _add_counterparts(self.emptied, other, found)
        return found


def flatten(record: T) -> tuple[Outline[T], list[Tensor]]:
    tensors: list[Tensor] = []

    def take(tensor: Tensor) -> _Gap:
        tensors.append(tensor)
        return _GAP

    return Outline(_replaced(record, Tensor, take)), tensors
