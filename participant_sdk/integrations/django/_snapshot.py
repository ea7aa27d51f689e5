"""`snapshot()`: all queries of a block see one moment, on every alias."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

from participant_sdk._context.scope import Transaction
from participant_sdk.integrations.django import _participants, _settings
from participant_sdk.integrations.django._atomic import Atomic


def snapshot(*aliases: str, also: Sequence[str] = (), timeout: float | None = None) -> Atomic:
    """A read-only block or decorator on these aliases, or by default on all of txcoord's.

    `also` names the participants of other services that the block will call.
    """
    if len(aliases) == 1 and callable(aliases[0]):
        raise TypeError("As a decorator it needs its parentheses: @snapshot().")
    if isinstance(also, str):
        raise TypeError(f"also= takes a list of names, such as [{also!r}].")
    return Atomic(functools.partial(_block, aliases, also, timeout))


@contextlib.contextmanager
def _block(
    aliases: Sequence[str], also: Sequence[str], timeout: float | None
) -> Iterator[Transaction]:
    names = []
    for alias in aliases or _settings.aliases():
        names.append(_participants.participant(alias).name)
        _participants.open_database(alias)
    with _participants.client().snapshot(*names, *also, timeout=timeout) as handle:
        yield handle
