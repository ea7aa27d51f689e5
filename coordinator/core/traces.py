"""What the core keeps of a traced transaction, until it is made into spans."""

from typing import NamedTuple

from coordinator.core.transaction import Transaction
from txcoord.wire.failures import Failure, reason_name

# Past this the oldest are dropped, as they all are where nothing exports them.
MAX_TRACES = 10_000
MAX_TRACEPARENT_LENGTH = 128


class Trace(NamedTuple):
    traceparent: str
    transaction_id: str
    branches: int
    began_s: float
    # Each is 0 if it never came to that.
    prepare_began_s: float
    voted_s: float
    ended_s: float
    # Empty for a commit.
    abort_reason: str


def trace_of(transaction: Transaction, abort: Failure | None, now_s: float) -> Trace:
    return Trace(
        transaction.context.traceparent if transaction.context else "",
        transaction.id,
        len(transaction.branches),
        transaction.began_s,
        transaction.prepare_began_s,
        transaction.voted_s,
        now_s,
        "" if abort is None else reason_name(abort.reason),
    )
