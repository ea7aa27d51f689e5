"""Interfaces: classes that declare a participant's methods, for its callers and for itself."""

import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any, TypedDict, TypeVar, Unpack, overload

from participant_sdk._base.options import TransactionOption
from participant_sdk._base.values import annotations, codec
from participant_sdk._base.values.decoder import Decoder

F = TypeVar("F", bound=Callable[..., Any])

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
    if not isinstance(interface, type):
        raise TypeError(f"An interface is a class, such as a Protocol, not {interface!r}.")
    members: dict[str, Any] = {}
    for base in reversed(interface.__mro__):
        members |= dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))
    found = {}
    for attribute, member in members.items():
        if not attribute.startswith("_"):
            title = f"{interface.__name__}.{attribute}"
            try:
                found[attribute] = _declaration(title, attribute, member)
            except (TypeError, NameError) as error:
                raise TypeError(f"{title} cannot be a method: {error}.") from None
    if not found:
        raise TypeError(f"The interface {interface.__name__} has no public methods.")
    return found


def _declaration(title: str, attribute: str, function: object) -> Declaration:
    if not isinstance(function, FunctionType):
        raise TypeError("the public members of an interface are `def`s that take `self`")
    name = options_of(function).get("name") or attribute
    codec.check_name(name, "method name")
    signature = inspect.signature(MethodType(function, object()))
    for parameter in signature.parameters.values():
        check_parameter(parameter)
    hints = hints_of(function)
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
