"""Notices that work is waiting while little commits."""

from coordinator.core.parts import Parts
from coordinator.core.transactions.transaction import Transaction

WAITING_S = 2.0
WINDOW_S = 10.0
# Fewer are no overload, but a slow request or a breakpoint.
_MIN_WAITING = 5


def stalled(parts: Parts) -> list[Transaction]:
    """Those that have waited, oldest first, if they outnumber the window's commits. Else none."""
    now_s, commits_s = parts.clock.now_s, parts.transactions.commits_s
    waiting = [t for t in parts.transactions.open.values() if t.began_s <= now_s - WAITING_S]
    if len(waiting) < _MIN_WAITING:
        return []
    needed = min(len(waiting), commits_s.maxlen or 0)
    keeps_up = len(commits_s) >= needed and commits_s[-needed] > now_s - WINDOW_S
    return [] if keeps_up else waiting


def recent_commits(parts: Parts) -> int:
    since_s = parts.clock.now_s - WINDOW_S
    return sum(time_s > since_s for time_s in parts.transactions.commits_s)
