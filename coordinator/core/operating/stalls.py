"""Notices that work is waiting while little commits."""

from collections import Counter

from coordinator.core.parts import Parts
from coordinator.core.transactions.shares import awaited_by
from coordinator.core.transactions.transaction import Transaction

WAITING_S = 2.0
WINDOW_S = 10.0
# Fewer are no overload, but a slow request or a breakpoint.
_MIN_WAITING = 5


def stalled(parts: Parts) -> list[Transaction]:
    """Those that have waited, oldest first, if they outnumber the window's commits.

    Otherwise, those of them that wait for a participant at which nothing commits.
    """
    now_s, commits_s = parts.clock.now_s, parts.transactions.commits_s
    undecided = (t for t in parts.transactions.open.values() if not t.is_snapshot)
    waiting = [t for t in undecided if t.began_s <= now_s - WAITING_S]
    if len(waiting) < _MIN_WAITING:
        return []
    needed = min(len(waiting), commits_s.maxlen or 0)
    if len(commits_s) < needed or commits_s[-needed] <= now_s - WINDOW_S:
        return waiting
    awaited = Counter(name for transaction in waiting for name in awaited_by(transaction))
    jammed = {name for name, n in awaited.items() if n >= _MIN_WAITING and _is_idle(parts, name)}
    return [t for t in waiting if not jammed.isdisjoint(awaited_by(t))]


def _is_idle(parts: Parts, name: str) -> bool:
    record = parts.participants.records.get(name)
    committed_s = record.committed_s if record else None
    return committed_s is None or committed_s <= parts.clock.now_s - WINDOW_S


def recent_commits(parts: Parts) -> int:
    since_s = parts.clock.now_s - WINDOW_S
    return sum(time_s > since_s for time_s in parts.transactions.commits_s)
