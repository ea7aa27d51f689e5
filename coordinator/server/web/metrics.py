"""Exports the engine's counts to Prometheus. Every known series starts at zero."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from coordinator.core import calls_by_status, sagas_by_status
from coordinator.runtime.engine import Engine, Role
from coordinator.server.certificates import Certificates
from coordinator.server.own_status import VERSION
from txcoord.wire.failures import reason_name, reasons

_Kind = type[CounterMetricFamily | GaugeMetricFamily]

_ABORTS = [r for r in reasons.Reason.values() if 0 < r < reasons.REASON_INVALID_REQUEST]
_REFUSALS = [r for r in reasons.Reason.values() if r >= reasons.REASON_INVALID_REQUEST]
_TIMEOUTS = {
    "transaction": reasons.REASON_TRANSACTION_TIMEOUT,
    "prepare": reasons.REASON_PREPARE_TIMEOUT,
    "lock": reasons.REASON_LOCK_TIMEOUT,
    "lock_acquire": reasons.REASON_LOCK_ACQUIRE_TIMEOUT,
}
_SAGA_GAUGES = {
    "running": "Going forward, or waiting.",
    "waiting": "Of those running: in a wait or a sleep.",
    "compensating": "Undoing their steps.",
    "stuck": "Keep failing at something they cannot give up, or are parked.",
    "parked": "Of those stuck: the deployed code does not fit them.",
    "paused": "Wait for an operator after a restore.",
}


@dataclass(eq=False)
class EngineCollector(Collector):
    _engine: Engine
    _certificates: Certificates | None

    def collect(self) -> Iterator[Metric]:
        stats, gauges = self._engine.stats, self._engine.gauges()
        outcomes = {"committed": stats.committed, "aborted": stats.aborts.total()}
        yield _labelled("transactions", "Transactions decided.", "outcome", outcomes)
        aborts = {reason_name(r).lower(): stats.aborts[r] for r in _ABORTS}
        yield _labelled("aborts", "Transactions aborted.", "reason", aborts)
        refusals = {reason_name(r).lower(): stats.refusals[r] for r in _REFUSALS}
        yield _labelled("refusals", "Requests refused outright.", "reason", refusals)
        timeouts = {kind: stats.aborts[reason] for kind, reason in _TIMEOUTS.items()}
        yield _labelled("timeouts", "Transactions aborted by a timeout.", "kind", timeouts)
        failures = {reason_name(r).lower(): stats.snapshot_failures[r] for r in _ABORTS}
        yield _labelled("snapshot_failures", "Snapshots that were not taken.", "reason", failures)
        for name, text, count in (
            ("snapshots", "Snapshots taken.", stats.snapshots),
            ("confirmation_retries", "Commits sent again.", stats.confirmation_retries),
            ("log_failures", "Failures of the decision log.", stats.log_failures),
            ("takeovers", "Epochs opened in place of another, on a shared log.", stats.takeovers),
            ("log_promotions", "Times the log's database had moved.", stats.log_promotions),
        ):
            yield CounterMetricFamily(f"txcoord_{name}", text, count)
        for name, text, value in (
            ("ready", "1 while new work is accepted.", self._engine.is_ready),
            ("open_transactions", "Undecided or unconfirmed.", gauges.open),
            ("in_doubt_transactions", "Prepared, with no decision to give.", gauges.in_doubt),
            ("stuck_transactions", "Commits that keep failing to confirm.", gauges.stuck),
            ("stalled_transactions", "Waiting, while little commits.", gauges.stalled),
            ("heuristic_transactions", "A branch did not follow the decision.", gauges.heuristic),
            ("oldest_transaction_age_seconds", "Of the open ones.", gauges.oldest_age_s),
            ("attached_participants", "Names with a process attached.", gauges.attached),
            ("detached_participants", "Names with none, and not retired.", gauges.detached),
            ("quarantined_participants", "Names with a store refused.", gauges.quarantined),
        ):
            yield GaugeMetricFamily(f"txcoord_{name}", text, value)
        for name, text, histogram in (
            ("commit", "From the request for votes to the caller's reply.", stats.commit_s),
            ("prepare", "From the request for votes to the last vote.", stats.prepare_s),
            ("snapshot_hold", "How long commits were held for snapshots.", stats.hold_s),
            ("log_write", "One durable write of the log.", stats.log_write_s),
            ("takeover", "From finding the lease free to serving.", stats.takeover_s),
        ):
            yield HistogramMetricFamily(
                f"txcoord_{name}_seconds", text, histogram.buckets(), histogram.sum_s
            )
        yield from self._sagas()
        yield from self._leadership()
        yield from self._disk()
        yield from self._identity()

    def _identity(self) -> Iterator[Metric]:
        yield _labelled("build_info", "Always 1.", "version", {VERSION: 1}, GaugeMetricFamily)
        start_s, end_s = self._certificates.validity() if self._certificates else (0, math.inf)
        for name, text, value in (
            ("remaining", "Until the certificate in use expires.", end_s - time.time()),
            ("lifetime", "How long it was made to last.", end_s - start_s),
        ):
            yield GaugeMetricFamily(f"txcoord_certificate_{name}_seconds", text, value)

    def _disk(self) -> Iterator[Metric]:
        disk = self._engine.stats.disk
        size_bytes, free_bytes = disk.space
        for name, text, value in (
            ("size_bytes", "What the log takes on disk.", size_bytes),
            ("free_bytes", "What it can add before it is full.", free_bytes - disk.reserve_bytes),
            ("full", "1 while work is refused for want of disk.", self._engine.is_log_full),
        ):
            if value < math.inf:
                yield GaugeMetricFamily(f"txcoord_log_{name}", text, max(0, value))

    def _leadership(self) -> Iterator[Metric]:
        roles = {role.value: role is self._engine.role for role in Role}
        yield _labelled("role", "1 for this daemon's role.", "role", roles, GaugeMetricFamily)
        standby = self._engine.standby
        for name, text, value in (
            ("shared", "1 if the log can have standbys.", standby is not None),
            ("synchronous", "1 if it waits for a replica.", standby and standby.log.is_synchronous),
        ):
            yield GaugeMetricFamily(f"txcoord_log_{name}", text, bool(value))

    def _sagas(self) -> Iterator[Metric]:
        stats, epoch = self._engine.stats, self._engine.epoch
        outcomes = {"completed": stats.sagas_completed, "compensated": stats.sagas_compensated}
        yield _labelled("sagas", "Sagas finished.", "outcome", outcomes)
        counts = Counter[str]() if epoch is None else epoch.core.saga_counts()
        sagas = dict(counts) | sagas_by_status(counts)
        for name, text in _SAGA_GAUGES.items():
            yield GaugeMetricFamily(f"txcoord_{name}_sagas", text, sagas.get(name, 0))
        outcomes = {"delivered": stats.calls_delivered, "discarded": stats.calls_discarded}
        yield _labelled("enqueued_calls", "Enqueued calls that have ended.", "outcome", outcomes)
        text = "Enqueued calls that are not yet delivered."
        yield _labelled("pending_calls", text, "status", calls_by_status(counts), GaugeMetricFamily)


def _labelled(
    name: str, text: str, label: str, counts: Mapping[str, int], kind: _Kind = CounterMetricFamily
) -> Metric:
    family = kind(f"txcoord_{name}", text, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family
