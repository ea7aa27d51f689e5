"""The protocol, with no I/O: events and the time go in, and effects come out as data.

`Core` is the facade. The rest of the program imports only the names below.
"""

# ruff: noqa: F401
from coordinator.core.access.audit import Actor
from coordinator.core.access.keyring import TOKEN_KIND, Token, Tokens, adopt, id_in, mint
from coordinator.core.access.rules import RULES, authorize
from coordinator.core.base.disk import MIN_RESERVE_BYTES, Space
from coordinator.core.base.effects import BrokenInvariant, Lookups, Output
from coordinator.core.base.principals import ANONYMOUS, Principal, Role
from coordinator.core.base.records import (
    NEVER_MS,
    Decision,
    Entry,
    EpochRecord,
    Findings,
    Heuristic,
    Listing,
    LogWrite,
    Recovered,
    Registration,
)
from coordinator.core.base.settings import (
    MAX_UNSENT_BYTES,
    PRUNE_BATCH,
    PRUNE_INTERVAL_S,
    RENEWALS_PER_LEASE,
    SHRINK_INTERVAL_S,
    SLOW_READER_BYTES,
    ByteLimits,
    Settings,
)
from coordinator.core.base.stats import BOUNDS_S, Gauges, SagaTrace, Stats, Trace
from coordinator.core.core import Core
from coordinator.core.operating.commands import Command, GetOverview, Overview
from coordinator.core.operating.operator import needs_force
from coordinator.core.operating.status import counted
from coordinator.core.sagas.table import calls_by_status, sagas_by_status
