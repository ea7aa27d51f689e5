"""One saga as the log holds it, and the rules for what it does next."""

import hashlib
from uuid import UUID

from msgspec import Struct

from coordinator.core.base.settings import MAX_SAGA_FAILURES_KEPT, MAX_UNDO_RESULT_BYTES
from txcoord.v1 import saga_pb2 as wire
from txcoord.wire import limits
from txcoord.wire.failures import Failure, is_not_undone, reason_name, reasons

_FAILURES = (wire.SAGA_EVENT_KIND_FAILED, wire.SAGA_EVENT_KIND_UNKNOWN)


class Step(Struct, array_like=True):
    participant: str
    method: str
    arguments_json: str
    # Empty for a query, and for a step that cannot be undone.
    compensate: str
    query: bool
    timeout_ms: int
    # As its participant declared at the start, if it was attached.
    external: bool = False

    @property
    def is_irreversible(self) -> bool:
        return not (self.query or self.compensate)


class Error(Struct, array_like=True, frozen=True):
    step: int
    reason: str
    message: str
    error_type: str = ""


class Event(Struct, array_like=True):
    kind: int
    step: int
    compensation: bool
    after_ms: int
    transaction_id: str
    error: Error | None = None
    result_json: str = ""
    attempts: int = 1


class Saga(Struct, omit_defaults=True, eq=False):
    id: str
    operation_id: str
    fingerprint: str
    steps: list[Step]
    # Times are in the log's elapsed time.
    started_ms: int
    timeout_ms: int
    deadline_ms: int
    # `History.gaps` when it was started or resumed. Any other count pauses it.
    gaps: int
    # Of the token that started it. Its steps run as that identity.
    identity: str = ""
    # Of the steps that have committed.
    results_json: list[str] = []
    history: list[Event] = []
    # Set when it turns back, along with the steps still to compensate. The last goes first.
    cause: Error | None = None
    to_undo: list[int] = []
    # The next step is external, and may already have had its effect.
    uncertain: bool = False
    # In a row, at the next step or compensation.
    failures: int = 0
    stuck: bool = False
    # The latest commit, whose writes the next step must see.
    last_transaction_id: str = ""

    # What comes next

    @property
    def is_compensating(self) -> bool:
        return self.cause is not None

    @property
    def is_finished(self) -> bool:
        if self.cause is not None:
            return not self.to_undo
        return len(self.results_json) == len(self.steps)

    @property
    def index(self) -> int:
        return len(self.results_json) if self.cause is None else self.to_undo[-1]

    @property
    def step(self) -> Step:
        return self.steps[self.index]

    @property
    def method(self) -> str:
        return self.step.method if self.cause is None else self.step.compensate

    @property
    def can_turn_back(self) -> bool:
        reached = self.steps[: len(self.results_json) + self.uncertain]
        return self.cause is None and not any(step.is_irreversible for step in reached)

    def operation_id_of(self, index: int, compensation: bool) -> str:
        return f"{self.id}/{index}/{'undo' if compensation else 'do'}"

    def key_of(self, index: int, compensation: bool) -> str:
        """A UUID, as some providers demand. It is free for the method's own operation ids."""
        digest = hashlib.sha256(self.operation_id_of(index, compensation).encode()).digest()
        return str(UUID(bytes=digest[:16], version=4))

    def check_result(self, result_json: str) -> None:
        if self.cause is None:
            size_bytes = len("".join((*self.results_json, result_json)).encode())
            limits.check_size(size_bytes, "The results of the saga")

    # What happens to it

    def advance(self, result_json: str, now_ms: int, transaction_id: str = "") -> None:
        """The step or compensation has happened: by this transaction, or else by hand."""
        kind = (
            wire.SAGA_EVENT_KIND_COMMITTED if transaction_id else wire.SAGA_EVENT_KIND_MARKED_DONE
        )
        event = self._note(kind, now_ms, transaction_id, None)
        if self.cause is None:
            self.results_json.append(result_json)
        else:
            self.to_undo.pop()
            if len(result_json.encode()) <= MAX_UNDO_RESULT_BYTES:
                event.result_json = result_json
        self.last_transaction_id = transaction_id or self.last_transaction_id
        self.uncertain, self.failures, self.stuck = False, 0, False

    def send_external(self, now_ms: int, transaction_id: str) -> None:
        """What the log must say if nothing more is ever heard of this attempt."""
        error = Error(self.index, "INTERRUPTED", "The method was called, and no result is known.")
        self._note(wire.SAGA_EVENT_KIND_UNKNOWN, now_ms, transaction_id, error)
        self.uncertain = self.cause is None and not self.step.query

    def fail(self, failure: Failure, now_ms: int, was_uncertain: bool) -> None:
        """Takes in a failed attempt, and turns back if another one would be pointless."""
        unknown = failure.external and not failure.declined
        error = Error(self.index, reason_name(failure.reason), failure.message, failure.error_type)
        kind = wire.SAGA_EVENT_KIND_UNKNOWN if unknown else wire.SAGA_EVENT_KIND_FAILED
        self._note(kind, now_ms, failure.transaction_id, error)
        self.failures += 1
        if failure.declined:
            # An earlier attempt may yet take effect, so it is still undone if it can be. If not,
            # only the method's own refusal settles it: a call that never ran knows nothing of it.
            has_run = failure.reason == reasons.REASON_APPLICATION_ERROR
            self.uncertain = was_uncertain and not (self.step.is_irreversible and has_run)
        # Another attempt settles an unknown result, but would only add to work that was not undone.
        tries_again = failure.retryable or (unknown and not is_not_undone(failure))
        if not tries_again and self.can_turn_back:
            self.turn_back(error)

    def turn_back(self, cause: Error) -> None:
        reached = range(len(self.results_json) + self.uncertain)
        self.to_undo = [index for index in reached if self.steps[index].compensate]
        self.cause = cause
        self.uncertain, self.failures, self.stuck = False, 0, False

    def _note(self, kind: int, now_ms: int, transaction_id: str, error: Error | None) -> Event:
        history, after_ms = self.history, now_ms - self.started_ms
        event = Event(kind, self.index, self.is_compensating, after_ms, transaction_id, error)
        if transaction_id and history and history[-1].transaction_id == transaction_id:
            # What `send_external` wrote, which may have been folded into earlier attempts.
            history[-1].attempts -= 1
            history[-1].transaction_id = ""
            if not history[-1].attempts:
                history.pop()
        if error is not None:
            last = history[-1] if history else None
            if last and (last.kind, last.compensation, last.error) == (
                kind,
                event.compensation,
                error,
            ):
                event.attempts += history.pop().attempts
            failures = [i for i, earlier in enumerate(history) if earlier.kind in _FAILURES]
            if len(failures) >= MAX_SAGA_FAILURES_KEPT:
                del history[failures[0]]
        history.append(event)
        return event
