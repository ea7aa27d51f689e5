"""Epochs that have left the log's list, which each start reads, for entries that none reads.

They cannot simply be forgotten. A store may name one after any absence, and only the record tells
a forgotten epoch, in which an absent id aborted, from one that a restore lost (rules 4 and 15).
"""

from collections.abc import Iterable

import msgspec

from coordinator.core.base.effects import Effects
from coordinator.core.base.records import NEVER_MS, Entry, EpochRecord

_SUMMARY_KEY = "old epochs"
_KIND = "epoch"


class _Summary(msgspec.Struct, array_like=True):
    count: int = 0
    # Their share of `History.gaps`.
    gaps: int = 0
    # None with a lower number is whole, whatever its entry says.
    trusted_from: int = 0


def entry_key(epoch_id: str) -> str:
    return f"epoch/{epoch_id}"


class OldEpochs:
    def __init__(self, entries: Iterable[Entry], effects: Effects) -> None:
        self._effects = effects
        body = next((entry.body for entry in entries if entry.key == _SUMMARY_KEY), "[]")
        self.summary = msgspec.json.decode(body, type=_Summary)
        # Of those that were added or read since the start, by epoch id.
        self._numbers: dict[str, int] = {}

    def __contains__(self, epoch_id: str) -> bool:
        return epoch_id in self._numbers

    def add(self, epoch: EpochRecord) -> None:
        self._numbers[epoch.epoch_id] = self.summary.count
        self.summary.count += 1
        self._effects.write.pruned_epochs.append(epoch.epoch_id)
        self.save(epoch)

    def read(self, epoch_id: str, entry: Entry) -> EpochRecord:
        number, position, whole = msgspec.json.decode(entry.body, type=tuple[int, int, bool])
        self._numbers[epoch_id] = number
        return EpochRecord(epoch_id, position, whole and number >= self.summary.trusted_from)

    def save(self, epoch: EpochRecord) -> None:
        """For one that is new here, or has just stopped being whole."""
        body = _json((self._numbers[epoch.epoch_id], epoch.position, epoch.whole))
        self._effects.put_entry(Entry(entry_key(epoch.epoch_id), _KIND, body, NEVER_MS))
        self.summary.gaps += not epoch.whole
        self._save_summary()

    def distrust_all(self) -> bool:
        """Returns whether that is news, which counts as one gap."""
        if self.summary.trusted_from == self.summary.count:
            return False
        self.summary.trusted_from = self.summary.count
        self.summary.gaps += 1
        self._save_summary()
        return True

    def _save_summary(self) -> None:
        self._effects.put_entry(Entry(_SUMMARY_KEY, _SUMMARY_KEY, _json(self.summary)))


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
