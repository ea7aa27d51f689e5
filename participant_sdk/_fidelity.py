"""Finds what msgspec would drop, convert or shuffle in silence, between a value and its JSON."""

import copy
import dataclasses
from typing import Any

import msgspec


def unknown_field(plain: Any, typed: Any) -> str | None:
    """A field that some JSON has when decoded as `plain`, and loses when decoded as `typed`."""
    pairs: Any = ()
    if isinstance(plain, dict) and isinstance(typed, dict) and len(plain) <= len(typed):
        # By position, since typed keys need not be strings.
        pairs = zip(plain.values(), typed.values(), strict=False)
    elif isinstance(plain, dict) and (known := _by_json_name(typed)) is not None:
        if unknown := [name for name in plain if name not in known]:
            return str(unknown[0])
        pairs = ((value, known[name]) for name, value in plain.items())
    elif isinstance(plain, list) and isinstance(typed, list | tuple):
        pairs = zip(plain, typed, strict=False)
    elif isinstance(plain, list) and isinstance(typed, set | frozenset) and typed:
        # A set has lost the order, so an item passes if any of the set's classes knows all of it.
        kinds = {type(item): item for item in typed}.values()
        found = ([unknown_field(item, kind) for kind in kinds] for item in plain)
        return next((fields[0] for fields in found if all(fields)), None)
    for inner, inner_typed in pairs:
        if isinstance(inner, dict | list) and (field := unknown_field(inner, inner_typed)):
            return field
    return None


def _by_json_name(typed: Any) -> dict[Any, Any] | None:
    if isinstance(typed, msgspec.Struct):
        values = zip(typed.__struct_encode_fields__, msgspec.structs.astuple(typed), strict=True)
        return {typed.__struct_config__.tag_field: None, **dict(values)}
    if dataclasses.is_dataclass(typed):
        return {name: getattr(typed, name, None) for name in _attributes(typed)}
    return typed if isinstance(typed, dict) else None


def conversion(given: Any, read: Any) -> str | None:
    """Says what part of `given` became another kind of thing in `read`, its decoded JSON.

    Another value of the same type is the class's own doing, as in `__post_init__`.
    """
    if given == read:
        return None
    pairs: Any
    if isinstance(given, dict) and isinstance(read, dict):
        # A key that is no string comes back as one, and may then fall on another.
        if lost := [key for key in given if key not in read]:
            return f"a key of type {type(lost[0]).__name__} would read back as something else"
        pairs = ((value, read[key]) for key, value in given.items())
    elif isinstance(given, list | tuple) and isinstance(read, list | tuple):
        pairs = zip(given, read, strict=False)
    elif type(given) is not type(read):
        return f"a value of type {type(given).__name__} would read back as {type(read).__name__}"
    elif isinstance(given, set | frozenset):
        return "an item of a set would read back as another"
    else:
        pairs = ((getattr(given, n, None), getattr(read, n, None)) for n in _attributes(given))
    return next(filter(None, (conversion(*pair) for pair in pairs)), None)


def with_sorted_sets(value: Any) -> Any:
    """The same JSON in every process. msgspec's own `order=` would reorder dicts as well."""
    if isinstance(value, set | frozenset):
        return sorted(map(with_sorted_sets, value), key=msgspec.json.encode)
    if isinstance(value, dict):
        return {key: with_sorted_sets(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(with_sorted_sets, value))
    if names := _attributes(value):
        is_struct = isinstance(value, msgspec.Struct)
        assign: Any = msgspec.structs.force_setattr if is_struct else object.__setattr__
        value = copy.copy(value)
        for name in names:
            if hasattr(value, name):
                assign(value, name, with_sorted_sets(getattr(value, name)))
    return value


def _attributes(value: Any) -> tuple[str, ...]:
    if isinstance(value, msgspec.Struct):
        return value.__struct_fields__
    if dataclasses.is_dataclass(value):
        return tuple(field.name for field in dataclasses.fields(value))
    return ()
