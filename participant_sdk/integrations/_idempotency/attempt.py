"""One run of the handler under a key: which answers commit, and what is said if none does."""

import typing
from collections.abc import Awaitable, Callable

from participant_sdk._base.errors import TransactionAborted, TransactionError, to_abort
from participant_sdk._client.block import Block
from participant_sdk._context.accounting import LocalTransaction
from participant_sdk._context.scope import Scope
from participant_sdk.integrations._http import REPEAT_ELSEWHERE
from participant_sdk.integrations._idempotency import answers
from participant_sdk.integrations._idempotency.answers import Response


class Attempt:
    """Takes the response piece by piece, and holds it until the commit has saved it.

    Each method may raise Rejected, after it has ended the transaction.
    """

    def __init__(
        self, block: Block, scope: Scope, save_redirect: Callable[[Response], Awaitable[None]]
    ) -> None:
        #: For the handler to run in.
        self.scope = scope
        self.is_open = True
        self.has_committed = False
        #: Whether the handler succeeded without any use of the transaction.
        self.joined_nothing = False
        self._block = block
        self._save_redirect = save_redirect
        self._transaction = typing.cast(LocalTransaction, scope.transaction)
        self._transaction.serves_request = True
        self._response = Response(0, [])
        self._body = bytearray()
        self._room_bytes = answers.MAX_RESPONSE_BYTES

    async def start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        """A status that reports no success aborts. Its response then goes out as it is."""
        if status < 400 and status not in REPEAT_ELSEWHERE:
            self._response = Response(status, headers)
            await self._take_room(sum(len(name) + len(value) + 16 for name, value in headers))
            return
        # A client takes a 4xx as final, though the handler may only have caught a deadlock.
        failure = self._block.failure if status < 500 else None
        await self.abort(
            to_abort(failure) if failure else RuntimeError(f"The handler answered {status}.")
        )
        if status in REPEAT_ELSEWHERE:
            location = [header for header in headers if header[0].lower() == b"location"]
            await self._save_redirect(Response(status, [*location, (b"content-length", b"0")]))

    async def add(self, chunk: bytes) -> None:
        await self._take_room(len(chunk))
        self._body += chunk

    async def commit(self) -> Response:
        response, transaction = self._response, self._transaction
        response.body = bytes(self._body)
        self._block.store_result(response.to_saved())
        self.is_open = False
        # Only this shows changes that a session has kept to itself.
        transaction.close()
        self.joined_nothing = transaction.is_unused
        try:
            await self._block.exit(None)
        except TransactionError as error:
            # If nothing was there to undo, the response is true, and an error would only ask for
            # the work to be done again.
            if not self.joined_nothing:
                raise answers.not_committed(error) from None
        self.has_committed = not transaction.wants_abort
        return response

    async def abort(self, cause: BaseException) -> None:
        """Raises Rejected only if a repeat may succeed."""
        if self.is_open:
            self.is_open = False
            await self._block.exit(cause)
            if isinstance(cause, TransactionAborted) and cause.retryable:
                raise answers.not_committed(cause)

    async def _take_room(self, size_bytes: int) -> None:
        self._room_bytes -= size_bytes
        if self._room_bytes < 0:
            await self.abort(rejection := answers.response_too_large())
            raise rejection
