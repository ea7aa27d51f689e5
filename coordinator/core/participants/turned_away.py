"""Processes that tried to attach with no valid token.

After a restore, one of them may be a participant that is newer than the backup. But anyone can
try, so nothing that they say is taken as true, and one host can fill only a few places.
"""

from typing import NamedTuple

from coordinator.core.base.clock import Clock

_REMEMBER_S = 600.0
_MAX_CALLERS = 64
_MAX_CALLERS_PER_HOST = 4
_MAX_NAME_LENGTH = 64


class Stranger(NamedTuple):
    host: str
    # What it calls itself, if it says.
    name: str
    token_id: str


class TurnedAway:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._last_seen_s: dict[Stranger, float] = {}

    def note(self, origin: str, name: str, token_id: str) -> None:
        """`origin` is the caller's address, with its port."""
        stranger = Stranger(origin.rpartition(":")[0] or origin, name[:_MAX_NAME_LENGTH], token_id)
        known = self.lately()
        neighbours = sum(other.host == stranger.host for other in known)
        if stranger in known or (len(known) < _MAX_CALLERS and neighbours < _MAX_CALLERS_PER_HOST):
            self._last_seen_s[stranger] = self._clock.now_s

    def forget(self, name: str) -> None:
        """The name has shown a valid token."""
        for stranger in self.lately():
            if stranger.name == name[:_MAX_NAME_LENGTH]:
                del self._last_seen_s[stranger]

    def lately(self) -> list[Stranger]:
        since_s = self._clock.now_s - _REMEMBER_S
        self._last_seen_s = {k: at_s for k, at_s in self._last_seen_s.items() if at_s > since_s}
        return list(self._last_seen_s)
