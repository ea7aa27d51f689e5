"""What an operator can set, and the coordinator's fixed bounds."""

from dataclasses import dataclass

# Of replies and calls that their streams have yet to send, in all.
MAX_UNSENT_BYTES = 320 << 20
# A client's requests are not read while this much of its replies is unsent.
SLOW_READER_BYTES = 16 << 20
MAX_LOOKUPS = 50_000
MAX_HEURISTICS = 10_000
MAX_LEFT_BEHIND_PER_PARTICIPANT = 1_000
MAX_PARTICIPANTS = 10_000
MAX_ATTACHMENTS_PER_NAME = 256
MAX_CALLS_PER_TRANSACTION = 100_000
MAX_WAITERS_PER_TRANSACTION = 64
MAX_TRACEPARENT_LENGTH = 128
MAX_TOKENS = 20_000
MAX_PARTICIPANTS_PER_TOKEN = 100
MAX_AUDIT_RECORDS = 10_000

# Ended ids are remembered in two generations. One closes at either bound.
GENERATION_S = 30.0
GENERATION_BYTES = 8 << 20

FIRST_CONFIRMATION_RETRY_S = 1.0
# A write that nobody waits for rides along with the next decision, or goes after this long.
LAZY_WRITE_S = 0.05
# An idle log saves its elapsed time this often.
CLOCK_SAVE_S = 60.0
# A leader on a shared log writes at least this many times in each lease.
RENEWALS_PER_LEASE = 4
PRUNE_INTERVAL_S = 1.0
PRUNE_BATCH = 2_000
# Between two steps of giving disk space back.
SHRINK_INTERVAL_S = 0.05
# Timers that fall due within this long of each other fire in one sweep.
TIMER_SLACK_S = 0.01
# How soon a deadlock is looked for, after an edge that came with no report of lock waits.
DEADLOCK_SEARCH_S = 0.01

MAX_UNCUT_SNAPSHOTS = 256
# How long a snapshot that is ready waits for others that are opening, to share a hold with them.
SNAPSHOT_GATHER_S = 0.02
# After a hold that delayed a commit, its participants get none for this many times as long.
REST_PER_HOLD = 4

# Of all unfinished sagas, as the log holds them.
MAX_SAGA_BYTES = 256 << 20
MAX_STARTING_SAGAS = 20_000
MAX_STARTING_SAGA_BYTES = 64 << 20
MAX_SAGA_WAITERS = 100_000
MAX_SAGA_WAIT_S = 60.0
MAX_STEPS_PER_PARTICIPANT = 256
# A participant that ends more steps than that in the window may run as many, up to this.
MAX_STEPS_PER_FAST_PARTICIPANT = 1_024
STEP_PACE_WINDOW_S = 0.5
MAX_SAGA_FAILURES_KEPT = 20
MAX_UNDO_RESULT_BYTES = 4 << 10
# How long a new saga waits for participants to check its arguments.
SAGA_CHECK_WAIT_S = 2.0
FIRST_SAGA_RETRY_S = 0.1
SAGA_LANE_POLL_S = 0.5


@dataclass(frozen=True)
class ByteLimits:
    """No option sets these. Tests lower them."""

    # A transaction up to this size counts only against the limits on their number.
    small: int = 4 << 10
    # Of the requests and results of open transactions, and of those that await one participant.
    open: int = 256 << 20
    per_participant: int = 128 << 20
    # A write takes large records up to this size, and small ones up to twice that.
    write: int = 4 << 20
    # While this much waits for a write, streams that bring more are not read.
    queued: int = 32 << 20
    # Of the answers to one round of look-ups.
    found: int = 16 << 20


@dataclass(frozen=True)
class Settings:
    transaction_timeout_s: float = 10.0
    prepare_timeout_s: float = 20.0
    snapshot_hold_s: float = 0.25
    ping_interval_s: float = 60.0
    confirmation_retry_delay_s: float = 30.0
    confirmation_retry_limit: int = 3
    retention_s: float = 3600.0
    operation_retention_s: float = 24 * 3600.0
    max_open: int = 10_000
    max_open_per_participant: int = 5_000
    max_sagas: int = 100_000
    # On a shared log: how long a leader may go without writing before it is replaced.
    lease_s: float = 4.0
    dev: bool = False
    bytes: ByteLimits = ByteLimits()
