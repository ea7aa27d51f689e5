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
from txcoord.v1.participant_pb2 import Waits
from txcoord.wire.failures import fail, reasons


class Edge(NamedTuple):
    waiter: Transaction
    blocker: Transaction
    # Empty for a parent that awaits its child.
    lock: str = ""
    upgrade: bool = False
    # The waiter needs a participant that is stopping, and that waits for the blocker.
    parked: bool = False


@dataclass
class Deadlocks(TransactionPart):
    standalone: StandaloneCalls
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
        cleared: set[Transaction] = set()
        for start in list(graph):
            while cycle := _find_cycle(graph, start, cleared):
                self._break(cycle)
                self.transactions.recheck()

    def _graph(self) -> dict[Transaction, list[Edge]]:
        undecided = self.transactions.open
        graph: dict[Transaction, list[Edge]] = {}
        for attachment, report in self.reports.items():
            name = attachment.participant.name
            for wait in report.waits:
                waiter = undecided.get(wait.transaction_id)
                if waiter is None or name not in waiter.branches or waiter.phase is Phase.FAILING:
                    continue
                lock = f"{wait.key[:256]!r} at {name}"
                graph.setdefault(waiter, []).extend(
                    Edge(waiter, blocker, lock, wait.upgrade)
                    for blocker_id in wait.blockers
                    if (blocker := undecided.get(blocker_id))
                    and blocker is not waiter
                    and blocker.phase is not Phase.FAILING
                    # Several names may share a database, and so its locks.
                    and (name in blocker.branches or attachment.hello.shared)
                )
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
        victim = max(candidates or [cycle[0].waiter], key=lambda transaction: transaction.age)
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
        self.transactions.abort(
            victim, fail(reason, f"Deadlock: {story}.{hint}", retryable=not hopeless)
        )


def _find_cycle(
    graph: dict[Transaction, list[Edge]], start: Transaction, cleared: set[Transaction]
) -> list[Edge]:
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
