"""A request that runs in a transaction, and whose response waits for that to end."""

import tempfile
import typing
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterator
from typing import IO, Any, TypeVar

from participant_sdk._context import loop_thread
from participant_sdk._context.accounting import LocalTransaction
from participant_sdk._context.loop_thread import on_loop
from participant_sdk._context.scope import Scope
from participant_sdk.integrations._serving.answers import EFFECTS, Headers, Rejected

T = TypeVar("T")

_MEMORY_BYTES = 4 << 20
_CHUNK_BYTES = 1 << 20


class Attempt(ABC):
    """Takes the response piece by piece: `start`, `add` for each chunk, and `commit`.

    Each may raise Rejected. Hand that, and any other error, to `abort`. Any loop may await them.
    """

    max_bytes = 1 << 30
    limit = "that can be held back"

    def __init__(self, scope: Scope) -> None:
        #: For the handler to run in.
        self.scope = scope
        #: For work that follows the response.
        self.scope_after = scope
        self.is_open = True
        self._transaction = typing.cast(LocalTransaction, scope.transaction)
        self._transaction.serves_request = True
        self._head: tuple[int, Headers] = (0, [])
        self._held = _Held()
        self._size_bytes = 0

    def accepts(self, status: int) -> bool:
        return status < 400

    async def start(self, status: int, headers: Headers) -> Headers:
        """A status that reports no success aborts. Send that response as it is, with these too."""
        if not self.is_open:
            return []
        if self.accepts(status):
            self._head = status, headers
            self._count(sum(len(name) + len(value) + 16 for name, value in headers))
            return []
        self.is_open = False
        return await on_loop(self._decline(status, headers), self._transaction.loop)

    def add(self, chunk: bytes) -> None:
        self._count(len(chunk))
        self._held.add(chunk)

    def start_blocking(self, status: int, headers: Headers) -> Headers:
        """A success needs no event loop."""
        return loop_thread.drive(self.start(status, headers), self._transaction.loop)

    @property
    def held_bytes(self) -> int:
        return self._held.size_bytes

    def held(self) -> Iterator[bytes]:
        """Gives up the chunks that were added."""
        held, self._held, self._size_bytes = self._held, _Held(), 0
        return held.chunks()

    async def commit(self) -> None:
        """Once it returns, the response may be sent."""
        self.is_open = False
        try:
            await on_loop(self._commit(), self._transaction.loop)
        except BaseException:
            self._held.close()
            raise

    async def abort(self, cause: BaseException) -> None:
        """Raises Rejected if that is the answer. It is harmless after the end."""
        if self.is_open:
            self.is_open = False
            self._held.close()
            await on_loop(self._abort(cause), self._transaction.loop)
        if isinstance(cause, Rejected):
            raise cause

    def _count(self, size_bytes: int) -> None:
        self._size_bytes += size_bytes
        if self._size_bytes > self.max_bytes:
            raise Rejected(
                500,
                f"The response is over the limit of {self.max_bytes >> 10:,} KiB {self.limit}, "
                f"so the transaction aborted. {EFFECTS}",
            )

    # On the transaction's loop

    @abstractmethod
    async def _decline(self, status: int, headers: Headers) -> Headers: ...

    @abstractmethod
    async def _commit(self) -> None: ...

    @abstractmethod
    async def _abort(self, cause: BaseException) -> None: ...


class _Held:
    """A body, in memory while it is small."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self._file: IO[bytes] = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115

    def add(self, chunk: bytes) -> None:
        self.size_bytes += self._file.write(chunk)

    def whole(self) -> bytes:
        self._file.seek(0)
        return self._file.read()

    def chunks(self) -> Iterator[bytes]:
        with self._file:
            self._file.seek(0)
            while chunk := self._file.read(_CHUNK_BYTES):
                yield chunk

    def close(self) -> None:
        self._file.close()

    __del__ = close


def wait(coroutine: Coroutine[Any, Any, T]) -> T:
    """For blocking middleware."""
    return loop_thread.run(coroutine, loop_thread.background_loop())
