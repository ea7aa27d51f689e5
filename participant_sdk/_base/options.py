"""The plain values of the public interface."""

from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, overload

if TYPE_CHECKING:
    # The default lets `Call` stand alone. Only type checkers need this module.
    import typing_extensions

    Result = typing_extensions.TypeVar("Result", default=Any)
else:
    Result = TypeVar("Result")

P = ParamSpec("P")
T = TypeVar("T")


class TransactionOption(Enum):
    """How a method or a block relates to the caller's transaction. The values are the wire's."""

    CREATE = 1
    CREATE_OR_JOIN = 2
    JOIN = 3
    SUPPRESS = 4
    SUPPORTED = 5
    NOT_ALLOWED = 6


# The only ways out of a transaction.
LEAVING = (TransactionOption.CREATE, TransactionOption.SUPPRESS)


class Outcome(Enum):
    """What `Client.outcome` can say. Only COMMITTED and ABORTED are final."""

    COMMITTED = 1
    ABORTED = 2
    PENDING = 3
    UNKNOWN = 4


@dataclass(slots=True)
class Call(Generic[Result]):
    """A method and its arguments. The result is decoded as `returns`, else as plain JSON."""

    participant: str
    method: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    returns: Any = Any

    if TYPE_CHECKING:
        # A class gives the result its type. A union, say, is no class, and leaves it open.
        @overload
        def __init__(
            self,
            participant: str,
            method: str,
            arguments: Mapping[str, Any] = ...,
            returns: type[Result] = ...,
        ) -> None: ...

        @overload
        def __init__(
            self,
            participant: str,
            method: str,
            arguments: Mapping[str, Any] = ...,
            returns: object = ...,
        ) -> None: ...

        def __init__(self, *_: Any, **__: Any) -> None: ...

    @overload
    @staticmethod
    def of(
        method: Callable[P, Coroutine[Any, Any, T]], /, *arguments: P.args, **keywords: P.kwargs
    ) -> "Call[T]": ...

    @overload
    @staticmethod
    def of(method: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> "Call[T]": ...

    @staticmethod
    def of(method: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """The call that a proxy's method would send: `Call.of(stock.reserve, "lamp", 2)`."""
        if not hasattr(method, "as_call"):
            raise TypeError(
                "Call.of takes a proxy's method and then its arguments, as in "
                f'Call.of(stock.reserve, "lamp", 2), not a {type(method).__name__}.'
            )
        return method.as_call(*arguments, **keywords)
