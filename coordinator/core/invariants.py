"""Works out afresh what the core only counts as it goes, and compares. For use between events."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain

from coordinator.core.base.effects import BrokenInvariant
from coordinator.core.parts import Parts
from coordinator.core.sagas.lanes import Lane
from coordinator.core.sagas.table import state_of
from coordinator.core.transactions.operations import operation_id_of
from coordinator.core.transactions.shares import awaited_by
from coordinator.core.transactions.transaction import Phase


def check_invariants(parts: Parts) -> None:
    for what, kept, found in chain(
        _of_transactions(parts), _of_bytes(parts), _of_participants(parts), _of_sagas(parts)
    ):
        if kept != found:
            raise BrokenInvariant(f"The core has {kept!r} for {what}, but there are {found!r}.")


# What it is, the core's figure, and the true one.
_Checks = Iterator[tuple[str, object, object]]


def _of_transactions(parts: Parts) -> _Checks:
    transactions, calls = parts.transactions, parts.standalone.open.values()
    undecided, links = transactions.open.values(), transactions.early_release.links
    held_bytes = sum(t.size_bytes for t in undecided) + sum(call.size_bytes for call in calls)
    yield "open bytes", transactions.open_bytes, held_bytes
    yield "standalone calls", transactions.standalone_calls, len(calls)
    claims = {
        (key, c.transaction.id) for key, own in parts.operations.attempts.items() for c in own
    }
    yield "claims", claims, {(key, t.id) for t in undecided if (key := operation_id_of(t))}
    yield "links", {t.id for t in links}, {t.id for t in undecided if t in links}
    held = Counter(name for s in parts.snapshots.uncut.values() if s.hold for name in s.listed)
    yield "holds", transactions.holds.names, held
    waiting = transactions.holds.waiting
    yield "commits that nothing holds", [], [t.id for t in waiting if not held.keys() & waiting[t]]
    edges = {(p.id, t.id) for t, own in links.items() for p in own.predecessors}
    yield "edges", edges, {(t.id, d.id) for t, own in links.items() for d in own.dependents}
    for t in undecided:
        own = transactions.early_release.of(t)
        yield "a held failure", t.phase is Phase.FAILING, own.held_failure is not None
        if t.phase > Phase.ACTIVE:
            yield "votes missing", t.votes_missing, sum(not b.ballot for b in t.branches.values())
        if t.phase in (Phase.VOTED, Phase.DECIDING):
            is_waiting = t in transactions.queued or t in transactions.holds.waiting
            is_queued = t.phase is Phase.VOTED and is_waiting
            awaited = (t.votes_missing, bool(own.predecessors) or is_queued)
            yield "votes and predecessors awaited", (0, t.phase is Phase.VOTED), awaited


def _of_bytes(parts: Parts) -> _Checks:
    shares, limits, effects = parts.transactions.shares, parts.settings.bytes, parts.effects
    used: Counter[str] = Counter()
    for t, (size_bytes, names) in shares.charges.items():
        yield f"whether {t.id} is open", True, t.id in parts.transactions.open
        used.update(dict.fromkeys(names, size_bytes))
    for call in parts.standalone.open.values():
        used[call.participant.name] += call.size_bytes * (call.size_bytes > limits.small)
    yield "shares", shares.used_bytes, used
    yield "shares overrun", [], [name for name in used if used[name] > limits.per_participant]
    for t in parts.transactions.open.values():
        if t.size_bytes > limits.small and t.phase in (Phase.ONE_ROUND, Phase.PREPARING):
            size_bytes, names = shares.charges.get(t, (0, ()))
            is_charged = size_bytes == t.size_bytes and set(awaited_by(t)) <= set(names)
            yield f"whether {t.id} is charged", True, is_charged
    yield "bytes that await a write", effects.queued_bytes, sum(n for n, _ in effects.queued)


def _of_participants(parts: Parts) -> _Checks:
    undecided, calls = parts.transactions.open.values(), parts.standalone.open.values()
    loads = Counter(b.attachment.participant for t in undecided for b in t.branches.values())
    loads.update(p for c in parts.confirmations.pending.values() for p in c.unacknowledged)
    loads.update(call.participant for call in calls if call.attachment)
    routed = [*calls, *(c for t in undecided for c in (t.one_shot, *t.invocations.values()) if c)]
    for name, participant in parts.participants.records.items():
        yield f"the load on {name}", participant.load, loads[participant]
        parked = {work for work in participant.parked if not isinstance(work, Lane)}
        yield f"work parked on {name}", parked, {c for c in routed if c.parked_on is participant}


def _of_sagas(parts: Parts) -> _Checks:
    table, lanes = parts.sagas.table, parts.sagas.lanes
    sagas, kept = table.unfinished.values(), table.kept.values()
    yield "saga bytes", table.size_bytes, sum(own.size_bytes for own in kept)
    yield "saga states", +table.states, Counter((saga.gaps, state_of(saga)) for saga in sagas)
    calls = [saga for saga in sagas if saga.is_enqueued]
    yield "enqueued calls", +table.calls_to, Counter(call.steps[0].participant for call in calls)
    lined_up = {(key, call.id) for key, line in table.lines.items() for call in line}
    yield "ordered calls", lined_up, {(c.order_key, c.id) for c in calls if c.order_key}
    attempts = parts.sagas.runner.attempts
    running = Counter(step.participant for own in attempts.values() for step in own)
    yield "running steps", lanes.running, running.total()
    for name, lane in lanes.by_participant.items():
        yield f"steps running at {name}", lane.running, running[name]
        waiting_bytes = sum(lane.waiting.values())
        yield f"bytes that wait for {name}", lane.waiting_bytes, waiting_bytes
