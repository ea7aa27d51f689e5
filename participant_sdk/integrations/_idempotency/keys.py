"""One service's keys, each of which is an operation id."""

import contextlib
import typing
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NoReturn

from participant_sdk._base.calls import check_timeout
from participant_sdk._base.errors import (
    AlreadyCommitted,
    CoordinatorUnavailable,
    OperationIdConflict,
    OperationInProgress,
    Overloaded,
    TransactionAborted,
    TransactionError,
    TransactionInDoubt,
    to_abort,
)
from participant_sdk._base.logs import logger
from participant_sdk._base.operation_ids import FullId
from participant_sdk._base.options import Outcome, TransactionOption
from participant_sdk._client.block import Block
from participant_sdk._client.client import Client, connection_of
from participant_sdk._context.accounting import LocalTransaction
from participant_sdk._context.scope import TOP, Scope, ambient_transaction
from participant_sdk.integrations._http import REPEAT_ELSEWHERE
from participant_sdk.integrations._idempotency import answers
from participant_sdk.integrations._idempotency.answers import EFFECTS, REPEAT, Rejected, Response
from participant_sdk.integrations._idempotency.request import Request, digest
from txcoord.wire import ids

_MAX_WARNED_ROUTES = 1000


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
            rejection = answers.Rejected(
                500,
                f"The response is over the limit of {answers.MAX_RESPONSE_BYTES >> 10} KiB that "
                f"can be saved for an Idempotency-Key, so the transaction aborted. {EFFECTS}",
            )
            await self.abort(rejection)
            raise rejection


class Keys:
    def __init__(self, client: Client, service: str, wait: bool, timeout_s: float | None) -> None:
        check_timeout(timeout_s)
        self._client = client
        self._service = service or connection_of(client).participant_name
        if not (self._service and isinstance(self._service, str)):
            raise ValueError(
                'Name the application, as in service="orders", or pass a participant\'s client. '
                "The name keeps its keys apart from those of others on the same coordinator."
            )
        self._wait = wait
        self._timeout_s = timeout_s
        self._warned_routes: set[str] = set()

    def check(self, request: Request, caller: object) -> str:
        """Returns the caller's name. Raises Rejected."""
        request.key()
        if ambient_transaction() or request.values(ids.HEADER_NAME.encode()):
            # The saved response would outlast an abort of the writes that it reports.
            raise Rejected(
                400,
                "A request that joins a transaction cannot have an Idempotency-Key. "
                "Give that transaction an operation id.",
            )
        if caller is None or caller == "":
            raise Rejected(403, "Only a caller who is signed in can send an Idempotency-Key.")
        if not isinstance(caller, str):
            raise TypeError(f"caller= must return a string, not {type(caller).__name__}.")
        return caller

    async def claim(self, caller: str, request: Request, body: bytes) -> Attempt | Response:
        """Begins the request's transaction, or returns the saved response. Raises Rejected."""
        key, fingerprint = request.key(), request.fingerprint(body)
        operation_id, nameless_id = _id(self._service, caller, key), _id("", caller, key)
        redirect_id = _id(operation_id, fingerprint)
        try:
            # Version 0.1 let an application with a plain client go without a name.
            if (
                not connection_of(self._client).participant_name
                and await self._is_used(nameless_id)
                and not await self._is_used(operation_id)
            ):
                await self._replay(nameless_id, request.nameless_fingerprint(body))
            with contextlib.suppress(OperationIdConflict):
                block, scope = await self._begin(operation_id, fingerprint)
                return Attempt(block, scope, partial(self._save_redirect, redirect_id))
            # The key is another request's, unless this one led to it or version 0.1 stored it.
            if await self._is_used(redirect_id):
                await self._replay(redirect_id, None)
            await self._replay(operation_id, request.exact_fingerprint(body))
        except AlreadyCommitted as committed:
            return Response.replay(committed.result)
        except OperationIdConflict:
            text = "This Idempotency-Key was used with another method, path, query or body."
            raise Rejected(422, text) from None
        except OperationInProgress:
            raise Rejected(409, f"The first request is still running. {REPEAT}") from None
        except (CoordinatorUnavailable, Overloaded, TransactionAborted, TransactionInDoubt):
            raise Rejected(503, f"The request could not be started. {REPEAT}") from None

    async def _is_used(self, operation_id: str) -> bool:
        outcome = await self._client.outcome(operation_id=operation_id, timeout=self._timeout_s)
        return outcome is Outcome.COMMITTED

    async def _replay(self, operation_id: str, fingerprint: str | None) -> NoReturn:
        """For an id that was seen to be taken. Raises AlreadyCommitted, or why not."""
        block, _ = await self._begin(operation_id, fingerprint)
        # The id has just become free. A repeat will find that.
        await block.end(freed := OperationInProgress("The key has just become free."))
        raise freed

    async def _begin(self, operation_id: str, fingerprint: str | None) -> tuple[Block, Scope]:
        block = self._client.transaction(
            TransactionOption.CREATE,
            operation_id=operation_id,
            request=fingerprint,
            wait=self._wait,
            timeout=self._timeout_s,
        )
        return block, await block.enter(TOP)

    async def _save_redirect(self, redirect_id: str, redirect: Response) -> None:
        """A repeat starts at the first address again, and by then the key is the second's."""
        with contextlib.suppress(TransactionError):
            block, _ = await self._begin(redirect_id, None)
            block.store_result(redirect.to_saved())
            await block.end(None)

    def warn_of_joining_nothing(self, route: str) -> None:
        if route not in self._warned_routes and len(self._warned_routes) < _MAX_WARNED_ROUTES:
            self._warned_routes.add(route)
            logger.warning(
                "%.300r served a request with an Idempotency-Key, but joined no participant. What "
                "it writes is outside the transaction, so a repeat after a failure can write it "
                "again. Make its database a participant.",
                route,
            )


def _id(*parts: str | bytes) -> FullId:
    """The service is its namespace. With the client's too, adding one would free every key."""
    return FullId(f"http/{digest(*parts)}")
