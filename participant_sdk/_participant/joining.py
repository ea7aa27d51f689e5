"""Work that reaches a participant by another way than a relayed call."""

import asyncio
from collections.abc import Mapping
from contextlib import ExitStack
from contextvars import Token
from typing import TYPE_CHECKING, Any, Self

from participant_sdk._base.errors import (
    AbortReason,
    InvalidRequest,
    TransactionAborted,
    TransactionEnded,
    TransactionRequired,
    to_abort,
)
from participant_sdk._context import loop_thread
from participant_sdk._context.transaction import Scope, Transaction, scope_variable
from participant_sdk._participant.branches import Branch, Stage
from participant_sdk._participant.invocations import root_cause
from txcoord.wire import ids
from txcoord.wire.failures import Failure

if TYPE_CHECKING:
    from participant_sdk._participant.host import ParticipantHost


class Work:
    """One use of a resource, in the ambient transaction. It counts as pending from creation."""

    __slots__ = ("_branch", "_host", "_transaction", "exclusive", "read_only", "transaction_id")

    def __init__(self, host: "ParticipantHost") -> None:
        transaction, self.read_only, self.exclusive = scope_variable.get()[:3]
        if transaction is None:
            raise TransactionRequired(
                f'The data of "{host.name}" can be used only inside a transaction.'
            )
        transaction._pending += 1
        self._host = host
        self._transaction = transaction
        self._branch: Branch
        self.transaction_id = transaction.id

    async def __aenter__(self) -> Self:
        transaction = self._transaction
        try:
            transaction._check_usable()
            branch = transaction._branches.get(self._host.branches) or await self._join()
            self._branch = branch
            self.check()
        except BaseException as error:
            self._end(error)
            raise
        branch.running += 1
        return self

    async def _join(self) -> Branch:
        transaction = self._transaction
        await transaction._started()
        branch = await self._host.join_ambient(transaction)
        # The handle accounts for the work from here on.
        branch.running -= 1
        branch.calls += 1
        transaction._branches[self._host.branches] = branch
        return branch

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._branch.running -= 1
        if error is not None and self._branch.failure is not None:
            self._transaction._doom(self._branch.failure)
        self._end(error)

    def _end(self, error: BaseException | None) -> None:
        self._transaction._pending -= 1
        if error is not None:
            self._transaction._doom_by(error)

    @property
    def turn(self) -> int:
        return self._branch.turn

    @property
    def may_follow(self) -> bool:
        return self._branch.may_follow

    def follow(self, leaders: Mapping[str, bool]) -> None:
        self._host.branches.follow(self._branch, leaders)

    def check(self) -> None:
        branch = self._branch
        if branch.stage is not Stage.ACTIVE:
            if branch.failure is not None:
                raise to_abort(branch.failure)
            raise TransactionEnded(f"Transaction {branch.id} is already committing.")

    def check_writable(self) -> None:
        if self.read_only:
            raise TransactionAborted(
                AbortReason.READ_ONLY_VIOLATED,
                f'Read-only work tried to write at "{self._host.name}".',
                transaction_id=self.transaction_id,
            )


class Joining:
    """What `Participant.join` returns: one call that came with a txcoord-context header."""

    def __init__(self, host: "ParticipantHost", header: str) -> None:
        self._host = host
        self._header = header
        self._token: Token[Scope] | None = None
        self._joined: tuple[Branch, Transaction] | None = None
        self._blocking = ExitStack()
        #: After `finish`: why the transaction cannot commit, if that is known here.
        self.failure: Failure | None = None

    def __enter__(self) -> Transaction:
        return self._blocking.enter_context(loop_thread.entered(self, self._host.loop))

    def __exit__(self, *ending: Any) -> None:
        self._blocking.__exit__(*ending)

    async def __aenter__(self) -> Transaction:
        parsed = ids.parse_header(self._header)
        if parsed is None:
            raise InvalidRequest("The txcoord-context header is malformed.")
        branch, context = await self._host.join(*parsed)
        transaction = self._host.invocations.handle(branch)
        transaction._serves_request = True
        self._joined = (branch, transaction)
        scope = Scope(transaction, context.read_only, context.exclusive, context.depth + 1)
        self._token = scope_variable.set(scope)
        return transaction

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._token is not None:
            scope_variable.reset(self._token)
        await self.finish(error)

    async def finish(self, error: BaseException | None = None) -> None:
        """Ends the call, which must happen before its caller can learn that it succeeded.

        Raises TransactionAborted if there is no `error` but the call failed all the same.
        """
        if self._joined is None:
            return
        (branch, transaction), self._joined = self._joined, None
        if error is not None:
            transaction._failure = root_cause(transaction, error)
        transaction._close()
        try:
            if transaction._failure is None:
                await transaction._settle()
        except asyncio.CancelledError as cancelled:
            transaction._doom_by(cancelled)
            raise
        finally:
            branch.running -= 1
            branch.calls += 1
            if transaction._failure is not None:
                self._host.branches.fail(branch, transaction._failure)
            self.failure = branch.failure
        if error is None and branch.failure is not None:
            raise to_abort(branch.failure)
