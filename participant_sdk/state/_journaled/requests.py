"""Repeats requests that fail for a while, and reports those that keep failing without secrets."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import ParamSpec, TypeVar

from participant_sdk._base.errors import ResourceUnusable
from txcoord.process.backoff import Backoff

P = ParamSpec("P")
T = TypeVar("T")

# How long a request is repeated. It is also how long a start waits for a server.
PATIENCE_S = 10.0
_TIMEOUT_S = 15.0
_BACKOFF = Backoff(0.02, 0.5)
# A URL's user and password, and its query, which is where a signature goes.
_SECRETS = re.compile(r"(?<=://)\S*@|\?\S+")


class Unreachable(Exception):
    pass


class Requests:
    def __init__(self, title: str) -> None:
        self.title = title
        # One was given up, so the next `open` only resumes, however the calls beside it ended.
        self.was_cut_off = False

    async def send(self, call: Callable[P, Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return await repeat(call, *args, **kwargs)
        except ResourceUnusable:
            raise
        except Exception as error:
            self.was_cut_off = True
            raise Unreachable(f"{self.title} cannot be used: {_describe(error)}") from None


async def repeat(call: Callable[P, Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T:
    """Also for each request of a group: a server that throttles seldom passes a whole group."""
    loop = asyncio.get_running_loop()
    deadline_s, failures = loop.time() + PATIENCE_S, 0
    while True:
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                return await call(*args, **kwargs)
        except Exception as error:
            if isinstance(error, ResourceUnusable) or loop.time() >= deadline_s:
                raise
        await asyncio.sleep(_BACKOFF.delay_s(failures))
        failures += 1


def _describe(error: Exception) -> str:
    silence = "It does not answer." if isinstance(error, TimeoutError) else type(error).__name__
    line = _SECRETS.sub("", str(error).strip().partition("\n")[0])[:300] or silence
    return "".join(c if c.isprintable() else "?" for c in line)
