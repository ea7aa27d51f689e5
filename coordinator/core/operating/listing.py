"""Lists the transactions that have not ended, and those with a heuristic outcome."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import islice
from typing import NamedTuple, TypeAlias

from coordinator.core.parts import Parts
from coordinator.core.transactions.confirmations import Confirmation
from coordinator.core.transactions.transaction import Phase, Transaction
from txcoord.v1 import monitor_pb2 as wire
from txcoord.wire import ids, limits

State: TypeAlias = wire.TransactionState.ValueType

# With names of 256 bytes, a full page stays under 3 MiB.
_MAX_LISTED = 1_000
_MAX_NAMES = 5
_DEFAULT_LISTED = 100


class _Row(NamedTuple):
    transaction_id: str
    state: State
    began_s: float | None
    participants: Collection[str]
    waiting_for: Collection[str]


def list_transactions(
    parts: Parts, request: wire.ListTransactionsRequest
) -> wire.ListTransactionsResponse:
    if request.limit > _MAX_LISTED:
        raise limits.invalid(f"A listing holds at most {_MAX_LISTED:,} transactions.")
    if name := request.participant:
        parts.participants.known(name)
    after = (-1, "")
    if request.after_id:
        limits.check_transaction_id(request.after_id)
        after = _order(request.after_id)
    states = set(request.states)
    # A heuristic transaction may be unconfirmed too. The graver row comes later, and wins.
    rows = {
        row.transaction_id: row
        for row in _rows(parts)
        if (not states or row.state in states)
        and (not name or name in row.participants or name in row.waiting_for)
        and _order(row.transaction_id) > after
    }
    page = heapq.nsmallest(request.limit or _DEFAULT_LISTED, rows, key=_order)
    response = wire.ListTransactionsResponse(remaining=len(rows) - len(page))
    for row in map(rows.__getitem__, page):
        response.transactions.add(
            transaction_id=row.transaction_id,
            state=row.state,
            age_s=None if row.began_s is None else parts.clock.now_s - row.began_s,
            participants=islice(row.participants, _MAX_NAMES),
            waiting_for=islice(row.waiting_for, _MAX_NAMES),
        )
    return response


def _order(transaction_id: str) -> tuple[int, str]:
    return ids.stamp_of(transaction_id), transaction_id


def _rows(parts: Parts) -> Iterator[_Row]:
    for t in parts.transactions.open.values():
        yield _Row(t.id, state_of_open(t), t.began_s, t.branches, awaited(t))
    for c in parts.confirmations.pending.values():
        if c.unacknowledged:
            writers, silent = [m.name for m in c.writers], [m.name for m in c.unacknowledged]
            yield _Row(c.transaction_id, state_of_commit(parts, c), c.began_s, writers, silent)
    troubled: defaultdict[tuple[str, State], list[str]] = defaultdict(list)
    for participant in parts.participants.records.values():
        for transaction_id in participant.all_in_doubt():
            troubled[transaction_id, wire.TRANSACTION_STATE_IN_DOUBT].append(participant.name)
    for found in parts.confirmations.heuristics:
        troubled[found.transaction_id, wire.TRANSACTION_STATE_HEURISTIC].append(found.participant)
    for (transaction_id, state), names in troubled.items():
        yield _Row(transaction_id, state, None, names, ())


def state_of_open(transaction: Transaction) -> State:
    return wire.TransactionState.Value(f"TRANSACTION_STATE_{transaction.phase.shown.name}")


def state_of_commit(parts: Parts, confirmation: Confirmation) -> State:
    if parts.confirmations.is_stuck(confirmation):
        return wire.TRANSACTION_STATE_STUCK
    return wire.TRANSACTION_STATE_CONFIRMING


def awaited(transaction: Transaction) -> list[str]:
    """The participants that have to attach, answer or vote."""
    if transaction.parked_on is not None:
        return [transaction.parked_on.name]
    if transaction.phase.shown is Phase.PREPARING:
        return [name for name, branch in transaction.branches.items() if not branch.ballot]
    return list(dict.fromkeys(call.participant.name for call in transaction.invocations.values()))
