"""One graph of who waits for whom, across all participants (rule 17).

Locks are held until the decision, so an edge between two undecided transactions stays true however
old its report is. A cycle among them is therefore real.
"""

from collections.abc import Iterator
from typing import NamedTuple

from coordinator.core.clock import Clock
from coordinator.core.contention import Contention
from coordinator.core.deciding import Transactions
from coordinator.core.roster import Attachment
from coordinator.core.transaction import Phase, Transaction
from txcoord.failures import fail, reasons
from txcoord.v1.participant_pb2 import Waits


class Edge(NamedTuple):
    waiter: Transaction
    blocker: Transaction
    # Empty for a parent that awaits its child.
    lock: str = ""
    upgrade: bool = False


class Deadlocks:
    def __init__(self, transactions: Transactions, clock: Clock) -> None:
        self._clock = clock
        self.contention = Contention()
        self._transactions = transactions
        self.reports: dict[Attachment, Waits] = {}

    def on_waits(self, attachment: Attachment, report: Waits) -> None:
        if not report.waits:
            self.reports.pop(attachment, None)
            return
        previous = self.reports.get(attachment)
        self.contention.observe(attachment.member.name, report, previous, self._clock.now_s)
        self.reports[attachment] = report
        graph = self._graph()
        cleared: set[Transaction] = set()
        for start in list(graph):
            while cycle := _find_cycle(graph, start, cleared):
                self._break(cycle)

    def _graph(self) -> dict[Transaction, list[Edge]]:
        undecided = self._transactions.open
        graph: dict[Transaction, list[Edge]] = {}
        for attachment, report in self.reports.items():
            name = attachment.member.name
            for wait in report.waits:
                waiter = undecided.get(wait.transaction_id)
                if waiter is None or name not in waiter.branches:
                    continue
                lock = f"{wait.key[:256]!r} at {name}"
                graph.setdefault(waiter, []).extend(
                    Edge(waiter, blocker, lock, wait.upgrade)
                    for blocker_id in wait.blockers
                    if (blocker := undecided.get(blocker_id))
                    and blocker is not waiter
                    # Several names may share a database, and so its locks.
                    and (name in blocker.branches or attachment.hello.shared)
                )
        children = list(graph)
        for child in children:
            context = child.context
            if context and not context.detached and (parent := undecided.get(context.parent_id)):
                if parent not in graph:
                    children.append(parent)
                graph.setdefault(parent, []).append(Edge(parent, child))
        return graph

    def _break(self, cycle: list[Edge]) -> None:
        locks = [edge for edge in cycle if edge.lock]
        # A child that waits for its own parent's lock would only do so again. In any other cycle,
        # aborting a child frees nothing that is waited for.
        hopeless = len(locks) == 1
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
        self._transactions.abort(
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
