"""What a saga's function asks for its steps with."""

from collections.abc import Awaitable, Callable, Generator
from typing import Any, Generic, TypeVar, overload

from participant_sdk._base.options import Call
from participant_sdk._base.saga_values import Command, Parallel, Query, Sleep, Wait
from participant_sdk._participant.flows.history import History

T = TypeVar("T")

# A function that asks again this often after it was stopped has a bare `except` in a loop.
_MAX_STOPS = 1_000


class _Base:
    def __init__(self, history: History) -> None:
        self._history = history
        self._stops = 0

    @property
    def saga_id(self) -> str:
        """Unique, and the same in every replay."""
        return self._history.saga_id

    @property
    def operation_id(self) -> str | None:
        """What the saga was started under, with its namespace."""
        return self._history.operation_id

    def _will_not_stop(self) -> bool:
        self._stops += self._history.answer is not None
        return self._stops > _MAX_STOPS

    def _all(self, step: object, *, return_exceptions: bool = False) -> list[Any]:
        if isinstance(step, Parallel) and not step.steps:
            return []
        outcomes = self._history.ask(step)
        for outcome in outcomes:
            if isinstance(outcome, Exception) and not return_exceptions:
                raise outcome
        return outcomes


class Flow(_Base):
    """The first argument of a saga's function, and all that the function may await."""

    @overload
    def step(self, step: Call[T]) -> Awaitable[T]: ...

    @overload
    def step(self, step: Command | Query) -> Awaitable[Any]: ...

    def step(self, step: Call | Command | Query) -> Awaitable[Any]:
        """Runs it once, and gives its result. Raises TransactionAborted if it fails."""
        return _Asking(self, lambda: self._all(Parallel(step))[0])

    def parallel(
        self, *steps: Call | Command | Query, return_exceptions: bool = False
    ) -> Awaitable[list[Any]]:
        """Runs them side by side, until all have ended. Then it raises the first failure, if any.

        With `return_exceptions`, a failure takes the place of its step's result.
        """
        group = Parallel(*steps)
        return _Asking(self, lambda: self._all(group, return_exceptions=return_exceptions))

    def sleep(self, seconds: float) -> Awaitable[None]:
        """Goes on after that long, through any restart."""
        return _Asking(self, lambda: self._all(Sleep(seconds))[0])

    def wait(
        self, name: str, *, timeout: float | None = None, returns: Any = Any
    ) -> Awaitable[Any]:
        """Gives the value of the oldest unused signal of that name. Raises TimeoutError."""
        return _Asking(self, lambda: self._all(Wait(name, timeout=timeout, returns=returns))[0])


class _Asking(Generic[T]):
    """Unlike a coroutine, it shows whether it was ever awaited."""

    def __init__(self, flow: Flow, ask: Callable[[], T]) -> None:
        self._flow = flow
        self._ask: Callable[[], T] | None = ask
        flow._history.unawaited += 1

    def __await__(self) -> Generator[None, None, T]:
        if self._flow._will_not_stop():
            yield
        ask, self._ask = self._ask, None
        if ask is None:
            self._flow._history.refuse("It awaits one step twice.")
        self._flow._history.unawaited -= 1
        return ask()


class BlockingFlow(_Base):
    """`participant_sdk.Flow` without `await`, for a saga's function that is a plain `def`."""

    @overload
    def step(self, step: Call[T]) -> T: ...

    @overload
    def step(self, step: Command | Query) -> Any: ...

    def step(self, step: Call | Command | Query) -> Any:
        """Runs it once, and returns its result. Raises TransactionAborted if it fails."""
        return self._one(Parallel(step))

    def parallel(
        self, *steps: Call | Command | Query, return_exceptions: bool = False
    ) -> list[Any]:
        """Runs them side by side, until all have ended. Then it raises the first failure."""
        if self._will_not_stop():
            return [None] * len(steps)
        return self._all(Parallel(*steps), return_exceptions=return_exceptions)

    def sleep(self, seconds: float) -> None:
        """Goes on after that long, through any restart."""
        self._one(Sleep(seconds))

    def wait(self, name: str, *, timeout: float | None = None, returns: Any = Any) -> Any:
        """Returns the value of the oldest unused signal of that name. Raises TimeoutError."""
        return self._one(Wait(name, timeout=timeout, returns=returns))

    def _one(self, step: object) -> Any:
        # A thread cannot be dropped, so it is let out of its loop. Nothing that it does counts.
        return None if self._will_not_stop() else self._all(step)[0]
