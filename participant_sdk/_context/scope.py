"""The ambient transaction: the one that the running code is part of, without naming it."""

from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from participant_sdk._base.errors import TransactionNotAllowed
from participant_sdk._context.accounting import LocalTransaction
from txcoord.v1.coordinator_pb2 import CallContext

T = TypeVar("T")

_RUN_OUTSIDE = (
    "This work was asked for in transaction {}, but is run by a task outside it. Await it in the "
    "transaction's own code, or ask for it under TransactionOption.SUPPRESS."
)


@dataclass(slots=True)
class SuppressedScope:
    """A SUPPRESS block. Once it is over, nobody waits for the tasks that it left running."""

    is_over: bool = False


class Scope(NamedTuple):
    """Where the running code stands. It is inherited by the tasks that the code starts."""

    transaction: LocalTransaction | None = None
    read_only: bool = False
    exclusive: bool = False
    depth: int = 0
    # A transaction that waits for this code without including it.
    parent_id: str = ""
    suppressed: SuppressedScope | None = None

    @property
    def is_detached(self) -> bool:
        return self.suppressed is not None and self.suppressed.is_over

    def outside(self) -> "Scope":
        """The scope of work that leaves the transaction."""
        if self.transaction is None:
            return Scope(depth=self.depth, parent_id=self.parent_id, suppressed=self.suppressed)
        self.transaction.check_may_call()
        self.transaction.has_called_out = True
        return Scope(depth=self.depth, parent_id=self.transaction.id)

    def check_inside(self, transaction: LocalTransaction, complaint: str = _RUN_OUTSIDE) -> None:
        """For work that was asked for in `transaction`, and is about to run in this scope."""
        if self.transaction is None or self.transaction.id != transaction.id:
            transaction.refuse(TransactionNotAllowed(complaint.format(transaction.id)))

    def to_wire(self) -> CallContext:
        return CallContext(
            read_only=self.read_only,
            exclusive=self.exclusive,
            depth=self.depth,
            parent_id=self.parent_id,
            detached=self.is_detached,
        )


TOP = Scope()
scope_variable: ContextVar[Scope] = ContextVar("txcoord_scope", default=TOP)


def ambient_transaction() -> LocalTransaction | None:
    return scope_variable.get().transaction


def refuse_inside(message: str) -> None:
    """For what can never be part of a transaction."""
    if transaction := scope_variable.get().transaction:
        transaction.check_open()
        transaction.refuse(TransactionNotAllowed(message))


def promised(start: Callable[[], Coroutine[Any, Any, T]]) -> Coroutine[Any, Any, T]:
    """Binds work to the transaction in which it is asked for, whichever task then awaits it."""
    transaction = scope_variable.get().transaction
    if transaction is None:
        return start()
    # Counted from now, so that work which is never awaited stops the commit.
    transaction.start_work()
    return _keep(transaction, start)


async def _keep(transaction: LocalTransaction, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
    try:
        scope_variable.get().check_inside(transaction)
        return await start()
    finally:
        transaction.end_work()
