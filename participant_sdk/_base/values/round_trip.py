"""Finds what msgspec would drop, convert or shuffle in silence, between a value and its JSON."""

import copy
import dataclasses
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Set
from datetime import datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property, lru_cache
from typing import Any
from uuid import UUID

import msgspec

from txcoord.wire.unset import MARK, into_keys

# JSON carries these as they are.
_ATOMS = frozenset((str, int, float, bool, type(None)))
_SEQUENCES = (list, tuple, deque)
_UNORDERED = (dict, set, frozenset)
_COLLECTIONS = (*_SEQUENCES, set, frozenset)
_MINUTE = timedelta(minutes=1)
_MISSING = object()
# Among the fields of every Pydantic model, and of nothing else.
_EXTRA = "__pydantic_extra__"


def loss(value: Any) -> str | None:
    """Says what part of a value no annotation could get back from its JSON."""
    items: Iterable[Any]
    if type(value) in _ATOMS:
        return None
    if isinstance(value, dict):
        for key in value:
            if type(key) is not str:
                return _loss_in_keys(value) or _first_loss(value.values())
        items = value.values()
    elif fields := _fields(type(value)):
        for name in fields:
            item = getattr(value, name, None)
            if type(item) not in _ATOMS and (found := loss(item)):
                return found
        return None
    elif isinstance(value, set | frozenset) and any(map(_unset, _walk(value))):
        return "a model in a set would not keep which of its fields are unset. Use a list"
    elif isinstance(value, _COLLECTIONS):
        items = value
    else:
        return _loss_in_time(value) if isinstance(value, datetime | time) else None
    return None if _ATOMS.issuperset(map(type, items)) else _first_loss(items)


def _first_loss(items: Iterable[Any]) -> str | None:
    return next(filter(None, map(loss, items)), None)


def _loss_in_keys(value: dict[Any, Any]) -> str | None:
    if len(set(map(type, value))) > 1:
        names = msgspec.json.decode(msgspec.json.encode(dict.fromkeys(value), enc_hook=str))
        if len(names) < len(value):
            return "two keys of a dict would become the same string. Use keys of one type"
    return _first_loss(value)


def _loss_in_time(value: datetime | time) -> str | None:
    name = type(value).__name__
    if value.tzinfo is None:
        if not value.fold:
            return None
        return (
            f"a {name} with fold=1 and no zone would read back as the earlier of the two. "
            "Use UTC, as in datetime.now(UTC)"
        )
    # Only a zone whose offset never changes can give it without a date.
    offset = value.tzinfo.utcoffset(None)
    if offset is None:
        return (
            f"a {name} in the zone {value.tzinfo} would read back without that zone's rules. "
            "Convert it to UTC or a fixed offset, as with astimezone(UTC), and keep the zone's "
            "name beside it"
        )
    if offset % _MINUTE:
        return f"a {name} would read back with its offset rounded to minutes. Convert it to UTC"
    return None


def unknown_field(plain: Any, typed: Any) -> str | None:
    """A field that some JSON has when decoded as `plain`, and loses when decoded as `typed`."""
    for part, read, known in _pairs(plain, typed):
        if known is not None:
            if unknown := [name for name in part if name not in known]:
                return str(unknown[0])
        elif isinstance(part, list) and isinstance(read, set | frozenset) and read:
            # A set has lost the order, so an item passes if any of the set's classes knows it all.
            kinds = {type(item): item for item in read}.values()
            for item in part:
                if all(fields := [unknown_field(item, kind) for kind in kinds]):
                    return fields[0]
    return None


def _pairs(plain: Any, typed: Any) -> Iterator[tuple[Any, Any, dict[Any, Any] | None]]:
    """The arrays and objects of some JSON, inner ones first, each with what it stands for."""
    typed = typed.root if getattr(typed, "__pydantic_root_model__", False) else typed
    inner: Iterable[tuple[Any, Any]] = ()
    if known := _by_json_name(plain, typed) if isinstance(plain, dict) else None:
        inner = ((item, known.get(name.removesuffix("\0"))) for name, item in plain.items())
    elif isinstance(plain, list) and isinstance(typed, _SEQUENCES):
        inner = zip(plain, typed, strict=False)
    for item, read in inner:
        if isinstance(item, dict | list):
            yield from _pairs(item, read)
    yield plain, typed, known


def _by_json_name(plain: dict[str, Any], typed: Any) -> dict[Any, Any] | None:
    if isinstance(typed, dict):
        # By position, where the keys became something other than strings.
        has_names = len(plain) > len(typed) or all(type(key) is str for key in typed)
        return typed if has_names else dict(zip(plain, typed.values(), strict=False))
    if isinstance(typed, msgspec.Struct):
        values = zip(typed.__struct_encode_fields__, msgspec.structs.astuple(typed), strict=True)
        return {typed.__struct_config__.tag_field: None, **dict(values)}
    known = {key: getattr(typed, name, None) for key, name in _names(typed).items()}
    return known if known or dataclasses.is_dataclass(typed) else None


def _names(value: Any) -> dict[str, str]:
    """The field that each key of its JSON may stand for."""
    fields = value.__pydantic_fields__ if is_model(type(value)) else {}
    aliases = {field.serialization_alias or name: name for name, field in fields.items()}
    return aliases | {name: name for name in _fields(type(value))}


def _unset(value: Any) -> set[str]:
    has_names = is_model(type(value)) and not value.__pydantic_root_model__
    return value.__pydantic_fields__.keys() - value.model_fields_set if has_names else set()


def mark_unset(plain: Any, model: Any) -> Any:
    """Every value is still written: a default may be random, changed in place, or another later."""
    for part, typed, known in _pairs(plain, model):
        if known and (unset := _unset(typed)):
            for key in part.keys() & {key for key, name in _names(typed).items() if name in unset}:
                part[key] = msgspec.Raw(MARK.encode() + msgspec.json.encode(part[key]))
    return plain


def restore_unset(text: str, value: Any) -> None:
    if MARK in text:
        plain = decode_plain(into_keys(text))
        for part, typed, known in _pairs(plain, value):
            if known and is_model(type(typed)):
                unset = {name for key, name in _names(typed).items() if f"{key}\0" in part}
                typed.model_fields_set.difference_update(unset)


def has_rounded_decimal(plain: Any, typed: Any) -> bool:
    """Whether a number of `plain`, which has Decimals for floats, went through a float."""
    exact = {each for each in _walk(plain) if isinstance(each, Decimal)}
    rounded = {Decimal(repr(float(each))) for each in exact} - exact
    return bool(rounded) and any(isinstance(v, Decimal) and v in rounded for v in _walk(typed))


def has_rounded_int(plain: Any, typed: Any) -> bool:
    """Whether an int of `plain` has more digits than the float that it became in `typed`."""
    large = Counter(n for n in _walk(plain) if type(n) is int and 2**53 < abs(n) < 2**1023)
    # Those that kept their digits may have a float beside them that is nearly the same.
    large -= Counter(n for n in _walk(typed) if isinstance(n, int) or _is_finite_decimal(n))
    floats = {each for each in _walk(typed) if isinstance(each, float)}
    return any(float(n) in floats and Decimal(repr(float(n))) != n != float(n) for n in large)


def _is_finite_decimal(value: Any) -> bool:
    return isinstance(value, Decimal) and value.is_finite()


def _walk(value: Any) -> Iterator[Any]:
    """The value, and all that it holds."""
    yield value
    if isinstance(value, dict):
        value = list(value.values())
    elif names := _fields(type(value)):
        value = [getattr(value, name, None) for name in names]
    for item in value if isinstance(value, _COLLECTIONS) else ():
        yield from _walk(item)


class Before:
    """Tells what an update left alone. Make it before the update, which changes `value` in place.

    `load` gives another copy of the value as it was. Most updates never need one.
    """

    def __init__(self, value: Any, load: Callable[[], Any]) -> None:
        # Keeps the objects alive, so that their ids stay theirs.
        self._objects = _objects(value)
        self._held = {id(each): _contents(each) for each in self._objects}
        self._load = load

    @cached_property
    def _copies(self) -> dict[int, Any]:
        return dict(zip(map(id, self._objects), _objects(self._load()), strict=False))

    def leaves_to_class(self, owner: Any, name: str, theirs: Any) -> bool:
        """Whether the class of `owner` is free to turn that attribute into `theirs`."""
        ours = getattr(owner, name, _MISSING)
        held = self._held.get(id(owner))
        if held is None:
            # The update made it, and could as well have passed its last values to the constructor.
            if not hasattr(owner, "__post_init__"):
                return False
            made = copy.copy(owner)
            made.__post_init__()
            return not SAME.change(getattr(made, name, _MISSING), theirs)
        # What cannot change in place need not equal its copy: it may be the time of the load.
        if isinstance(ours, Hashable) and not _objects(ours) and ours is held.get(name):
            return True
        return not SAME.change(ours, getattr(self._copies.get(id(owner)), name, _MISSING))


def _objects(value: Any) -> list[Any]:
    return [each for each in _walk(value) if _fields(type(each))]


def _contents(value: Any) -> dict[str, Any]:
    fields = {name: getattr(value, name, _MISSING) for name in _fields(type(value))}
    return fields | _attributes(value)


class Comparison:
    """Compares a value with what its JSON was decoded as.

    Unless `exact`, an int may become the equal float or Decimal that was declared, and a driver's
    subclass of UUID a UUID. Given the value as it was `before` an update, its classes may compute
    anew, as in `__post_init__`, what the update left alone.
    """

    def __init__(self, *, exact: bool = False, before: Before | None = None) -> None:
        self._exact = exact
        self._before = before

    def change(self, given: Any, read: Any) -> str | None:
        """Says what part of `given` became something else in `read`."""
        kind = type(given)
        if kind is not type(read):
            widens = isinstance(read, float | Decimal) if kind is int else isinstance(given, UUID)
            if widens and not self._exact and given == read:
                return None
            return (
                f"a value of type {kind.__name__} would read back as {type(read).__name__}. "
                "Annotate it with its exact type"
            )
        if fields := _fields(kind):
            return self._in_object(given, read, fields)
        if isinstance(given, _UNORDERED):
            return self._in_keyed(given, read)
        if isinstance(given, _SEQUENCES):
            if len(given) == len(read):
                return self._in_items(given, read)
        elif dataclasses.is_dataclass(kind):
            return self._in_object(given, read, ())
        # As text, since NaN equals nothing, and 1.10 equals 1.1.
        elif str(given) == str(read) if kind is Decimal else given == read:
            return None
        return f"a value of type {kind.__name__} would read back as another"

    def _in_items(self, given: Collection[Any], read: Collection[Any]) -> str | None:
        kinds = list(map(type, given))
        if _ATOMS.issuperset(kinds) and kinds == list(map(type, read)) and given == read:
            return None
        return next(filter(None, map(self.change, given, read)), None)

    def _in_keyed(self, given: Any, read: Any) -> str | None:
        twins = dict(zip(read, read, strict=True))
        if lost := [key for key in given if key not in twins]:
            what = "a key" if isinstance(given, dict) else "an item"
            return f"{what} of type {type(lost[0]).__name__} would read back as another, if at all"
        if len(read) > len(given):
            return f"a {type(given).__name__} would read back with more in it"
        if change := self._in_items(list(given), [twins[key] for key in given]):
            return change
        if isinstance(given, dict):
            return self._in_items(list(given.values()), [read[key] for key in given])
        return None

    def _in_object(self, given: Any, read: Any, fields: tuple[str, ...]) -> str | None:
        for name in fields:
            ours, theirs = getattr(given, name, _MISSING), getattr(read, name, _MISSING)
            if type(ours) is type(theirs) and type(ours) in _ATOMS and ours == theirs:
                continue
            change = self.change(ours, theirs)
            # With the same JSON, it is the decoding that changed it, and not the class.
            if change and not (_differ(ours, theirs) and self._is_computed(given, name, theirs)):
                return f"in `{name}`, {change}"
        if _EXTRA in fields and (names := _unset(given) ^ _unset(read)):
            return f"whether `{min(names)}` is set would be lost. Give it a value, under its name"
        for name, ours in _attributes(given).items():
            if name not in fields and not self._is_made_again(given, name, ours, read):
                return (
                    f"`{name}` is no field of {type(given).__name__}, so it would not be stored. "
                    "Check its spelling, or declare it with an annotation"
                )
        return None

    def _is_computed(self, given: Any, name: str, theirs: Any) -> bool:
        return self._before is not None and self._before.leaves_to_class(given, name, theirs)

    def _is_made_again(self, given: Any, name: str, ours: Any, read: Any) -> bool:
        """Whether the class itself brings back an attribute that is no field."""
        declared = getattr(type(given), name, None)
        if name == "__orig_class__" or isinstance(declared, cached_property):
            return True
        theirs = _attributes(read).get(name, _MISSING)
        if theirs is _MISSING:
            return False
        # A lock, say, equals no other.
        equals: object = type(ours).__eq__
        if equals is object.__eq__ and not isinstance(ours, Enum):
            return type(ours) is type(theirs)
        return bool(ours == theirs) or self._is_computed(given, name, theirs)


def _differ(one: Any, other: Any) -> bool:
    return msgspec.json.encode(one, enc_hook=repr) != msgspec.json.encode(other, enc_hook=repr)


def _attributes(value: Any) -> dict[str, Any]:
    attributes: dict[str, Any] = getattr(value, "__dict__", {})
    private: dict[str, Any] | None = getattr(value, "__pydantic_private__", None)
    return attributes | private if private else attributes


def with_sorted_sets(value: Any) -> Any:
    """The same JSON in every process. msgspec's own `order=` would reorder dicts as well."""
    if isinstance(value, set | frozenset):
        return sorted(map(with_sorted_sets, value), key=msgspec.json.encode)
    if isinstance(value, dict):
        return {key: with_sorted_sets(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(with_sorted_sets, value))
    if is_model(type(value)):
        return mark_unset(_sorted_like(value.model_dump(round_trip=True), dump_model(value)), value)
    is_struct = isinstance(value, msgspec.Struct)
    if is_struct or dataclasses.is_dataclass(value):
        assign: Any = msgspec.structs.force_setattr if is_struct else object.__setattr__
        value = copy.copy(value)
        for name in _fields(type(value)):
            if hasattr(value, name):
                assign(value, name, with_sorted_sets(getattr(value, name)))
    return value


def _sorted_like(typed: Any, plain: Any) -> Any:
    """Sorts the lists of `plain` that are sets in `typed`."""
    if not (isinstance(plain, dict | list) and isinstance(typed, dict | list | tuple | Set)):
        return plain
    if isinstance(typed, Set):
        return sorted(plain, key=msgspec.json.encode)
    if isinstance(plain, dict) != isinstance(typed, dict) or len(plain) != len(typed):
        return plain
    if isinstance(plain, dict) and isinstance(typed, dict):
        return dict(zip(plain, map(_sorted_like, typed.values(), plain.values()), strict=True))
    return list(map(_sorted_like, typed, plain))


def is_model(kind: type) -> bool:
    """Whether it is a Pydantic model, without importing Pydantic."""
    return hasattr(kind, "__pydantic_fields__") and hasattr(kind, "model_dump")


def dump_model(model: Any) -> Any:
    return model.model_dump(mode="json", round_trip=True, warnings=False)


def _find_fields(kind: Any) -> tuple[str, ...]:
    if issubclass(kind, msgspec.Struct):
        return tuple(kind.__struct_fields__)
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    if is_model(kind):
        return (*kind.__pydantic_fields__, _EXTRA)
    return tuple(field.name for field in getattr(kind, "__attrs_attrs__", ()))


_fields: Callable[[type], tuple[str, ...]] = lru_cache(maxsize=1024)(_find_fields)
# Takes any number, as a Decimal may be past the range of a float.
decode_plain = msgspec.json.Decoder(float_hook=str).decode
EXACT = Comparison(exact=True)
SAME = Comparison()
