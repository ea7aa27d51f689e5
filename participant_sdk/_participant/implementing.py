"""Checks an object against an interface, and makes a participant's methods of it."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from participant_sdk._base.interfaces import (
    Declaration,
    bases_of,
    declarations,
    hints_of,
    options_of,
)


def methods_of(
    interface: type, implementation: object
) -> Sequence[tuple[Callable[..., Any], dict[str, Any]]]:
    """Each function with its options. Raises one TypeError that lists every mismatch."""
    declared = declarations(interface)
    if isinstance(implementation, type):
        raise TypeError(f"Give an instance of {implementation.__name__}, not the class.")
    methods, faults = [], []
    for attribute, declaration in declared.items():
        function: Any = getattr(implementation, attribute, None)
        # A subclass of the interface inherits its empty bodies.
        empty = [vars(base).get(attribute) for base in bases_of(interface)]
        if not callable(function) or getattr(function, "__func__", function) in empty:
            faults.append(f"it has no method `{attribute}`")
            continue
        faults += [f"`{attribute}` {fault}" for fault in _mismatches(declaration, function)]
        # The implementation runs, under the interface's annotations.
        method: Any = partial(function)
        method.__signature__, method.__annotations__ = declaration.signature, declaration.hints
        methods.append((method, options_of(declaration.function) | {"name": declaration.name}))
    if faults:
        raise TypeError(
            f"{type(implementation).__name__} does not implement {interface.__name__}: "
            f"{'; '.join(faults)}."
        )
    return methods


def _mismatches(declaration: Declaration, function: Callable[..., Any]) -> Iterator[str]:
    if options_of(function) not in ({}, options_of(declaration.function)):
        yield "has options of its own, which belong on the interface"
    signature, declared = inspect.signature(function), declaration.signature.parameters
    required = [name for name, each in declared.items() if each.default is each.empty]
    try:
        for names in (declared, required):
            signature.bind(**dict.fromkeys(names))
    except TypeError as error:
        yield f"cannot take the interface's arguments ({error})"
        return
    for name in [name for name in declared if name in signature.parameters]:
        ours, theirs = declared[name].default, signature.parameters[name].default
        if ours not in (inspect.Parameter.empty, ..., theirs):
            yield f"has the default {theirs!r} for `{name}`, and the interface {ours!r}"
    try:
        hints = hints_of(function)
    except (NameError, TypeError) as error:
        yield f"has annotations that cannot be read ({error})"
        return
    for name in (*declared, "return"):
        ours, theirs = declaration.hints.get(name, Any), hints.get(name, Any)
        is_generic = isinstance(theirs, TypeVar) or getattr(theirs, "__parameters__", None)
        # Two `Field(gt=0)` are never equal, but they print alike.
        if not is_generic and theirs not in (Any, ours) and repr(theirs) != repr(ours):
            spell = inspect.formatannotation
            yield f"has {spell(theirs)} for `{name}`, and the interface {spell(ours)}"
