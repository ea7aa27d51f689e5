"""One service's keys, each of which is an operation id."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NoReturn

from participant_sdk import sync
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
)
from participant_sdk._base.logs import logger
from participant_sdk._base.operation_ids import FullId
from participant_sdk._base.options import Outcome, TransactionOption
from participant_sdk._client import standing
from participant_sdk._client.block import Block
from participant_sdk._client.client import Client, connection_of
from participant_sdk._context import loop_thread
from participant_sdk._context.loop_thread import on_loop
from participant_sdk._context.scope import TOP, Scope, ambient_transaction
from participant_sdk.integrations._http import REPEAT_ELSEWHERE
from participant_sdk.integrations._idempotency.request import Request
from participant_sdk.integrations._serving.answers import Headers, Rejected, Response
from participant_sdk.integrations._serving.own import AtomicAttempt, OwnAttempt
from txcoord.wire import http_keys, ids

_MAX_WARNED_ROUTES = 1000
_REPEAT = "Repeat the request with the same Idempotency-Key."


class KeyedAttempt(OwnAttempt):
    """Its commit also saves the response."""

    # Headers and body together. In base64 that stays well within the limit of a stored result.
    max_bytes = 512 << 10
    limit = "that can be saved for an Idempotency-Key"
    repeat = _REPEAT
    in_doubt_status = 503

    def __init__(
        self, block: Block, scope: Scope, save_redirect: Callable[[Response], Awaitable[None]]
    ) -> None:
        super().__init__(block, scope)
        self._save_redirect = save_redirect

    def accepts(self, status: int) -> bool:
        return super().accepts(status) and status not in REPEAT_ELSEWHERE

    async def _decline(self, status: int, headers: Headers) -> Headers:
        await super()._decline(status, headers)
        if status in REPEAT_ELSEWHERE:
            location = [header for header in headers if header[0].lower() == b"location"]
            await self._save_redirect(Response(status, [*location, (b"content-length", b"0")]))
        return []

    async def _commit(self) -> None:
        self._block.store_result(Response(*self._head, self._held.whole()).to_saved())
        await super()._commit()

    def _advice_in_doubt(self) -> str:
        return _REPEAT


class Keys:
    def __init__(
        self, client: Client | sync.Client, service: str, wait: bool, timeout_s: float | None
    ) -> None:
        check_timeout(timeout_s)
        self._is_blocking = isinstance(client, sync.Client)
        if isinstance(client, sync.Client):
            client = client._client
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
        is_inside = ambient_transaction() and not AtomicAttempt.ambient()
        if is_inside or request.values(ids.HEADER_NAME.encode()):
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

    async def claim(self, caller: str, request: Request, body: bytes) -> KeyedAttempt | Response:
        """Begins the request's transaction, or returns the saved response. Raises Rejected."""
        if outer := AtomicAttempt.ambient():
            await outer.make_way()
        loop = await self._loop()
        return await on_loop(self._claim(caller, request, body), loop)

    async def _loop(self) -> asyncio.AbstractEventLoop:
        """A participant's client shares the participant's loop, which may not be the server's."""
        if self._is_blocking:
            return loop_thread.background_loop()
        for start in list(standing.dormant):
            await start()
        connection = connection_of(self._client)
        loop = connection.loop if connection.participant_name else None
        return loop if loop is not None and loop.is_running() else asyncio.get_running_loop()

    async def _claim(self, caller: str, request: Request, body: bytes) -> KeyedAttempt | Response:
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
                return KeyedAttempt(block, scope, partial(self._save_redirect, redirect_id))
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
            raise Rejected(409, f"The first request is still running. {_REPEAT}") from None
        except (CoordinatorUnavailable, Overloaded, TransactionAborted, TransactionInDoubt):
            raise Rejected(503, f"The request could not be started. {_REPEAT}") from None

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
    return FullId(http_keys.operation_id(*parts))
