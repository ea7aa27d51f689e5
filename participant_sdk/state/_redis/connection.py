"""One connection to Redis, used only while the server is durable.

Whatever queues up during one round trip goes in the next, and so shares one sync of the disk.
"""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from redis import exceptions
from redis.asyncio import connection

from participant_sdk._base.errors import ResourceUnusable
from participant_sdk.state._redis import durability
from participant_sdk.state._redis.url import RedisUrl

Command = tuple[str | bytes | int, ...]

_TIMEOUT_S = 5.0
_CLOSED = "the connection is closed"
# CONFIG SET changes a server under its connections.
RECHECK_S = 1.0
# Waiting mends these: a failover, a restart, a slow script, or a full memory or disk.
_PASSING = (exceptions.ReadOnlyError, exceptions.OutOfMemoryError, exceptions.MasterDownError)
_PASSING_WORDS = ("BUSY", "MISCONF", "NOREPLICAS", "OOM", "READONLY")


@dataclass
class _Session:
    """From `open` to `close`. The next shares nothing with it, so no reply can go astray."""

    socket: connection.Connection
    # In the order of their replies. The first may be under way.
    queue: list[tuple[Command, asyncio.Future[Any]]] = field(default_factory=list)
    sender: asyncio.Task[None] | None = None

    async def exchange(self, commands: Sequence[Command]) -> list[Any]:
        await self.socket.send_packed_command(self.socket.pack_commands(commands))
        replies = []
        for _ in commands:
            try:
                replies.append(await self.socket.read_response())
            except exceptions.ResponseError as error:
                replies.append(error)
        return replies

    def answer(self, replies: Sequence[Any]) -> None:
        asked, self.queue = self.queue[: len(replies)], self.queue[len(replies) :]
        for (_, future), reply in zip(asked, replies, strict=False):
            if not future.done():
                future.set_result(reply)


class RedisConnection:
    """Raises ResourceUnusable, or ConnectionError for what may pass."""

    def __init__(self, url: RedisUrl, title: str) -> None:
        self._url = url
        self._title = title
        self._session: _Session | None = None
        self._check_due_s = 0.0
        self._has_passed = False
        # As of the last check.
        self.info: dict[str, str] = {}
        self.settings: dict[str, str] = {}

    def open(self) -> None:
        kind = connection.SSLConnection if self._url.uses_tls else connection.Connection
        self._session = self._session or _Session(
            kind(**self._url.keywords, protocol=2, socket_timeout=_TIMEOUT_S)
        )

    async def ask(self, *command: str | bytes | int) -> Any:
        if (session := self._session) is None:
            raise ConnectionError(_CLOSED)
        future = asyncio.get_running_loop().create_future()
        session.queue.append((command, future))
        if session.sender is None or session.sender.done():
            session.sender = asyncio.create_task(self._send_queued(session))
        if isinstance(reply := await future, Exception):
            raise self._explain(reply)
        return reply

    async def close(self) -> None:
        session, self._session = self._session, None
        if session is not None and session.sender is not None:
            session.answer([ConnectionError(_CLOSED)] * len(session.queue))
            session.sender.cancel()
            await asyncio.wait([session.sender])
            await session.socket.disconnect(nowait=True)

    async def _send_queued(self, session: _Session) -> None:
        while commands := [command for command, _ in session.queue]:
            try:
                if not session.socket.is_connected or time.monotonic() > self._check_due_s:
                    await self._check(session)
                session.answer(await session.exchange(commands))
            except Exception as error:
                session.answer([error] * len(commands))
                await session.socket.disconnect(nowait=True)

    async def _check(self, session: _Session) -> None:
        questions: list[Command] = [("CONFIG", "GET", name) for name in durability.REQUIRED]
        replies = await session.exchange([("INFO",), *questions])
        for reply in replies:
            if isinstance(reply, Exception) and _may_pass(reply):
                raise reply
        text = replies[0].decode(errors="replace") if isinstance(replies[0], bytes) else ""
        self.info = dict(line.partition(":")[::2] for line in text.splitlines())
        self.settings = durability.settings_in(self.info) | {
            name: reply[1].decode()
            for name, reply in zip(durability.REQUIRED, replies[1:], strict=True)
            if isinstance(reply, list) and reply
        }
        if self.info.get("loading") == "1":
            # Until it is done, INFO says that it has no append-only file.
            raise ConnectionError("the server is still loading its data")
        if self.info.get("cluster_enabled") == "1":
            raise self._unusable("the server is part of a Redis Cluster. Use a single server")
        if self.info.get("role") == "slave":
            cause = "the server is a replica. Name its primary"
            raise ConnectionError(cause) if self._has_passed else self._unusable(cause)
        if objection := durability.objection(self.settings, self._url.is_vouched_for):
            raise self._unusable(objection)
        if not self._has_passed and durability.is_writing_first_file(self.info):
            raise ConnectionError("the server is still writing its first append-only file")
        self._has_passed, self._check_due_s = True, time.monotonic() + RECHECK_S

    def _unusable(self, cause: str) -> ResourceUnusable:
        return ResourceUnusable(f"{self._title} cannot be used: {cause}.")

    def _explain(self, error: Exception) -> Exception:
        if isinstance(error, ResourceUnusable):
            return error
        if isinstance(error, exceptions.AuthenticationError):
            return self._unusable("the server refused the login. Check the URL's user and password")
        text = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        if password := self._url.keywords["password"]:
            # A server that lacks AUTH quotes its arguments.
            text = text.replace(f"'{password}'", "***")
        if "WRONGTYPE" in text:
            return self._unusable("its keys hold other data. Choose another database number")
        if isinstance(error, exceptions.ResponseError) and not _may_pass(error):
            return self._unusable(f"the server said: {text:.200}")
        return ConnectionError(f"{text:.200}")


def _may_pass(error: Exception) -> bool:
    # Before Redis 7, a script's error has the code in its middle.
    words = str(error).replace("-", " ").split()
    return isinstance(error, _PASSING) or any(word in words for word in _PASSING_WORDS)
