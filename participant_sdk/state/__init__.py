"""Transactional state: typed values by key, under two-phase locking."""

from participant_sdk.state._state import Entry, State
from participant_sdk.state._store import StateStore

__all__ = ["Entry", "State", "StateStore"]
