"""Reads a saga that a log of format 1 holds. It is stored anew with its next change."""

import msgspec
from msgspec import Struct

from coordinator.core.sagas.saga import Saga
from coordinator.core.sagas.step import Error, Event, Step


class _Stored(Struct):
    id: str
    operation_id: str
    fingerprint: str
    steps: list[tuple[str, str, str, str, bool, int, bool]]
    started_ms: int
    timeout_ms: int
    deadline_ms: int
    gaps: int
    identity: str = ""
    results_json: list[str] = []
    history: list[tuple[int, int, bool, int, str, Error | None, str, int]] = []
    cause: Error | None = None
    to_undo: list[int] = []
    uncertain: bool = False
    failures: int = 0
    stuck: bool = False
    last_transaction_id: str = ""


def decode(body: str) -> Saga:
    old = msgspec.json.decode(body, type=_Stored)
    steps = [
        Step(index, *row[:4], query=row[4], timeout_ms=row[5], external=row[6])
        for index, row in enumerate(old.steps)
    ]
    for step, result_json in zip(steps, old.results_json, strict=False):
        step.result_json = result_json
    for kind, index, back, after_ms, by, error, result_json, attempts in old.history:
        steps[index].events.append(Event(kind, after_ms, by, back, result_json, error, attempts))
    settled = len(old.results_json)
    saga = Saga(
        old.id,
        steps,
        old.started_ms,
        old.gaps,
        old.identity,
        unseen=[old.last_transaction_id] if old.last_transaction_id else [],
        settled=settled,
        operation_id=old.operation_id,
        fingerprint=old.fingerprint,
        deadline_ms=old.deadline_ms,
        timeout_ms=old.timeout_ms,
        cause=old.cause,
        undoing=max(old.to_undo, default=-1),
        is_bound=any(step.is_irreversible for step in steps[:settled]),
        stuck=old.stuck,
    )
    for step in saga.due:
        step.failures = old.failures
        step.uncertain = old.uncertain or saga.undoing == settled
    return saga
