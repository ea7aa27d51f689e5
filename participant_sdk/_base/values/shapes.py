"""Notes the types that a value's JSON does not show, and restores them without an annotation.

A shape is None for plain JSON, a name for a scalar, or a list: the name of a container, and then
the shapes of its items. Only the types named here are ever made.
"""

from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import cycle
from typing import Any
from uuid import UUID

import msgspec

_SCALARS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (int, float, Decimal, UUID, bytes, bytearray, datetime, date, time, timedelta)
}
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


def shape_of(value: Any) -> Any:
    """None also for any other class, which thus reads back as plain JSON."""
    if isinstance(value, dict):
        return _container("dict", [s for k, v in value.items() for s in (_name(k), shape_of(v))], 2)
    if type(value) in _SEQUENCES.values():
        return _container(type(value).__name__, list(map(shape_of, value)), 1)
    return None if isinstance(value, int | float) else _name(value)


def _name(value: Any) -> str | None:
    return next((name for name, kind in _SCALARS.items() if isinstance(value, kind)), None)


def _container(name: str, shapes: list[Any], period: int) -> Any:
    if name in ("list", "dict") and not any(shapes):
        return None
    # Items that are all alike are noted once.
    return [name, *(shapes[:period] if shapes[period:] == shapes[:-period] else shapes)]


def restore(plain: Any, shape: Any) -> Any:
    """Raises LookupError, TypeError, AttributeError or msgspec.DecodeError if they do not match."""
    if shape is None:
        return plain
    if isinstance(shape, str):
        # Not strict, as a number that is a key was written as a string.
        return msgspec.convert(plain, _SCALARS[shape], strict=False)
    name, *shapes = shape
    if name == "dict":
        pairs = zip(plain.items(), cycle(zip(shapes[::2], shapes[1::2], strict=False)))
        return {restore(k, of_key): restore(v, of_value) for (k, v), (of_key, of_value) in pairs}
    return _SEQUENCES[name](map(restore, plain, cycle(shapes)))
