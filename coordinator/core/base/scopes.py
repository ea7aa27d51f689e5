"""What comes before the operation ids in the log: an identity, a namespace, or both.

The log finds only whole ids. With these, a search for "order-1" also finds the one that "shop"
committed as "billing/order-1", even after its token was revoked. Each is kept at least as long as
the ids in it.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable

from coordinator.core.base.part import Base, Part
from coordinator.core.base.principals import owner_of, unscoped
from coordinator.core.base.records import Entry

# Ids such as "user-7/order-1" look like a namespace each, and must not crowd out the real ones.
MAX_PER_IDENTITY = 100
_MAX_SCOPES = 2_000
_KIND = "scope"
# Stands for all that found no room. No scope is like it, as each ends with its separator.
_OTHERS = "*"


def scope_of(operation_id: str) -> str:
    """Of an id that is scoped to its identity."""
    name = unscoped(operation_id)
    return operation_id[: len(operation_id) - len(name) + name.find("/") + 1]


class Scopes(Part):
    def __init__(self, base: Base, entries: Iterable[Entry]) -> None:
        super().__init__(base)
        self._retention_ms = round(self.settings.operation_retention_s * 1000)
        bodies = (entry.body.partition(" ") for entry in entries if entry.kind == _KIND)
        # By when all that each one holds has expired, in the log's elapsed time.
        self._ends_ms = {scope: int(end_ms) for end_ms, _, scope in bodies}
        self._counts: Counter[str] = Counter()
        self._prune_ms = 0

    @property
    def known(self) -> list[str]:
        return [scope for scope in self._ends_ms if scope != _OTHERS]

    @property
    def may_lack_some(self) -> bool:
        return self._ends_ms.get(_OTHERS, 0) > self.clock.elapsed_ms

    def note(self, operation_id: str) -> None:
        """Call it in the write that stores the id, and in the one that starts its retention."""
        if not (scope := scope_of(operation_id)):
            return
        now_ms = self.clock.elapsed_ms
        if now_ms >= self._prune_ms:
            self._prune(now_ms)
        if scope not in self._ends_ms:
            identity = owner_of(scope)
            if len(self._ends_ms) < _MAX_SCOPES and self._counts[identity] < MAX_PER_IDENTITY:
                self._counts[identity] += 1
            else:
                scope = _OTHERS
        if self._ends_ms.get(scope, -1) < now_ms + self._retention_ms:
            # Twice what is needed, so that a busy one is written only once in each retention.
            end_ms = self._ends_ms[scope] = now_ms + 2 * self._retention_ms
            self.effects.put_entry(Entry(_key(scope), _KIND, f"{end_ms} {scope}"))

    def _prune(self, now_ms: int) -> None:
        for scope in [scope for scope, end_ms in self._ends_ms.items() if end_ms < now_ms]:
            del self._ends_ms[scope]
            self.effects.put_entry(Entry(_key(scope), _KIND, "", now_ms))
        self._counts = Counter(map(owner_of, self.known))
        self._prune_ms = now_ms + self._retention_ms


def _key(scope: str) -> str:
    return f"{_KIND}/{hashlib.sha256(scope.encode()).hexdigest()[:32]}"
