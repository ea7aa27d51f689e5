"""Which ids may start, and what the absence of a commit record means (rules 2, 4 and 5)."""

import re
from collections import deque
from collections.abc import Callable, Iterable
from enum import Enum, auto
from random import Random

from coordinator.core.base.clock import Clock
from coordinator.core.base.effects import Effects
from coordinator.core.base.old_epochs import OldEpochs, entry_key
from coordinator.core.base.records import Findings, Recovered
from coordinator.core.base.settings import GENERATION_BYTES, GENERATION_S, PRUNE_BATCH
from txcoord.v1.participant_pb2 import LogMark
from txcoord.wire import ids
from txcoord.wire.failures import Failure, reasons

_ENTRY_BYTES = 150
_is_epoch_id = re.compile("[0-9a-f]{16}").fullmatch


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
        # Those that the start read, and the old ones that were recalled since.
        self.epochs = {epoch.epoch_id: epoch for epoch in recovered.epochs}
        self.epoch = recovered.epochs[-1]
        self._old_epochs = OldEpochs(recovered.entries, effects)
        self._to_prune = deque(recovered.epochs[: -recovered.kept_epochs])
        # Rises with each restore, whether it was declared or detected.
        self.gaps = sum(not epoch.whole for epoch in recovered.epochs)
        self.gaps += self._old_epochs.summary.gaps
        # Ids that ended lately, each with its owner and abort, or nothing for a commit. An id that
        # has left both generations is stamped below the floor, so it can never start again.
        self._young: dict[str, bytes] = {}
        self._old: dict[str, bytes] = {}
        self._young_bytes = 0
        self._floor_ms = 0
        self._rotated_ms = -1
        self._rotate_s = clock.now_s + GENERATION_S
        self._prune_epochs()

    @property
    def stamp_ms(self) -> int:
        """No transaction that has committed is stamped later than this."""
        return self._clock.elapsed_ms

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

    def recent_abort(self, transaction_id: str) -> Failure | None:
        entry = self._young.get(transaction_id) or self._old.get(transaction_id)
        return Failure.FromString(entry.partition(b"\0")[2]) if entry else None

    def abort_as_told_to(self, participant: str, transaction_id: str) -> Failure | None:
        """For late work. An application's error may quote data, so only its owner reads that."""
        abort = self.recent_abort(transaction_id)
        is_own = self.identity_of_abort(transaction_id) in ("", participant)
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
        """The look-up must have asked for the `entries_to_recall` of the transaction's epoch."""
        epoch_id = ids.epoch_of(transaction_id)
        self._recall(epoch_id, findings)
        if decision := findings.by_transaction.get(transaction_id):
            return Verdict.COMMITTED if decision.committed else Verdict.ABORTED
        if not self.holds_whole(transaction_id):
            return Verdict.MISSING
        watermark_ms = findings.watermarks_ms.get(epoch_id, 0)
        return Verdict.PRUNED if ids.stamp_of(transaction_id) < watermark_ms else Verdict.ABORTED

    def holds_whole(self, transaction_id: str) -> bool:
        epoch = self.epochs.get(ids.epoch_of(transaction_id))
        return epoch is not None and epoch.whole

    def is_behind(self, mark: LogMark) -> bool:
        """Whether a store has seen more of this log than is here. See `before_judging`."""
        if not mark.epoch_id:
            return False
        epoch = self.epochs.get(mark.epoch_id)
        return epoch is None or epoch.position < mark.position

    def witness(self, mark: LogMark) -> None:
        """Stops presuming abort in each epoch whose tail the mark shows may be lost."""
        if mark.log_id != self.log_id or not self.is_behind(mark):
            return
        known = self.epochs.get(mark.epoch_id)
        for epoch in self.epochs.values() if known is None else [known]:
            if epoch.whole and epoch is not self.epoch:
                epoch.whole = False
                self.gaps += 1
                if epoch.epoch_id in self._old_epochs:
                    self._old_epochs.save(epoch)
                else:
                    self._effects.write.incomplete_epochs.append(epoch.epoch_id)
                    self._effects.write_is_due = True
        if known is None and self._old_epochs.distrust_all():
            self.gaps += 1

    def entries_to_recall(self, epoch_ids: Iterable[str]) -> list[str]:
        """What a look-up must find before anything is said about these epochs."""
        if not self._old_epochs.summary.count:
            return []
        return [entry_key(e) for e in dict.fromkeys(epoch_ids) if e not in self.epochs]

    def before_judging(self, mark: LogMark, then: Callable[[], None]) -> None:
        """Continues once `is_behind` can be trusted for a store's mark.

        It may be the mark of a successor, or of an epoch that the start did not read. Either would
        pass for lost history.
        """

        def recall() -> None:
            if _is_epoch_id(mark.epoch_id) and (names := self.entries_to_recall([mark.epoch_id])):
                self._effects.find(found, entry_names=names)
            else:
                then()

        def found(findings: Findings) -> None:
            self._recall(mark.epoch_id, findings)
            then()

        self._effects.after_fence(recall)

    def _recall(self, epoch_id: str, findings: Findings) -> None:
        if epoch_id not in self.epochs and (entry := findings.entries.get(entry_key(epoch_id))):
            self.epochs[epoch_id] = self._old_epochs.read(epoch_id, entry)

    def _prune_epochs(self) -> None:
        for _ in range(min(len(self._to_prune), PRUNE_BATCH)):
            self._old_epochs.add(self._to_prune.popleft())
        if self._to_prune:
            self._effects.after_write(self._prune_epochs)

    def sweep(self) -> None:
        if self._clock.is_due(self._rotate_s):
            self._rotate()

    def _rotate(self) -> None:
        self._old, self._young, self._young_bytes = self._young, {}, 0
        self._floor_ms, self._rotated_ms = self._rotated_ms + 1, self._clock.elapsed_ms
        self._rotate_s = self._clock.now_s + GENERATION_S
        self._clock.wake_at(self._rotate_s)
