"""The commits that wait while snapshots are cut, and the rest that follows (rules 26 and 27)."""

from collections import Counter
from collections.abc import Collection, Iterable

from coordinator.core.base.clock import Clock
from coordinator.core.base.settings import REST_PER_HOLD
from coordinator.core.transactions.transaction import Transaction


class Holds:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        # The participants at which no write is decided, and for how many snapshots.
        self.names: Counter[str] = Counter()
        # Unanimous, each with its writers. They can still abort.
        self.waiting: dict[Transaction, Collection[str]] = {}
        self._rests_until_s: dict[str, float] = {}

    def holds_back(self, transaction: Transaction, writers: Collection[str]) -> bool:
        """One held writer is enough: a later commit at another may rest on this one."""
        held = [name for name in writers if name in self.names]
        if held:
            self.waiting[transaction] = writers
        return bool(held)

    def is_free(self, names: Collection[str]) -> bool:
        """Whether a hold may begin. No commit waits for two in a row."""
        for name in names:
            rests_until_s = self._rests_until_s.get(name, self._clock.now_s)
            if name in self.names or not self._clock.is_due(rests_until_s):
                return False
        return not any(name in names for writers in self.waiting.values() for name in writers)

    def begin(self, names: Iterable[str]) -> None:
        self.names.update(names)

    def end(self, names: Collection[str], began_s: float) -> list[Transaction]:
        """Returns the commits that may go on, in the order in which they came."""
        now_s = self._clock.now_s
        until_s = now_s + REST_PER_HOLD * (now_s - began_s)
        self.names -= Counter(names)
        freed = [t for t, writers in self.waiting.items() if self.names.keys().isdisjoint(writers)]
        for transaction in freed:
            # All of its writers, or holds at each in turn could keep such commits waiting for good.
            for name in self.waiting.pop(transaction):
                self._rests_until_s[name] = max(until_s, self._rests_until_s.get(name, until_s))
        return freed
