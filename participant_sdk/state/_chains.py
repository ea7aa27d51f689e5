"""Locks that were released early, and the undecided values behind them (rule 18). Pure.

A one-shot branch that has done its work moves from the lock table into the chain of each of its
keys. Whoever then has the lock in the table must still get past the chain: a younger one-shot
follows those that it conflicts with, and everyone else waits until they are gone. Nothing in
conflict joins a chain while someone waits for it, as the waiter has the lock in the table.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice

from txcoord.wire.limits import MAX_PREDECESSORS

# The turn of a branch that nobody may pass.
SEALED = math.inf
# More than the coordinator admits by default, as waiting costs twice as much as following.
MAX_WRITERS = 8192
# A cascade halves the number of writers that a key's chain takes, and each commit adds this much.
# So however often predecessors abort, cascades undo less work than is committed.
_GROWTH_PER_COMMIT = 0.25
_MAX_NARROWED_KEYS = 1024
_MAX_BLOCKERS = 32


class _Chain:
    __slots__ = ("members", "writers")

    def __init__(self) -> None:
        # Both oldest first. Whether each had the key exclusively, and what those that did wrote.
        self.members: OrderedDict[str, bool] = OrderedDict()
        self.writers: OrderedDict[str, str | None] = OrderedDict()


@dataclass(slots=True)
class _Released:
    turn: float
    keys: Mapping[str, bool]
    users: dict[str, None]


class Chains:
    def __init__(self) -> None:
        self.by_key: dict[str, _Chain] = {}
        self.released: dict[str, _Released] = {}
        # By dependent: those that it passed, and whether it used their writes.
        self.predecessors: dict[str, dict[str, bool]] = {}
        self._windows: dict[str, float] = {}

    def add(
        self, owner: str, turn: float, keys: Mapping[str, bool], writes: Mapping[str, str]
    ) -> None:
        """`keys` says which locks were exclusive."""
        for key, exclusive in keys.items():
            chain = self.by_key.get(key)
            if chain is None:
                chain = self.by_key[key] = _Chain()
            chain.members[owner] = exclusive
            if exclusive:
                chain.writers[owner] = writes.get(key)
                # Its dependents would take it for a writer, and could not tell how it ended.
                if key not in writes:
                    turn = SEALED
        self.released[owner] = _Released(turn, keys, {})

    def try_pass(self, owner: str, turn: int, key: str, exclusive: bool) -> dict[str, bool] | None:
        """Those that the owner now follows, and whether it uses their writes. None: it must wait.

        They are the last writer and, for a writer, the readers since. Each reader is thus followed
        once. The rest of the chain is decided before that last writer. Turn 0 passes nobody.
        Asking again is harmless: those that it already follows are neither counted nor returned.
        """
        chain = self.by_key.get(key)
        if chain is None or not (exclusive or chain.writers):
            return {}
        if not turn or len(chain.writers) + 1 > self._windows.get(key, MAX_WRITERS):
            return None
        found: dict[str, bool] = {}
        known = self.predecessors.get(owner, {})
        room = MAX_PREDECESSORS - len(known)
        for predecessor in reversed(chain.members if exclusive else chain.writers):
            room -= predecessor not in known
            if self.released[predecessor].turn >= turn or room < 0:
                return None
            uses = chain.members[predecessor]
            if predecessor not in known or (uses and not known[predecessor]):
                found[predecessor] = uses
            if uses:
                self.released[predecessor].users[owner] = None
                break
        known.update(found)
        self.predecessors[owner] = known
        return found

    def value(self, key: str) -> str | None:
        """For one who has passed: the newest undecided value, if there is one."""
        chain = self.by_key.get(key)
        return next(reversed(chain.writers.values()), None) if chain else None

    def blockers(self, key: str, exclusive: bool) -> list[str]:
        """The oldest first: to abort a younger one would break no cycle that runs through them."""
        chain = self.by_key.get(key)
        if chain is None:
            return []
        return list(islice(chain.members if exclusive else chain.writers, _MAX_BLOCKERS))

    def is_first_writer(self, owner: str) -> bool:
        """Whether no earlier write to any of its keys has yet to be applied or undone."""
        released = self.released.get(owner)
        return released is None or all(
            next(iter(self.by_key[key].writers)) == owner
            for key, exclusive in released.keys.items()
            if exclusive
        )

    def first_writers(self, keys: Iterable[str]) -> list[str]:
        chains = [self.by_key[key] for key in keys if key in self.by_key]
        return [next(iter(chain.writers)) for chain in chains if chain.writers]

    def doom(self, owner: str) -> list[str]:
        """Before an abort. Seals all that rest on its writes, and returns those still at work."""
        released = self.released.get(owner)
        if released is None:
            return []
        for key, exclusive in released.keys.items():
            if released.users and exclusive and next(reversed(self.by_key[key].writers)) != owner:
                self._narrow(key)
        unfinished, stack = [], [released]
        while stack:
            released = stack.pop()
            released.turn = SEALED
            users, released.users = released.users, {}
            for user in users:
                if user in self.released:
                    stack.append(self.released[user])
                else:
                    unfinished.append(user)
        return unfinished

    def _narrow(self, key: str) -> None:
        length = min(len(self.by_key[key].writers), self._windows.pop(key, MAX_WRITERS))
        self._windows[key] = max(1, length / 2)
        if len(self._windows) > _MAX_NARROWED_KEYS:
            del self._windows[next(iter(self._windows))]

    def remove(self, owner: str, committed: bool) -> Iterable[str]:
        """Returns the keys whose chains it has left."""
        for predecessor in self.predecessors.pop(owner, ()):
            if predecessor in self.released:
                self.released[predecessor].users.pop(owner, None)
        released = self.released.pop(owner, None)
        if released is None:
            return ()
        for key, exclusive in released.keys.items():
            chain = self.by_key[key]
            del chain.members[owner]
            if exclusive:
                del chain.writers[owner]
                if committed and key in self._windows:
                    self._windows[key] += _GROWTH_PER_COMMIT
                    if self._windows[key] >= MAX_WRITERS:
                        del self._windows[key]
            if not chain.members:
                del self.by_key[key]
        return released.keys

    def seal(self) -> None:
        for released in self.released.values():
            released.turn = SEALED
