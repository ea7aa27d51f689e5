"""One graph of who waits for whom, across all participants (rule 17).

Whoever waited for a lock goes on waiting until its holder is decided, or else depends on that
holder and cannot be decided before it. So an edge between two transactions that may still commit
stays true however old its report is, and a cycle among them is real.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from coordinator.core.base.settings import DEADLOCK_SEARCH_S
from coordinator.core.participants.methods import awaited_by
from coordinator.core.participants.registry import Attachment
from coordinator.core.transactions.contention import Contention
from coordinator.core.transactions.deciding import TransactionPart
from coordinator.core.transactions.standalone import StandaloneCalls
from coordinator.core.transactions.transaction import Phase, Transaction
from coordinator.core.transactions.winners import Winners
from txcoord.v1.participant_pb2 import Waits
from txcoord.wire.failures import fail, reasons
from txcoord.wire.limits import abridged


class Edge(NamedTuple):
    waiter: Transaction
    blocker: Transaction
    # Empty for a parent that awaits its child.
    lock: str = ""
    upgrade: bool = False
    # The waiter needs a participant that is stopping, and that waits for the blocker.
    parked: bool = False
    # The waiter needs only one of this lock's blockers to end.
    any_one: bool = False


Graph = dict[Transaction, list[Edge]]


@dataclass
class Deadlocks(TransactionPart):
    standalone: StandaloneCalls
    winners: Winners
    contention: Contention = field(default_factory=Contention)
    reports: dict[Attachment, Waits] = field(default_factory=dict)
    _leaving: dict[Attachment, None] = field(default_factory=dict)
    _search_s: float = math.inf

    def on_waits(self, attachment: Attachment, report: Waits) -> None:
        if not report.waits:
            self.reports.pop(attachment, None)
            return
        previous = self.reports.get(attachment)
        self.contention.observe(attachment.participant.name, report, previous, self.clock.now_s)
        self.reports[attachment] = report
        self._search()

    def on_enlisted(self) -> None:
        """A report may have named the transaction before its caller did."""
        if self.reports:
            self._search_soon()

    def on_leave(self, attachment: Attachment) -> None:
        attachment.leaving = True
        self._leaving[attachment] = None
        self._search_soon()

    def on_detach(self, attachment: Attachment) -> None:
        self.reports.pop(attachment, None)
        self._leaving.pop(attachment, None)

    def flush(self) -> None:
        """A vote can close a cycle too, but there are too many votes to search after each."""
        early_release = self.transactions.early_release
        if early_release.has_grown and self.reports:
            self._search_soon()
        early_release.has_grown = False
        self.winners.flush()

    def _search_soon(self) -> None:
        self._search_s = min(self._search_s, self.clock.now_s + DEADLOCK_SEARCH_S)
        self.clock.wake_at(self._search_s)

    def sweep(self) -> None:
        if self.clock.is_due(self._search_s):
            self._search()

    def _search(self) -> None:
        self._search_s = math.inf
        # Those that a cascade is about to abort are in no real cycle.
        self.transactions.recheck()
        graph = self._graph()
        has_pools = any(edge.any_one for edges in graph.values() for edge in edges)
        if has_pools:
            _drop_waits_that_end(graph)
        cleared: set[Transaction] = set()
        for start in list(graph):
            while cycle := _find_cycle(graph, start, cleared):
                self._break(cycle)
                self.transactions.recheck()
                if has_pools:
                    _drop_waits_that_end(graph)

    def _graph(self) -> Graph:
        undecided = self.transactions.open
        graph: Graph = {}
        for attachment, report in self.reports.items():
            name = attachment.participant.name
            for wait in report.waits:
                waiter = undecided.get(wait.transaction_id)
                if waiter is None or name not in waiter.branches or waiter.phase is Phase.FAILING:
                    continue
                lock = f"{abridged(wait.key)!r} at {name}"
                edges = [
                    Edge(waiter, blocker, lock, wait.upgrade, any_one=wait.any_one)
                    for blocker_id in wait.blockers
                    if (blocker := undecided.get(blocker_id))
                    and blocker is not waiter
                    and blocker.phase is not Phase.FAILING
                    # Several names may share a database, and so its locks.
                    and (name in blocker.branches or attachment.hello.shared)
                ]
                if not wait.any_one or len(edges) == len(wait.blockers):
                    graph.setdefault(waiter, []).extend(edges)
        parked = self._parked()
        for waiter, _ in parked:
            graph.setdefault(waiter, [])
        # Only those who wait, by way of others, for one that is in the graph can be in a cycle.
        reached = list(graph)
        for blocker in reached:
            for edge in self._awaiting(blocker):
                if edge.waiter not in graph:
                    reached.append(edge.waiter)
                graph.setdefault(edge.waiter, []).append(edge)
        for waiter, name in parked:
            graph[waiter] += [
                Edge(waiter, blocker, f'"{name}" to restart', parked=True)
                for blocker in reached
                if name in blocker.branches and blocker.phase is not Phase.FAILING
            ]
        return graph

    def _awaiting(self, blocker: Transaction) -> Iterator[Edge]:
        """Its dependents, and its parent."""
        for dependent in self.transactions.early_release.of(blocker).dependents:
            yield Edge(dependent, blocker, "its turn")
        if parent := self.transactions.open.get(awaited_by(blocker.context)):
            yield Edge(parent, blocker)

    def _parked(self) -> list[tuple[Transaction, str]]:
        """Who holds others up while it waits for a stopping participant, and for which."""
        stopping = {a.participant for a in self._leaving if a.participant.load}
        if not stopping:
            return []
        # Calls are parked with no word to the graph, so it looks until the participant has gone.
        self._search_soon()
        undecided, parked = self.transactions.open, []
        for transaction in undecided.values():
            awaited = [c.parked_on for c in transaction.invocations.values() if c.parked_on]
            if transaction.parked_on and awaited_by(transaction.context):
                awaited.append(transaction.parked_on)
            parked += [(transaction, m.name) for m in dict.fromkeys(awaited) if m in stopping]
        for call in self.standalone.open.values():
            parent = undecided.get(call.parent_id)
            if parent and call.parked_on in stopping:
                parked.append((parent, call.participant.name))
        return parked

    def _break(self, cycle: list[Edge]) -> None:
        locks = [edge for edge in cycle if edge.lock]
        # A child that waits for its own parent's lock would only do so again. In any other cycle,
        # aborting a child frees nothing that is waited for.
        hopeless = len(locks) == 1 and not locks[0].parked
        candidates = [edge.waiter if hopeless else edge.blocker for edge in locks]
        victim = max(candidates or [cycle[0].waiter], key=lambda t: (_can_yield(t), t.age))
        start = next(i for i, edge in enumerate(cycle) if edge.waiter is victim)
        story = "; ".join(
            f"{'it' if edge.waiter is victim else 'that one'} waits for "
            + (f"{edge.lock}, behind " if edge.lock else "its child ")
            + ("this transaction" if edge.blocker is victim else edge.blocker.id)
            for edge in cycle[start:] + cycle[:start]
        )
        upgrades = all(edge.upgrade for edge in cycle)
        hint = " Use exclusive=True to read what you will write." if upgrades else ""
        reason = reasons.REASON_LOCK_UPGRADE if upgrades else reasons.REASON_DEADLOCK
        failure = fail(reason, f"Deadlock: {story}.{hint}", retryable=not hopeless)
        winner = cycle[start - 1].waiter
        # A child's retry must not wait: its parent's locks may be what the winner needs next.
        if not (hopeless or winner is victim or awaited_by(victim.context)):
            failure.has_winner = self.winners.note(winner, victim)
        if victim.one_shot and _can_yield(victim) and not hopeless:
            victim.one_shot.in_order = True
            self.transactions.abort_to_rerun(victim, failure)
        else:
            self.transactions.abort(victim, failure)


def _can_yield(transaction: Transaction) -> bool:
    """Whether it took its locks side by side, in no order, and can be run again in order."""
    one_shot = transaction.one_shot
    if one_shot is None or one_shot.in_order or transaction.external:
        return False
    return any(call.participant != one_shot.calls[0].participant for call in one_shot.calls)


def _drop_waits_that_end(graph: Graph) -> None:
    """A wait for any one of several is in no deadlock while one of them can still finish."""
    stuck = {waiter for waiter in graph if waiter.phase < Phase.DECIDING}
    before = None
    while before != len(stuck):
        before = len(stuck)
        for waiter, edges in graph.items():
            ending = {edge.lock for edge in edges if edge.any_one and edge.blocker not in stuck}
            edges[:] = [edge for edge in edges if not (edge.any_one and edge.lock in ending)]
            if not any(edge.blocker in stuck for edge in edges):
                stuck.discard(waiter)


def _find_cycle(graph: Graph, start: Transaction, cleared: set[Transaction]) -> list[Edge]:
    """Depth-first search. `cleared` gathers the transactions from which no cycle is reachable."""
    if start in cleared or start.phase >= Phase.DECIDING:
        return []
    path: list[Edge] = []
    depth = {start: 0}
    stack: list[tuple[Transaction, Iterator[Edge]]] = [(start, iter(graph[start]))]
    while stack:
        waiter, edges = stack[-1]
        edge = next(edges, None)
        if edge is None:
            cleared.add(waiter)
            del depth[waiter], stack[-1], path[-1:]
        elif edge.blocker in depth:
            return [*path[depth[edge.blocker] :], edge]
        elif edge.blocker not in cleared and edge.blocker.phase < Phase.DECIDING:
            path.append(edge)
            depth[edge.blocker] = len(path)
            stack.append((edge.blocker, iter(graph.get(edge.blocker, ()))))
    return []
