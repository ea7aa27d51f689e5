"""Finds everything that an annotation names, at any depth."""

import dataclasses
import typing
from collections.abc import Iterable
from typing import Any, ClassVar, Literal

import msgspec
import msgspec.inspect

_PLAIN: tuple[object, ...] = ("", 0, 0.0, [], {})


def parts(kind: Any) -> list[Any]:
    """The types in `kind` and in the fields of its classes, and their `Annotated` metadata."""
    found: dict[int, Any] = {}
    stack = [kind]
    while stack:
        part = stack.pop()
        if id(part) not in found:
            found[id(part)] = part
            stack += _inside(part)
    return list(found.values())


def _inside(part: Any) -> Iterable[Any]:
    if origin := typing.get_origin(part):
        return () if origin in (ClassVar, Literal) else (origin, *typing.get_args(part))
    if not isinstance(part, type):
        # What a NewType, a `type` statement or a TypeVar stands for.
        names = ("__supertype__", "__value__", "__bound__")
        return [getattr(part, name) for name in names if hasattr(part, name)]
    if fields := getattr(part, "__pydantic_fields__", None):
        return [each for field in fields.values() for each in (field.annotation, *field.metadata)]
    if dataclasses.is_dataclass(part):
        # A default may be a `pydantic.Field(gt=0)`.
        defaults = [f.default for f in dataclasses.fields(part) if is_constraint(f.default)]
        return [*_hints(part).values(), *defaults]
    has_fields = issubclass(part, msgspec.Struct | tuple | dict) or hasattr(part, "__attrs_attrs__")
    return _hints(part).values() if has_fields else ()


def _hints(kind: type) -> dict[str, Any]:
    variables = {each.__name__: each for each in getattr(kind, "__type_params__", ())}
    return typing.get_type_hints(kind, localns=variables or None, include_extras=True)


def foreign_class(kind: Any) -> type | None:
    """A class in `kind` that msgspec cannot make, and that no plain JSON is an instance of."""
    seen = set()
    stack: list[Any] = [msgspec.inspect.type_info(kind)]
    while stack:
        node = stack.pop()
        if isinstance(node, msgspec.inspect.CustomType):
            named = typing.get_origin(node.cls) or node.cls
            if not any(isinstance(plain, named) for plain in _PLAIN):
                return named
        elif isinstance(node, tuple):
            stack += node
        elif (
            isinstance(node, msgspec.inspect.Type | msgspec.inspect.Field) and id(node) not in seen
        ):
            seen.add(id(node))
            stack += msgspec.structs.astuple(node)
    return None


def is_constraint(part: Any) -> bool:
    """Whether it is one of those that Pydantic enforces and msgspec would ignore."""
    return not isinstance(part, type) and any(
        base.__module__.partition(".")[0] in ("pydantic", "annotated_types")
        and base.__name__ not in ("DocInfo", "Unit")
        for base in type(part).__mro__
    )


def needs_pydantic(part: Any) -> bool:
    return (
        is_constraint(part)
        or hasattr(part, "__get_pydantic_core_schema__")
        or hasattr(part, "__pydantic_validator__")
    )


def has_late_fields(found: list[Any]) -> bool:
    """Whether some dataclass field has `init=False`, and msgspec can be left to read them all."""
    classes = [part for part in found if isinstance(part, type) and dataclasses.is_dataclass(part)]
    fields = [(kind, field) for kind in classes for field in dataclasses.fields(kind)]
    late = [_hints(kind)[field.name] for kind, field in fields if not field.init]
    return bool(late) and not (
        any(is_constraint(field.default) for _, field in fields)
        or any(needs_pydantic(part) for hint in late for part in parts(hint))
    )


def unannotated_container(kind: Any) -> str | None:
    """A list, dict or set that looks like a field, but that all instances share."""
    for part in parts(kind):
        if isinstance(part, type) and (
            dataclasses.is_dataclass(part) or issubclass(part, msgspec.Struct)
        ):
            annotated = {n for base in part.__mro__ for n in getattr(base, "__annotations__", ())}
            for name in dir(part):
                is_exempt = name in annotated or name.startswith("__") or name.isupper()
                if not is_exempt and isinstance(getattr(part, name, None), list | dict | set):
                    return f"{part.__name__}.{name}"
    return None
