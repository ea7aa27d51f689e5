"""Which ids may start, and what the absence of a commit record means (rules 2, 4 and 5)."""

from collections.abc import Iterable
from enum import Enum, auto
from random import Random

from coordinator.core.base.clock import Clock
from coordinator.core.base.effects import Effects
from coordinator.core.base.records import Entry, Findings, Recovered
from coordinator.core.base.settings import GENERATION_BYTES, GENERATION_S, PRUNE_BATCH
from txcoord.v1.participant_pb2 import LogMark
from txcoord.wire import ids
from txcoord.wire.failures import Failure, reasons
from txcoord.wire.partitions import covers

_ENTRY_BYTES = 150
_NAMED = "epochs named"
_GAPS = "forgotten gaps"
_LOST = "lost epochs"
# For a store that never finishes naming its epochs.
_MAX_SPARE = 10_000


class Verdict(Enum):
    """What the log says about a transaction that is not open."""

    COMMITTED = auto()
    ABORTED = auto()
    # No record, but one may have been pruned. If so, every branch had acknowledged it.
    PRUNED = auto()
    # The log does not hold the transaction's epoch whole.
    MISSING = auto()


class History:
    def __init__(
        self, recovered: Recovered, clock: Clock, effects: Effects, random: Random
    ) -> None:
        self._clock = clock
        self._effects = effects
        self._random = random
        self.log_id = recovered.log_id
        self.epochs = {epoch.epoch_id: epoch for epoch in recovered.epochs}
        self.epoch = recovered.epochs[-1]
        self._kept_epochs = recovered.kept_epochs
        # By participant: the epochs that its store may still name, with the latest last.
        self._named = {
            entry.key.partition("/")[2]: entry.body.split()
            for entry in recovered.entries
            if entry.kind == _NAMED
        }
        # Those of them that go once the store has named all that it needs.
        self._spare = {name: set(own[: -self._kept_epochs]) for name, own in self._named.items()}
        # The latest epochs that a store named and this log lacks.
        self._lost = [e for row in recovered.entries if row.key == _LOST for e in row.body.split()]
        forgotten_gaps = sum(int(entry.body) for entry in recovered.entries if entry.key == _GAPS)
        # Rises with each restore, whether it was declared or detected.
        self.gaps = forgotten_gaps + sum(not epoch.whole for epoch in recovered.epochs)
        # Ids that ended lately, each with its owner and abort, or nothing for a commit. An id that
        # has left both generations is stamped below the floor, so it can never start again.
        self._young: dict[str, bytes] = {}
        self._old: dict[str, bytes] = {}
        self._young_bytes = 0
        self._floor_ms = 0
        self._rotated_ms = -1
        self._rotate_s = clock.now_s + GENERATION_S
        self._forget_epochs(recovered, forgotten_gaps)

    def id_prefix(self) -> str:
        return ids.id_prefix(self.epoch.epoch_id, self._clock.elapsed_ms)

    def new_id(self) -> str:
        return ids.new_transaction_id(self.id_prefix(), self._random)

    def may_start(self, transaction_id: str) -> bool:
        return (
            transaction_id.startswith(self.epoch.epoch_id)
            and self._floor_ms <= ids.stamp_of(transaction_id) <= self._clock.elapsed_ms
            and transaction_id not in self._young
            and transaction_id not in self._old
        )

    def is_from_the_future(self, transaction_id: str) -> bool:
        return (
            transaction_id.startswith(self.epoch.epoch_id)
            and ids.stamp_of(transaction_id) > self._clock.elapsed_ms
        )

    def has_not_begun(self, transaction_id: str) -> bool:
        """For an id that is not open."""
        return self.may_start(transaction_id) or self.is_from_the_future(transaction_id)

    def remember(self, transaction_id: str, abort: Failure | None, identity: str = "") -> None:
        entry = b"" if abort is None else identity.encode() + b"\0" + abort.SerializeToString()
        self._young[transaction_id] = entry
        self._young_bytes += _ENTRY_BYTES + len(entry)
        if self._young_bytes > GENERATION_BYTES and self._rotated_ms + 1 < self._clock.elapsed_ms:
            self._rotate()

    def bar(self, transaction_id: str, abort: Failure, identity: str = "") -> None:
        """For an id that has not started. From now on it has aborted."""
        abort.transaction_id = transaction_id
        self.remember(transaction_id, abort, identity)

    def recent_abort(self, transaction_id: str) -> Failure | None:
        entry = self._young.get(transaction_id) or self._old.get(transaction_id)
        return Failure.FromString(entry.partition(b"\0")[2]) if entry else None

    def abort_as_told_to(self, participant: str, transaction_id: str) -> Failure | None:
        """For late work. An application's error may quote data, so only its owner reads that."""
        abort = self.recent_abort(transaction_id)
        identity = self.identity_of_abort(transaction_id)
        is_own = not identity or covers(identity, participant)
        if abort and not is_own and abort.reason == reasons.REASON_APPLICATION_ERROR:
            abort.error_type, abort.message = "", "The transaction has aborted on an error."
        return abort

    def has_committed(self, transaction_id: str) -> bool:
        """Lately, that is."""
        return self._young.get(transaction_id, self._old.get(transaction_id)) == b""

    def identity_of_abort(self, transaction_id: str) -> str:
        entry = self._young.get(transaction_id) or self._old.get(transaction_id) or b""
        return entry.partition(b"\0")[0].decode()

    def verdict(self, transaction_id: str, findings: Findings) -> Verdict:
        if decision := findings.by_transaction.get(transaction_id):
            return Verdict.COMMITTED if decision.committed else Verdict.ABORTED
        if not self.holds_whole(transaction_id):
            return Verdict.MISSING
        watermark_ms = findings.watermarks_ms.get(ids.epoch_of(transaction_id), 0)
        return Verdict.PRUNED if ids.stamp_of(transaction_id) < watermark_ms else Verdict.ABORTED

    def holds_whole(self, transaction_id: str) -> bool:
        epoch = self.epochs.get(ids.epoch_of(transaction_id))
        return epoch is not None and epoch.whole

    def is_behind(self, mark: LogMark) -> bool:
        """Whether a store has seen more of this log than is here. Ask only after the fence."""
        if not mark.epoch_id:
            return False
        epoch = self.epochs.get(mark.epoch_id)
        return epoch is None or epoch.position < mark.position

    def witness(self, mark: LogMark) -> None:
        """Stops presuming abort in each epoch whose tail the mark shows may be lost."""
        if mark.log_id != self.log_id or not self.is_behind(mark):
            return
        known = self.epochs.get(mark.epoch_id)
        if known is None:
            # It says nothing of the epochs since it was first named.
            if mark.epoch_id in self._lost:
                return
            self._lost = [*self._lost, mark.epoch_id][-self._kept_epochs :]
            self._effects.put_entry(Entry(_LOST, _LOST, " ".join(self._lost)))
        for epoch in self.epochs.values() if known is None else [known]:
            if epoch.whole and epoch is not self.epoch:
                epoch.whole = False
                self.gaps += 1
                self._effects.write.incomplete_epochs.append(epoch.epoch_id)
                self._effects.write_is_due = True

    def keep_for(self, participant: str, epoch_ids: Iterable[str], more_follow: bool) -> None:
        """Keeps these epochs and this one for a store, however long it then stays away.

        It would pass for a witness of lost history if it named a forgotten one (rule 15). Its last
        few stay too, for a prepare that lands late or a replica that read the mark a while ago.
        """
        before = self._named.get(participant, [])
        latest = dict.fromkeys(e for e in (*epoch_ids, self.epoch.epoch_id) if e in self.epochs)
        spare = self._spare.pop(participant, set()).difference(latest)
        if more_follow and len(spare) < _MAX_SPARE:
            self._spare[participant], spare = spare, set()
        earlier = (e for e in before if e not in spare)
        named = self._named[participant] = [*(e for e in earlier if e not in latest), *latest]
        if named != before:
            self._effects.put_entry(Entry(f"{_NAMED}/{participant}", _NAMED, " ".join(named)))

    def _forget_epochs(self, recovered: Recovered, forgotten_gaps: int) -> None:
        for registration in recovered.registrations:
            # A store that has no list could name any.
            if registration.name not in self._named:
                self.keep_for(registration.name, self.epochs, more_follow=False)
        needed = set().union(*self._named.values())
        old = [e for e in recovered.epochs[: -self._kept_epochs] if e.epoch_id not in needed]
        for epoch in old[:PRUNE_BATCH]:
            del self.epochs[epoch.epoch_id]
            self._effects.write.pruned_epochs.append(epoch.epoch_id)
            forgotten_gaps += not epoch.whole
            self._effects.put_entry(Entry(_GAPS, _GAPS, str(forgotten_gaps)))

    def sweep(self) -> None:
        if self._clock.is_due(self._rotate_s):
            self._rotate()

    def _rotate(self) -> None:
        self._old, self._young, self._young_bytes = self._young, {}, 0
        self._floor_ms, self._rotated_ms = self._rotated_ms + 1, self._clock.elapsed_ms
        self._rotate_s = self._clock.now_s + GENERATION_S
        self._clock.wake_at(self._rotate_s)
