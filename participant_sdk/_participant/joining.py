"""A call that reaches a participant over the application's own transport, with a header."""

import asyncio
from contextlib import ExitStack
from contextvars import Token
from typing import Any

from participant_sdk._base.errors import InvalidRequest, to_abort
from participant_sdk._context import loop_thread
from participant_sdk._context.accounting import LocalTransaction
from participant_sdk._context.scope import Scope, Transaction, handle_of, scope_variable
from participant_sdk._participant.branches import Branch
from participant_sdk._participant.host import ParticipantHost
from txcoord.wire import ids
from txcoord.wire.failures import Failure, fail, reasons


class Joining:
    """What `Participant.join` returns: one call that came with a txcoord-context header."""

    def __init__(self, host: ParticipantHost, header: str) -> None:
        self._host = host
        self._header = header
        self._token: Token[Scope] | None = None
        # Set from the join until `finish`.
        self._branch: Branch | None = None
        self.transaction: LocalTransaction
        self._blocking = ExitStack()
        self._failure: Failure | None = None

    def __enter__(self) -> Transaction:
        return self._blocking.enter_context(loop_thread.entered(self, self._host.loop))

    def __exit__(self, *ending: Any) -> None:
        self._blocking.__exit__(*ending)

    async def __aenter__(self) -> Transaction:
        self._token = scope_variable.set(await self.enter())
        return handle_of(self.transaction)

    async def enter(self, kind: str = "") -> Scope:
        """Joins, and returns the scope for the call's code. With `kind`, may raise Elsewhere."""
        if asyncio.get_running_loop() is not self._host.loop:
            return await loop_thread.on_loop(self.enter(kind), self._host.loop)
        parsed = ids.parse_header(self._header)
        if parsed is None:
            raise InvalidRequest("The txcoord-context header is malformed.")
        branch, context = await self._host.joins.join(*parsed, kind=kind)
        self.transaction = transaction = self._host.invocations.enter(branch)
        transaction.serves_request = True
        self._branch = branch
        return Scope(transaction, context.read_only, context.exclusive, context.depth + 1)

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._token is not None:
            scope_variable.reset(self._token)
        if self._branch is not None and (failure := await self.finish(error)) and error is None:
            raise to_abort(failure)

    async def fail(self, message: str) -> Failure | None:
        """Ends the call for an error status. An earlier failure stays the cause."""
        self.transaction.doom(fail(reasons.REASON_APPLICATION_ERROR, message))
        return await self.finish()

    async def finish(self, error: BaseException | None = None) -> Failure | None:
        """Ends the call, which must happen before its caller can learn that it succeeded.

        Returns why the transaction cannot commit, if that is known here. Repeating it is harmless.
        """
        if self._branch is None:
            return self._failure
        if asyncio.get_running_loop() is not self._host.loop:
            return await loop_thread.on_loop(self.finish(error), self._host.loop)
        transaction, branch, self._branch = self.transaction, self._branch, None
        if error is not None:
            transaction.fail_with(error)
        transaction.close()
        try:
            if transaction.failure is None:
                await transaction.settle()
        except asyncio.CancelledError as cancelled:
            transaction.doom_by(cancelled)
            raise
        finally:
            branch.running -= 1
            branch.calls += 1
            if transaction.failure is not None:
                self._host.branches.fail(branch, transaction.failure)
            self._failure = branch.failure
        return self._failure
