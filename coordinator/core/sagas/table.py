"""The unfinished sagas and enqueued calls. Finished sagas are only in the log."""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from coordinator.core.base.part import Base, Part
from coordinator.core.base.principals import scoped
from coordinator.core.base.records import Entry, Recovered
from coordinator.core.base.scopes import Scopes, scope_of
from coordinator.core.sagas import stored
from coordinator.core.sagas.saga import Saga
from coordinator.core.sagas.unfinished import Unfinished
from txcoord.v1 import saga_pb2 as wire

_STATUS_OF_STATE = {
    **dict.fromkeys(("stuck", "parked", "stuck call"), wire.SAGA_STATUS_STUCK),
    "compensating": wire.SAGA_STATUS_COMPENSATING,
}


@dataclass(slots=True)
class Kept:
    """What a saga added to the table's counts when it was last saved."""

    pieces: stored.Pieces | None = None
    size_bytes: int = 0
    gaps: int = 0
    state: str = ""


class Table(Part):
    def __init__(self, base: Base, recovered: Recovered, scopes: Scopes) -> None:
        super().__init__(base)
        self._scopes = scopes
        self._retention_ms = round(self.settings.operation_retention_s * 1000)
        # A saga leaves once its end is durable.
        self.unfinished = Unfinished()
        self.kept: dict[str, Kept] = {}
        self.size_bytes = 0
        # Counted as they change, since a scrape must not walk them all. By gaps and state.
        self.states: Counter[tuple[int, str]] = Counter()
        # Of enqueued calls: in all, by participant, and by order key in commit order.
        self.call_count = 0
        self.calls_to: Counter[str] = Counter()
        self.call_bytes_to: Counter[str] = Counter()
        self.lines: dict[str, OrderedDict[Saga, None]] = {}
        # Those of their operation ids. A saga may wait for longer than the log lists its scope.
        self.scopes_in_use: Counter[str] = Counter()
        found = sorted(stored.read_unfinished(recovered.entries), key=lambda f: f[0].sequence)
        self.last_sequence = found[-1][0].sequence if found else 0
        for saga, size_bytes, pieces in found:
            kept = self._add(saga)
            kept.pieces = pieces
            self._count(saga, kept, size_bytes + (pieces.size_bytes if pieces else 0))

    def is_paused(self, saga: Saga) -> bool:
        """Follows from the log's epochs, so no crash can come between a restore and the pause."""
        return saga.gaps != self.history.gaps

    def status(self, saga: Saga) -> wire.SagaStatus.ValueType:
        back = saga.is_compensating
        if saga.is_finished:
            return wire.SAGA_STATUS_COMPENSATED if back else wire.SAGA_STATUS_COMPLETED
        return self._status(saga.gaps, state_of(saga))

    def _status(self, gaps: int, state: str) -> wire.SagaStatus.ValueType:
        if gaps != self.history.gaps:
            return wire.SAGA_STATUS_PAUSED
        return _STATUS_OF_STATE.get(state, wire.SAGA_STATUS_RUNNING)

    def outlines(self) -> Iterator[tuple[str, wire.SagaStatus.ValueType, bool]]:
        """Of each that has yet to finish: id, status, and whether it is a call. It unpacks none."""
        for saga_id, kept in self.kept.items():
            if kept.state:
                yield saga_id, self._status(kept.gaps, kept.state), kept.state.endswith("call")

    def counts(self) -> Counter[str]:
        """By the names that `state_of` gives, and "paused" and "paused call"."""
        counts: Counter[str] = Counter()
        for (gaps, state), number in self.states.items():
            if state and gaps != self.history.gaps:
                state = "paused call" if state.endswith("call") else "paused"
            counts[state] += number
        return counts

    def first_in_line(self, order_key: str) -> Saga | None:
        return next(iter(self.lines.get(order_key, ())), None)

    def save(self, saga: Saga) -> None:
        """Puts the saga, as it is now, into the write that is collecting."""
        kept = self.kept.get(saga.id) or self._add(saga)
        size_bytes = self._save_call(saga) if saga.is_enqueued else self._save_saga(saga, kept)
        self._count(saga, kept, size_bytes)

    def _save_call(self, call: Saga) -> int:
        # Through restarts too, a call holds its key until the next one can see its writes.
        if call.is_finished and not (call.order_key and call.unseen):
            self._delete(call.id, stored.CALL)
            return 0
        body = stored.encode(call)
        self.effects.put_entry(Entry(call.id, stored.CALL, body.decode()))
        return len(body)

    def _save_saga(self, saga: Saga, kept: Kept) -> int:
        kind, expires_ms = stored.UNFINISHED, None
        if saga.is_finished:
            kind = stored.FINISHED_KINDS[self.status(saga)]
            expires_ms = self.clock.elapsed_ms + self._retention_ms
            for key in kept.pieces.written if kept.pieces else ():
                self._delete(key, stored.PIECE)
            saga.unseen, kept.pieces = [], None
        if kept.pieces is None:
            body = stored.encode(saga)
            if len(body) > stored.MAX_WHOLE_BYTES and not saga.is_finished:
                kept.pieces = stored.Pieces()
        if kept.pieces is not None:
            body = stored.head_of(saga)
            for entry in kept.pieces.take_changes(saga):
                self.effects.put_entry(entry)
        alias = alias_of(saga) or None
        self._scopes.note(scoped(saga.identity, saga.operation_id))
        self.effects.put_entry(Entry(saga.id, kind, body.decode(), expires_ms, alias))
        return len(body) + (kept.pieces.size_bytes if kept.pieces else 0)

    def _delete(self, key: str, kind: str) -> None:
        self.effects.put_entry(Entry(key, kind, "", self.clock.elapsed_ms))

    def _add(self, saga: Saga) -> Kept:
        kept = self.kept[saga.id] = Kept(gaps=saga.gaps)
        self.states[saga.gaps, ""] += 1
        self.scopes_in_use[_scope(saga)] += 1
        if saga.is_enqueued:
            self.call_count += 1
            self.calls_to[saga.steps[0].participant] += 1
            if saga.order_key:
                self.lines.setdefault(saga.order_key, OrderedDict())[saga] = None
        return kept

    def _count(self, saga: Saga, kept: Kept, size_bytes: int) -> None:
        self.unfinished.put(saga)
        self.size_bytes += size_bytes - kept.size_bytes
        if saga.is_enqueued:
            self.call_bytes_to[saga.steps[0].participant] += size_bytes - kept.size_bytes
        self.states[kept.gaps, kept.state] -= 1
        kept.size_bytes, kept.gaps, kept.state = size_bytes, saga.gaps, state_of(saga)
        self.states[kept.gaps, kept.state] += 1

    def remove(self, saga: Saga) -> None:
        self.unfinished.remove(saga)
        kept = self.kept.pop(saga.id)
        self.scopes_in_use[scope := _scope(saga)] -= 1
        if not self.scopes_in_use[scope]:
            del self.scopes_in_use[scope]
        self.size_bytes -= kept.size_bytes
        self.states[kept.gaps, kept.state] -= 1
        if saga.is_enqueued:
            self.call_count -= 1
            self.calls_to[saga.steps[0].participant] -= 1
            self.call_bytes_to[saga.steps[0].participant] -= kept.size_bytes
        if line := self.lines.get(saga.order_key):
            del line[saga]
            if not line:
                del self.lines[saga.order_key]


def _scope(saga: Saga) -> str:
    return scope_of(scoped(saga.identity, saga.operation_id))


def alias_of(saga: Saga) -> str:
    return saga.operation_id and stored.ALIAS_PREFIX + scoped(saga.identity, saga.operation_id)


def state_of(saga: Saga) -> str:
    if saga.is_finished:
        return ""
    due = saga.due
    is_parked = [step for step in due if step.parked]
    if saga.is_enqueued:
        return "stuck call" if saga.stuck or is_parked else "call"
    if is_parked or saga.stuck:
        return "parked" if is_parked else "stuck"
    if saga.is_compensating:
        return "compensating"
    return "waiting" if due and due[0].wait else "running"


def sagas_by_status(counts: Counter[str]) -> dict[str, int]:
    return {
        "running": counts["running"] + counts["waiting"],
        "compensating": counts["compensating"],
        "stuck": counts["stuck"] + counts["parked"],
        "paused": counts["paused"],
    }


def calls_by_status(counts: Counter[str]) -> dict[str, int]:
    return {
        "running": counts["call"],
        "stuck": counts["stuck call"],
        "paused": counts["paused call"],
    }
