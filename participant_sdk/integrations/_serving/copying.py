"""Copies what outer middleware knows of a request, such as its user, to another replica.

Unlike pickle, it calls nothing that the bytes name: an object is rebuilt attribute by attribute.
"""

import datetime
import decimal
import enum
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar, copy_context
from typing import Any, NoReturn

_MAX_PARTS = 10_000
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_FROM_TEXT: dict[type, Callable[[str], object]] = {
    int: int,
    str: lambda text: text.encode().decode("unicode_escape"),
    decimal.Decimal: decimal.Decimal,
    datetime.date: datetime.date.fromisoformat,
    datetime.datetime: datetime.datetime.fromisoformat,
}


class NotRelayed:
    """Stands for a value that could not be copied, so that nobody takes it for absent."""

    def __init__(self, name: str) -> None:
        self._txcoord_name = name

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(
            f"This request was relayed from another worker, and {self._txcoord_name!r} could not "
            "be copied with it. Put the middleware that sets it inside TransactionMiddleware."
        )

    __getattr__ = __getitem__ = __setitem__ = __iter__ = __call__ = _refuse
    __bool__ = __eq__ = __str__ = _refuse


def pack(values: Mapping[str, object]) -> dict[str, Any]:
    """A value that cannot be copied whole becomes None."""
    packed: dict[str, Any] = {}
    for name, value in values.items():
        try:
            packed[name] = _pack(value, iter(range(_MAX_PARTS)))
        except (TypeError, RecursionError):
            packed[name] = None
    return packed


def unpack(packed: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for name, value in packed.items():
        try:
            values[name] = _unpack(value)
        except (TypeError, KeyError, AttributeError):
            values[name] = NotRelayed(name)
    return values


def _pack(value: Any, budget: Iterator[int]) -> list[Any]:
    kind = type(value)
    if next(budget, None) is None:
        raise TypeError("too large")
    if value is None or kind in (bool, float, bytes):
        return ["plain", value]
    if kind in _FROM_TEXT:
        # A path may hold lone surrogates.
        text = value.encode("unicode_escape").decode() if kind is str else str(value)
        return ["text", _name(kind), text]
    if kind in _COLLECTIONS.values():
        return [kind.__name__, *(_pack(item, budget) for item in value)]
    if kind is dict:
        return ["dict", *(_pack(item, budget) for item in value.items())]
    if issubclass(kind, enum.Enum):
        return ["enum", _name(kind), value.name]
    _check_plain(kind)
    state = object.__getstate__(value)
    return ["object", _name(kind), _pack(state if type(state) is tuple else (state, None), budget)]


def _unpack(packed: list[Any]) -> Any:
    tag, *parts = packed
    if tag == "plain":
        return parts[0]
    if tag == "dict":
        return dict(map(_unpack, parts))
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](map(_unpack, parts))
    kind = _find(parts[0])
    if tag == "text":
        return _FROM_TEXT[kind](parts[1])
    if tag == "enum" and issubclass(kind, enum.Enum):
        return kind[parts[1]]
    _check_plain(kind)
    value = object.__new__(kind)
    attributes, slots = _unpack(parts[1])
    if attributes:
        object.__getattribute__(value, "__dict__").update(attributes)
    for name, item in (slots or {}).items():
        object.__setattr__(value, name, item)
    return value


def _check_plain(kind: Any) -> None:
    """It must be all attributes, and own nothing. A bare object is a marker, known by identity."""
    if kind is object or kind.__new__ is not object.__new__ or hasattr(kind, "__del__"):
        raise TypeError("not a plain class")


def _name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _find(name: str) -> Any:
    """Imports nothing."""
    module, _, path = name.partition(":")
    found: Any = sys.modules[module]
    for part in path.split("."):
        found = vars(found)[part]
    return found


def pack_context() -> dict[str, Any]:
    """The context variables that modules declare. Middleware keeps a tenant or a user in them."""
    values = {home: value for key, value in copy_context().items() if (home := _home(key))}
    # A library copes without its own, such as a tracer's span, and would trip over a stand-in.
    return {name: item for name, item in pack(values).items() if item or not _is_library(name)}


def unpack_context(packed: Mapping[str, Any]) -> None:
    for name, value in unpack(packed).items():
        if name.partition(":")[0] in sys.modules:
            _find(name).set(value)


@functools.lru_cache(1000)
def _home(variable: ContextVar[Any]) -> str | None:
    if variable.name.startswith("txcoord"):
        return None
    for module_name, module in list(sys.modules.items()):
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if value is variable:
                return f"{module_name}:{name}"
    return None


def _is_library(home: str) -> bool:
    module = home.partition(":")[0]
    path = getattr(sys.modules[module], "__file__", None) or ""
    return module.partition(".")[0] in sys.stdlib_module_names or "-packages" in path
