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
from typing import Any, Generic, NoReturn

_MAX_PARTS = 10_000
# Py_TPFLAGS_IMMUTABLETYPE, which marks a class that is written in C.
_IS_BUILT_IN = 1 << 8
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

    _txcoord_name: str

    def __init__(self, name: str) -> None:
        vars(self)["_txcoord_name"] = name

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(
            f"This request was relayed from another worker, and {self._txcoord_name!r} could not "
            "be copied with it. Put the middleware that sets it inside TransactionMiddleware."
        )

    __getattr__ = __getitem__ = __setitem__ = __iter__ = __call__ = _refuse
    __bool__ = __eq__ = __str__ = __setattr__ = __delattr__ = _refuse
    # Or else isinstance() would say no.
    __class__ = property(_refuse)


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


class Changes:
    """What a handler does to its copies, so that outer middleware can save a session, say."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self._values, self._packed = dict(values), pack(values)

    def to(self, values: Mapping[str, object]) -> list[tuple[str, bool, Any]]:
        """Each one's name, whether it is still the same object, and what it holds."""
        return [
            (name, self._values.get(name) is values[name], packed)
            for name, packed in pack(values).items()
            if name not in self._packed or self._packed[name] != packed
        ]


def apply(changes: list[tuple[str, bool, Any]], values: Mapping[str, Any]) -> dict[str, Any]:
    """The new values. An object that the handler changed is changed here too, as others hold it."""
    changed = unpack({name: packed for name, _, packed in changes})
    for name, is_same, _ in changes:
        old, new = values.get(name), changed[name]
        if is_same and type(old) is type(new) and type(old) not in (tuple, frozenset):
            if old is not new:
                _overwrite(old, new)
            changed[name] = old
    return changed


def _overwrite(old: Any, new: Any) -> None:
    if isinstance(old, dict):
        dict.clear(old)
        dict.update(old, dict.items(new))
    elif isinstance(old, list | set):
        old.__init__(new)  # type: ignore[misc]
    state = object.__getstate__(new)
    _set_state(old, *(state if type(state) is tuple else (state, None)))


def _set_state(value: object, attributes: dict[str, Any] | None, slots: Any) -> None:
    if attributes:
        object.__getattribute__(value, "__dict__").update(attributes)
    for name, item in (slots or {}).items():
        object.__setattr__(value, name, item)


def _pack(value: Any, budget: Iterator[int]) -> list[Any]:
    kind = type(value)
    if next(budget, None) is None:
        raise TypeError("too large")
    if value is None or kind in (bool, float, bytes):
        return ["plain", value]
    if kind is datetime.datetime and not isinstance(value.tzinfo, datetime.timezone | None):
        raise TypeError("its text has the offset, but not the zone")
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
    items = dict(dict.items(value)) if _base_of(kind) is dict else None
    state = object.__getstate__(value)
    parts = (*state, items) if type(state) is tuple else (state, None, items)
    return ["object", _name(kind), _pack(parts, budget), _home(value)]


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
    value = _base_of(kind).__new__(kind)
    attributes, slots, items = _unpack(parts[1])
    if items:
        dict.update(value, items)
    _set_state(value, attributes, slots)
    if (home := parts[2]) is None:
        return value
    # A constant, such as ANONYMOUS, is compared by identity.
    constant = _find(home)
    if _pack(constant, iter(range(_MAX_PARTS)))[1:3] != parts[:2]:
        raise TypeError("it differs between the replicas")
    return constant


def _base_of(kind: Any) -> Any:
    """It must be all attributes and items, and own nothing. A bare object is only a marker."""
    base = dict if issubclass(kind, dict) else object
    built_in = {each for each in kind.__mro__ if each.__flags__ & _IS_BUILT_IN} - {Generic}
    is_plain = kind.__new__ is base.__new__ and built_in <= {base, object}
    if not is_plain or kind in (object, NotRelayed) or hasattr(kind, "__del__"):
        raise TypeError("not a plain class")
    return base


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
    """The context variables that have a name. Middleware keeps a tenant or a user in them."""
    values = {
        home: value
        for variable, value in copy_context().items()
        if not variable.name.startswith("txcoord") and (home := _home(variable))
    }
    # A library copes without its own, such as a tracer's span, and would trip over a stand-in.
    return {name: item for name, item in pack(values).items() if item or not _is_library(name)}


def unpack_context(packed: Mapping[str, Any]) -> None:
    for name, value in unpack(packed).items():
        if name.partition(":")[0] in sys.modules:
            _find(name).set(value)


def _home(value: object) -> str | None:
    """Its name as an attribute of a module, or of a module's class."""
    return _homes(len(sys.modules)).get(id(value), (None, None))[0]


@functools.lru_cache(1)
def _homes(_module_count: int) -> dict[int, tuple[str, object]]:
    """It holds each value, so that no other takes its id."""
    homes: dict[int, tuple[str, object]] = {}

    def note(prefix: str, owner: object) -> list[tuple[str, Any]]:
        items = list(getattr(owner, "__dict__", {}).items())
        for name, value in items:
            kind = type(value)
            if kind is ContextVar or not (kind.__flags__ & _IS_BUILT_IN or issubclass(kind, type)):
                homes.setdefault(id(value), (f"{prefix}{name}", value))
        return items

    for module_name, module in list(sys.modules.items()):
        for name, value in note(f"{module_name}:", module):
            if issubclass(type(value), type) and vars(value).get("__module__") == module_name:
                note(f"{module_name}:{name}.", value)
    return homes


def _is_library(home: str) -> bool:
    module = home.partition(":")[0]
    path = getattr(sys.modules[module], "__file__", None) or ""
    return module.partition(".")[0] in sys.stdlib_module_names or "-packages" in path
