"""How a saga is kept in the log.

A small one is one entry, under its id. A large one that is unfinished is spread out: each step and
signal has an entry of its own, and is written only when it changes.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from coordinator.core.base.records import Entry
from coordinator.core.sagas import format_1
from coordinator.core.sagas.saga import Saga
from coordinator.core.sagas.step import FUNCTION, Signal, Step
from txcoord.v1 import saga_pb2 as wire

UNFINISHED, PIECE, CALL = "saga", "saga piece", "enqueued call"
FINISHED_KINDS = {
    wire.SAGA_STATUS_COMPLETED: "completed saga",
    wire.SAGA_STATUS_COMPENSATED: "compensated saga",
}
ALIAS_PREFIX = "saga operation/"
MAX_WHOLE_BYTES = 2 << 10

encode = msgspec.json.Encoder().encode
unpack = msgspec.json.Decoder(Saga).decode


def decode(body: str) -> Saga:
    """Of one that is spread out, this gives neither steps nor a function."""
    return format_1.decode(body) if body.startswith("{") else unpack(body)


def read_unfinished(entries: Sequence[Entry]) -> Iterator[tuple[Saga, int, "Pieces | None"]]:
    """Each with the size of its own entry, and its pieces if it is spread out."""
    by_saga: defaultdict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        if entry.kind == PIECE:
            by_saga[entry.key.partition("/")[0]].append(entry)
    for entry in entries:
        if entry.kind in (UNFINISHED, CALL) and entry.expires_ms is None:
            saga, own = decode(entry.body), by_saga.get(entry.key)
            yield saga, len(entry.body.encode()), Pieces.read(saga, own) if own else None


def head_of(saga: Saga) -> bytes:
    return encode(replace(saga, steps=[], function=None, signals=[]))


@dataclass(slots=True)
class Pieces:
    """What the log holds of a saga that is spread out."""

    # By key: the size and the hash of the body.
    written: dict[str, tuple[int, int]] = field(default_factory=dict)
    size_bytes: int = 0
    # As the saga was at the last write.
    step_count: int = 0
    settled: int = 0
    undoing: int = -1
    signals_used: list[bool] = field(default_factory=list)

    @classmethod
    def read(cls, saga: Saga, entries: list[Entry]) -> "Pieces":
        """Puts the pieces back into the saga."""
        for entry in sorted(entries, key=lambda entry: entry.key):
            if "/signal/" in entry.key:
                saga.signals.append(msgspec.json.decode(entry.body, type=Signal))
            elif (step := msgspec.json.decode(entry.body, type=Step)).index == FUNCTION:
                saga.function = step
            else:
                saga.steps.append(step)
        pieces = cls()
        pieces.take_changes(saga)
        return pieces

    def take_changes(self, saga: Saga) -> list[Entry]:
        entries = []
        for key, piece in self._candidates(saga):
            body = encode(piece)
            old, new = self.written.get(key, (0, 0)), (len(body), hash(body))
            if new != old:
                self.written[key] = new
                self.size_bytes += new[0] - old[0]
                entries.append(Entry(key, PIECE, body.decode()))
        self.step_count, self.settled, self.undoing = len(saga.steps), saga.settled, saga.undoing
        self.signals_used = [signal.value_json is None for signal in saga.signals]
        return entries

    def _candidates(self, saga: Saga) -> Iterator[tuple[str, Step | Signal]]:
        """A step changes only while it is due."""
        steps, used = saga.steps, self.signals_used
        passed = steps[min(self.settled, saga.settled) : saga.settled]
        undone = [steps[index] for index in (self.undoing, saga.undoing) if index >= 0]
        for step in (*passed, *saga.group, *undone, *steps[self.step_count :], saga.function):
            if step is not None:
                yield f"{saga.id}/step/{step.index:04}", step
        for number, signal in enumerate(saga.signals):
            if number >= len(used) or used[number] != (signal.value_json is None):
                yield f"{saga.id}/signal/{number:04}", signal
