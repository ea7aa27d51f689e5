"""What comes before the operation ids in the log: an identity, a namespace, or both.

The log finds only whole ids. With these, a search for "order-1" also finds the one that "shop"
committed as "billing/order-1", even after its token was revoked.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable

from coordinator.core.base.effects import Effects
from coordinator.core.base.principals import owner_of, unscoped
from coordinator.core.base.records import Entry

# Ids such as "user-7/order-1" look like a namespace each, and must not crowd out the real ones.
MAX_PER_IDENTITY = 100
_MAX_SCOPES = 2_000
_KIND = "scope"


def scope_of(operation_id: str) -> str:
    """Of an id that is scoped to its identity."""
    name = unscoped(operation_id)
    return operation_id[: len(operation_id) - len(name) + name.find("/") + 1]


class Scopes:
    def __init__(self, entries: Iterable[Entry], effects: Effects) -> None:
        self._effects = effects
        self.known = {entry.body for entry in entries if entry.kind == _KIND}
        self._counts = Counter(map(owner_of, self.known))

    @property
    def may_lack_some(self) -> bool:
        return len(self.known) >= _MAX_SCOPES or MAX_PER_IDENTITY in self._counts.values()

    def note(self, operation_id: str) -> None:
        """Call it in the write that stores the id."""
        scope = scope_of(operation_id)
        if not scope or scope in self.known:
            return
        identity = owner_of(scope)
        if len(self.known) < _MAX_SCOPES and self._counts[identity] < MAX_PER_IDENTITY:
            self.known.add(scope)
            self._counts[identity] += 1
            key = f"{_KIND}/{hashlib.sha256(scope.encode()).hexdigest()[:32]}"
            self._effects.put_entry(Entry(key, _KIND, scope))
