"""What the ready-made external methods share."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from participant_sdk._base.errors import TransactionNotAllowed
from participant_sdk._context.steps import Step, current_step

# How long a broker may stay silent. An attempt has 10 s by default.
BROKER_TIMEOUT_S = 5.0
_MAX_CAUSES = 4


class NotConfirmed(Exception):
    """The other system did not confirm the call, so it is made again with the same key."""


def required_step(name: str) -> Step:
    if (step := current_step()) is None:
        raise TransactionNotAllowed(
            f'"{name}" sent nothing, since a direct call has no idempotency key. '
            "Use tx.enqueue, or make it a step of a saga."
        )
    return step


def set_parameters(function: Callable[..., Any], parameters: Iterable[inspect.Parameter]) -> None:
    """For a function of `**arguments`, so that a call which does not fit is refused up front."""
    named = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    function.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
    function.__annotations__ = {p.name: p.annotation for p in named if p.annotation is not p.empty}


@contextmanager
def confirmed_by(whom: str) -> Iterator[None]:
    """Keeps only the kinds of an error and its causes. Their text may quote a URL or a header."""
    try:
        yield
    except NotConfirmed:
        raise
    except Exception as error:
        kinds: list[str] = []
        cause: BaseException | None = error
        while cause is not None and len(kinds) < _MAX_CAUSES:
            kinds.append(type(cause).__name__)
            cause = cause.__cause__ or cause.__context__
        causes = ", from ".join(dict.fromkeys(kinds))
        raise NotConfirmed(f"{whom} did not confirm: {causes}.") from None
