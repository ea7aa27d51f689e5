"""Counts the paths that only a fault, a race or a limit leads to."""

from tests.simulation.feature import Feature
from txcoord.v1 import coordinator_pb2 as wire
from txcoord.wire.failures import reason_name

_REASONS = (
    "APPLICATION_ERROR",
    "REQUESTED",
    "DEADLOCK",
    "LOCK_UPGRADE",
    "LOCK_ACQUIRE_TIMEOUT",
    "LOCK_TIMEOUT",
    "PREPARE_TIMEOUT",
    "TRANSACTION_TIMEOUT",
    "READ_ONLY_VIOLATED",
    "ORPHAN_CALL",
    "PARTICIPANT_UNAVAILABLE",
    "INTERRUPTED",
    "RESOURCE_ERROR",
    "NEEDS_SEPARATE_PREPARE",
    "OVERLOADED",
    "NOT_SERVING",
    "OPERATION_IN_PROGRESS",
    "TRANSACTION_REQUIRED",
    "TRANSACTION_NOT_ALLOWED",
)
_NOTICES = ("commits are stuck", "the log failed, and will be opened again")
_PATHS = (
    "an epoch began with unconfirmed commits",
    "a store recovered a prepared branch",
    "a store recovered the evidence of a commit",
    "one log write held several decisions",
    "a branch inquired",
    "an attachment was replaced",
    "a result was replayed",
    *(f"outcome {name}" for name in ("COMMITTED", "ABORTED", "PENDING", "UNKNOWN")),
    *_NOTICES,
)


class RarePaths(Feature):
    counters = (*(f"path: {path}" for path in _PATHS), *(f"failure: {r}" for r in _REASONS))

    def configure(self):
        self.world.on("sent", self._on_sent)
        self.world.on("notice", lambda _, event, __: self._count(event, event in _NOTICES))
        self.world.on("log opened", self._on_log_opened)
        self.world.on("log written", self._on_log_written)
        self.world.on("store opened", self._on_store_opened)

    def _count(self, path, reached=True):
        if reached:
            self.world.count(f"path: {path}")

    def _on_sent(self, link, kind, message):
        match kind:
            case "failure":
                self.world.count(f"failure: {reason_name(message.failure.reason)}")
            case "inquire":
                self._count("a branch inquired", message.inquire.transaction_ids)
            case "goodbye":
                self._count("an attachment was replaced")
            case "begin" | "transact" if isinstance(message, wire.Reply):
                self._count("a result was replayed", getattr(message, kind).replayed)
            case "get_outcome" if isinstance(message, wire.Reply):
                name = wire.Outcome.Name(message.get_outcome.outcome).removeprefix("OUTCOME_")
                self._count(f"outcome {name}")

    def _on_log_opened(self, disk, recovered):
        self._count("an epoch began with unconfirmed commits", recovered.unconfirmed)

    def _on_log_written(self, disk, write):
        self._count("one log write held several decisions", len(write.decisions) > 1)

    def _on_store_opened(self, disk, stored):
        records = stored.branches.values()
        self._count("a store recovered a prepared branch", any(records))
        self._count("a store recovered the evidence of a commit", None in records)
