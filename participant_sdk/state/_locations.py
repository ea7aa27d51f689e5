"""Where a state store may be: a folder, a URL, or a StateStorage of the user's."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from participant_sdk.state._redis import url as redis_url
from participant_sdk.state._sqlite import SqliteStorage
from participant_sdk.state.storage import StateStorage
from txcoord.storage.database_url import without_password

Location = str | os.PathLike[str] | StateStorage
# Taken for a folder, it would put the state on this disk, under a name that holds the secret.
_CONNECTION_STRING = re.compile(r"(?![/.~]).*\b(password|accountkey|sig)\s*=", re.IGNORECASE)


class Place(NamedTuple):
    # Has no secret in it.
    title: str
    # Takes a participant's name.
    storage_for: Callable[[str], StateStorage]


def locate(location: Location) -> Place:
    """Opens nothing. Raises TypeError, ValueError or ModuleNotFoundError."""
    if not isinstance(location, str | os.PathLike):
        if not hasattr(location, "write"):
            raise TypeError(
                f"{type(location).__name__} is not a path, a URL or a StateStorage. Wrap a "
                "key-value store in KeyValueBridge, and an Azure client in AzureTableStorage."
            )
        return Place(type(location).__name__, lambda _: location)
    text = os.fspath(location).strip()
    # A Path has turned "://" into ":/".
    scheme, is_url, rest = text.partition(":/")
    has_secret = _CONNECTION_STRING.match(text)
    if text and not has_secret and not (is_url and "/" not in scheme):
        folder = Path(location).expanduser().absolute()
        return Place(str(folder), lambda _: SqliteStorage(folder))
    kind = scheme.lower() if rest.startswith("/") else ""
    if kind.partition("+")[0] in ("postgresql", "postgres"):
        with _needing("PostgreSQL", "postgres"):
            from participant_sdk.state._postgres import PostgresStorage
        url = f"postgresql:/{rest}"
        return Place(without_password(url), functools.partial(PostgresStorage, url))
    if kind in ("redis", "rediss"):
        with _needing("Redis", "redis"):
            from participant_sdk.state._redis.store import redis_storage
        parsed = redis_url.parse(text)
        return Place(parsed.title, functools.partial(redis_storage, parsed))
    given = "a connection string" if has_secret else f'"{without_password(text)}"'
    raise ValueError(
        "A StateStore needs the path of a folder, or a string that starts with postgresql://, "
        f"redis:// or rediss://, not {given}."
    )


@contextlib.contextmanager
def _needing(server: str, extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"A StateStore in {server} needs {error.name}. "
            f'In the txcoord folder, run: pip install ".[{extra}]"'
        ) from None
