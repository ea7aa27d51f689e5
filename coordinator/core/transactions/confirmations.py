"""Phase two: commits stay here until every writer has acknowledged (rules 5 and 13)."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

from msgspec import Struct

from coordinator.core.base.part import Base, Part
from coordinator.core.base.records import NEVER_MS, Decision, Heuristic, Recovered
from coordinator.core.base.scopes import Scopes
from coordinator.core.base.settings import FIRST_CONFIRMATION_RETRY_S, LAZY_WRITE_S
from coordinator.core.participants.registry import Attachment, ParticipantRecord, Participants
from txcoord.process.backoff import Backoff
from txcoord.v1.participant_pb2 import Decide, Forget, ToParticipant
from txcoord.wire.limits import CONFIRMATION_WAIT_S, MAX_IDS_PER_MESSAGE

# The store that has the branch may yet return, and a pruned commit would pass for an abort.
_FOR_GOOD_S = NEVER_MS / 1000


class Confirmation(Struct, eq=False):
    transaction_id: str
    decided_s: float
    retention_s: float
    # Every writer, with the attachment that had its branch.
    writers: dict[ParticipantRecord, Attachment | None]
    unacknowledged: list[ParticipantRecord]
    retry_s: float
    results_bytes: int
    operation_id: str | None = None
    # For the timeline. None for a commit of an earlier epoch.
    began_s: float | None = None
    prepare_began_s: float | None = None
    failures: int = 0
    # Who waits until its writes can be read: what to call, and whether the wait has a bound.
    readers: dict[object, tuple[Callable[[], None], bool]] | None = None

    @property
    def is_visible(self) -> bool:
        """State makes readers wait by its locks. A shared database does not."""
        awaited = map(self.writers.get, self.unacknowledged)
        return all(attachment and not attachment.hello.shared for attachment in awaited)


class Confirmations(Part):
    def __init__(
        self, base: Base, recovered: Recovered, participants: Participants, scopes: Scopes
    ) -> None:
        super().__init__(base)
        self._scopes = scopes
        self._backoff = Backoff(
            FIRST_CONFIRMATION_RETRY_S, self.settings.confirmation_retry_delay_s
        )
        self._first_retry_s = self._backoff.delay_s(0)
        # An entry leaves once the log knows that it is acknowledged.
        self.pending: dict[str, Confirmation] = {}
        self.heuristics = dict.fromkeys(recovered.heuristics)
        self._commits: defaultdict[int, list[str]] = defaultdict(list)
        self._forgets: defaultdict[int, list[str]] = defaultdict(list)
        self.lazy_write_s: float | None = None
        for decision in recovered.unconfirmed:
            writers = [participants.records[name] for name in decision.participants]
            confirmation = self.add(decision, dict.fromkeys(writers))
            for participant in writers:
                # Its heuristic outcome went into the same write as its retirement.
                if participant.is_retired:
                    confirmation.retention_s = _FOR_GOOD_S
                    self.acknowledge(confirmation, participant, vanished=False)

    def retention_s(self, decision: Decision) -> float:
        if decision.operation_id is None:
            return self.settings.retention_s
        return self.settings.operation_retention_s

    def add(
        self,
        decision: Decision,
        writers: dict[ParticipantRecord, Attachment | None],
        caller_applies: bool = False,
    ) -> Confirmation:
        """Starts phase two of a durable commit. Where its caller tells them, this only repeats."""
        transaction_id, now_s = decision.transaction_id, self.clock.now_s
        retry_s = now_s + self._first_retry_s
        retention_s, size_bytes = self.retention_s(decision), sum(map(len, decision.results_json))
        confirmation = self.pending[transaction_id] = Confirmation(
            transaction_id, now_s, retention_s, writers, [*writers], retry_s, size_bytes
        )
        confirmation.operation_id = decision.operation_id
        self.clock.wake_at(retry_s)
        for participant, preferred in writers.items():
            participant.load += 1
            if caller_applies and preferred and preferred.accepted:
                continue
            if attachment := participant.route(preferred):
                self._commits[attachment.peer].append(transaction_id)
        return confirmation

    def send_commit(self, attachment: Attachment, transaction_id: str) -> None:
        self._commits[attachment.peer].append(transaction_id)

    def send_forget(self, attachment: Attachment, transaction_id: str) -> None:
        self._forgets[attachment.peer].append(transaction_id)

    def resend(self, participant: ParticipantRecord) -> None:
        """After one of its attachments came or went, repeats all that no other one is doing."""
        for confirmation in self.pending.values():
            if participant in confirmation.unacknowledged:
                preferred = confirmation.writers[participant]
                if not (preferred and preferred.accepted) and (
                    attachment := participant.route(None)
                ):
                    confirmation.writers[participant] = attachment
                    self.send_commit(attachment, confirmation.transaction_id)

    def acknowledge(
        self, confirmation: Confirmation, participant: ParticipantRecord, vanished: bool
    ) -> None:
        unacknowledged = confirmation.unacknowledged
        if participant not in unacknowledged:
            return
        unacknowledged.remove(participant)
        participant.load -= 1
        if vanished:
            self.add_heuristic(
                Heuristic(confirmation.transaction_id, participant.name, committed=True)
            )
            confirmation.retention_s = _FOR_GOOD_S
        if confirmation.readers and confirmation.is_visible:
            _release(confirmation.readers, list(confirmation.readers))
        if not unacknowledged:
            expires_ms = self.clock.elapsed_ms + round(confirmation.retention_s * 1000)
            # SQLite writes the whole record again.
            if self.effects.has_room_for(size_bytes := confirmation.results_bytes):
                self._record(confirmation, expires_ms)
            else:
                self.effects.await_room(size_bytes, partial(self._record, confirmation, expires_ms))

    def _record(self, confirmation: Confirmation, expires_ms: int) -> None:
        self.effects.write.confirmed.append((confirmation.transaction_id, expires_ms))
        self.effects.write_bytes += confirmation.results_bytes
        if confirmation.operation_id:
            self._scopes.note(confirmation.operation_id)
        if self.lazy_write_s is None:
            self.lazy_write_s = self.clock.now_s + LAZY_WRITE_S
            self.clock.wake_at(self.lazy_write_s)

    def give_up_on(self, participant: ParticipantRecord) -> int:
        """Makes each commit that awaits a retired participant heuristic. Returns how many."""
        awaiting = [c for c in self.pending.values() if participant in c.unacknowledged]
        for confirmation in awaiting:
            self.acknowledge(confirmation, participant, vanished=True)
        return len(awaiting)

    def heuristics_by_participant(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for heuristic in self.heuristics:
            found.setdefault(heuristic.participant, []).append(heuristic.transaction_id)
        return found

    def hold_until_visible(
        self, transaction_id: str, reader: object, then: Callable[[], None], bounded: bool = True
    ) -> bool:
        """Whether a reader has to wait for a commit's writes. If so, `then` is called later."""
        confirmation = self.pending.get(transaction_id)
        if confirmation is None or confirmation.is_visible:
            return False
        confirmation.readers = confirmation.readers or {}
        confirmation.readers[reader] = (then, bounded)
        return True

    def add_heuristic(self, heuristic: Heuristic) -> None:
        if heuristic in self.heuristics:
            return
        self.heuristics[heuristic] = None
        write = self.effects.write
        # The log clears after it adds. A cleared record that comes back is the lesser harm.
        write.cleared_heuristics = [
            t for t in write.cleared_heuristics if t != heuristic.transaction_id
        ]
        write.heuristics.append(heuristic)
        self.effects.write_is_due = True
        # To a deposed leader, a branch that its successor has finished looks vanished.
        notice = partial(
            self.effects.notice,
            "error",
            "a participant could not undo all of an aborted branch; see txcoord status"
            if heuristic.left_behind
            else "heuristic outcome: a branch did not follow the decision",
            transaction=heuristic.transaction_id,
            participant=heuristic.participant,
            decision="commit" if heuristic.committed else "abort",
        )
        self.effects.after_fence(notice)

    def written(self, confirmed: Iterable[tuple[str, int]]) -> None:
        for transaction_id, _ in confirmed:
            for participant, preferred in self.pending.pop(transaction_id).writers.items():
                if attachment := participant.route(preferred):
                    self._forgets[attachment.peer].append(transaction_id)

    def is_stuck(self, confirmation: Confirmation) -> bool:
        return (
            bool(confirmation.unacknowledged)
            and confirmation.failures >= self.settings.confirmation_retry_limit
        )

    def sweep(self) -> None:
        if self.lazy_write_s is not None and self.clock.is_due(self.lazy_write_s):
            self.effects.write_is_due = True
        newly_stuck: defaultdict[str, int] = defaultdict(int)
        for confirmation in self.pending.values():
            readers = confirmation.readers
            if readers and self.clock.is_due(confirmation.decided_s + CONFIRMATION_WAIT_S):
                _release(readers, [reader for reader, (_, bounded) in readers.items() if bounded])
            if confirmation.unacknowledged and self.clock.is_due(confirmation.retry_s):
                self._retry(confirmation)
                if confirmation.failures == self.settings.confirmation_retry_limit:
                    for participant in confirmation.unacknowledged:
                        newly_stuck[participant.name] += 1
        for name, count in newly_stuck.items():
            self.effects.notice("warning", "commits are stuck", participant=name, count=count)

    def _retry(self, confirmation: Confirmation) -> None:
        confirmation.failures += 1
        self.stats.confirmation_retries += 1
        delay_s = self._backoff.delay_s(confirmation.failures, self.random)
        confirmation.retry_s = self.clock.now_s + delay_s
        self.clock.wake_at(confirmation.retry_s)
        for participant in confirmation.unacknowledged:
            # Replicas take turns, in case the one that prepared is alive but cannot finish.
            if attachment := participant.route(None):
                self.send_commit(attachment, confirmation.transaction_id)

    def flush(self) -> None:
        """Turns what has collected into one message of each kind for each attachment."""
        if self._commits:
            for peer, chunk in _drain(self._commits):
                decide = Decide(transaction_ids=chunk, commit=True)
                self.effects.send(peer, ToParticipant(decide=decide))
        if self._forgets:
            for peer, chunk in _drain(self._forgets):
                self.effects.send(peer, ToParticipant(forget=Forget(transaction_ids=chunk)))


def _release(readers: dict[object, tuple[Callable[[], None], bool]], which: list[object]) -> None:
    for reader in which:
        then, _ = readers.pop(reader)
        then()


def _drain(by_peer: dict[int, list[str]]) -> list[tuple[int, list[str]]]:
    chunks = [
        (peer, transaction_ids[start : start + MAX_IDS_PER_MESSAGE])
        for peer, transaction_ids in by_peer.items()
        for start in range(0, len(transaction_ids), MAX_IDS_PER_MESSAGE)
    ]
    by_peer.clear()
    return chunks
