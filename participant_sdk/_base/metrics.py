"""The SDK's series in prometheus-client's default registry. Known ones start at zero."""

from prometheus_client import Counter, Gauge, Histogram

from participant_sdk._base.errors import AbortReason

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)

_results = Counter("txcoord_client_transactions", "Attempts, by how they ended.", ["outcome"])
committed = _results.labels("committed")
in_doubt = _results.labels("in_doubt")
_aborted = _results.labels("aborted")
_client_aborts = Counter("txcoord_client_aborts", "Attempts that aborted.", ["reason"])
retries = Counter("txcoord_client_retries", "Transactions that were run again.")
refusals = Counter("txcoord_client_refusals", "Attempts refused as overload, and never sent.")
for _reason in AbortReason:
    _client_aborts.labels(_reason)


def count_abort(reason: AbortReason) -> None:
    _aborted.inc()
    _client_aborts.labels(reason).inc()


_NAME = "participant"
_aborts = Counter("txcoord_participant_aborts", "Branches that aborted.", [_NAME, "reason"])
_timeouts = Counter("txcoord_participant_lock_timeouts", "Lock timeouts.", [_NAME, "kind"])
_in_doubt = Gauge("txcoord_participant_in_doubt_branches", "Prepared and overdue.", [_NAME])
_attached = Gauge("txcoord_participant_attached", "1 while attached and accepted.", [_NAME])
_lock_wait = Histogram(
    "txcoord_participant_lock_wait_seconds", "Waits for a lock.", [_NAME], buckets=_SECONDS
)
_storage = Histogram(
    "txcoord_participant_storage_seconds", "Durable writes.", [_NAME], buckets=_SECONDS
)


class ParticipantMetrics:
    def __init__(self, name: str) -> None:
        self._aborts = {reason: _aborts.labels(name, reason) for reason in AbortReason}
        self._timeouts = {
            AbortReason.LOCK_TIMEOUT: _timeouts.labels(name, "lock"),
            AbortReason.LOCK_ACQUIRE_TIMEOUT: _timeouts.labels(name, "lock_acquire"),
        }
        self.in_doubt = _in_doubt.labels(name)
        self.attached = _attached.labels(name)
        self.lock_wait_s = _lock_wait.labels(name)
        self.storage_s = _storage.labels(name)

    def count_abort(self, reason: AbortReason, *, here: bool) -> None:
        self._aborts[reason].inc()
        if here and reason in self._timeouts:
            self._timeouts[reason].inc()
