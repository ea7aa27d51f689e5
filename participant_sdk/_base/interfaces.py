"""Interfaces: classes that declare a participant's methods, for its callers and for itself."""

import inspect
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any, TypedDict, TypeVar, Unpack, overload

from participant_sdk._base.options import TransactionOption
from participant_sdk._base.values import annotations, codec
from participant_sdk._base.values.decoder import Decoder

F = TypeVar("F", bound=Callable[..., Any])
_Variables = dict[Any, Any]

_OPTIONS = "_txcoord_options"


class MethodOptions(TypedDict, total=False):
    name: str
    read_only: bool
    exclusive: bool
    external: bool
    compensate: str | None


@overload
def method(option: F, /) -> F: ...


@overload
def method(
    option: TransactionOption | None = None, **options: Unpack[MethodOptions]
) -> Callable[[F], F]: ...


def method(option: Any = None, **options: Any) -> Any:
    """Gives a method of an interface the options of `Participant.method`."""
    if callable(option):
        return option
    if not isinstance(option, TransactionOption | None):
        raise TypeError(f"Expected a TransactionOption, not {option!r}.")
    if unknown := options.keys() - MethodOptions.__optional_keys__:
        raise TypeError(f"A method has no option `{min(unknown)}`.")

    def declare(function: F) -> F:
        setattr(function, _OPTIONS, {"option": option, **options})
        return function

    return declare


def options_of(function: object) -> dict[str, Any]:
    return getattr(function, _OPTIONS, {})


@dataclass(frozen=True)
class Declaration:
    """One method of an interface."""

    title: str
    # What the coordinator knows it as.
    name: str
    function: FunctionType
    # Without `self`.
    signature: inspect.Signature
    hints: dict[str, Any]


def declarations(interface: Any) -> dict[str, Declaration]:
    """By attribute. Raises TypeError for what could not be called over the wire."""
    members: dict[str, tuple[object, type]] = {}
    for base in reversed(bases_of(interface)):
        own = dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))
        members |= {attribute: (member, base) for attribute, member in own.items()}
    found, variables = {}, dict(_type_arguments(interface, {}))
    for attribute, (member, base) in members.items():
        if not attribute.startswith("_"):
            title = f"{interface.__name__}.{attribute}"
            try:
                found[attribute] = _declaration(title, attribute, member, variables[base])
            except (TypeError, NameError) as error:
                raise TypeError(f"{title} cannot be a method: {error}.") from None
    if not found:
        raise TypeError(f"The interface {interface.__name__} has no public methods.")
    return found


def bases_of(interface: Any) -> tuple[type, ...]:
    """With itself first."""
    kind = typing.get_origin(interface) or interface
    if not isinstance(kind, type):
        raise TypeError(f"An interface is a class, such as a Protocol, not {interface!r}.")
    return kind.__mro__


def _type_arguments(alias: Any, outer: _Variables) -> Iterator[tuple[type, _Variables]]:
    """What the type variables stand for in a class such as `Shelf[Book]`, and in its bases."""
    kind = typing.get_origin(alias) or alias
    arguments = [_fill(argument, outer) for argument in typing.get_args(alias)]
    variables = dict(zip(getattr(kind, "__parameters__", ()), arguments, strict=False))
    yield kind, variables
    aliases = {typing.get_origin(base): base for base in vars(kind).get("__orig_bases__", ())}
    for base in kind.__bases__:
        yield from _type_arguments(aliases.get(base, base), variables)


def _fill(hint: Any, variables: _Variables) -> Any:
    """Replaces its type variables. One that stands for nothing stays."""
    if isinstance(hint, TypeVar):
        return variables.get(hint, hint)
    # Pydantic's `Page[T]` is the class itself.
    is_alias = typing.get_origin(hint) or hasattr(hint, "__pydantic_generic_metadata__")
    if is_alias and variables.keys() & (open_ones := getattr(hint, "__parameters__", ())):
        return hint[tuple(variables.get(each, each) for each in open_ones)]
    return hint


def _declaration(
    title: str, attribute: str, function: object, variables: _Variables
) -> Declaration:
    if not isinstance(function, FunctionType):
        raise TypeError("the public members of an interface are `def`s that take `self`")
    name = options_of(function).get("name") or attribute
    codec.check_name(name, "method name")
    signature = inspect.signature(MethodType(function, object()))
    for parameter in signature.parameters.values():
        check_parameter(parameter)
    hints = {key: _fill(hint, variables) for key, hint in hints_of(function).items()}
    for hint in hints.values():
        Decoder(hint).check_is_carried()
    return Declaration(title, name, function, signature, hints)


def hints_of(function: Callable[..., Any]) -> dict[str, Any]:
    return typing.get_type_hints(inspect.unwrap(function), include_extras=True)


def check_parameter(parameter: inspect.Parameter) -> None:
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise TypeError(f"arguments are passed by name, which `{parameter}` does not allow")
    if annotations.is_constraint(parameter.default) and hasattr(parameter.default, "metadata"):
        raise TypeError(f"the Field of `{parameter.name}` belongs in Annotated[…], not its default")
