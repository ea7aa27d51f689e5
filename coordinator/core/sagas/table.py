"""The unfinished sagas, and how any saga is kept in the log. Finished ones are only there."""

import msgspec

from coordinator.core.base.part import Base, Part
from coordinator.core.base.principals import scoped
from coordinator.core.base.records import Entry, Recovered
from coordinator.core.sagas.saga import Saga
from txcoord.v1 import saga_pb2 as wire

# A saga's entry has its id as the key, and one of these kinds.
_UNFINISHED = "saga"
FINISHED_KINDS = {
    wire.SAGA_STATUS_COMPLETED: "completed saga",
    wire.SAGA_STATUS_COMPENSATED: "compensated saga",
}
ALIAS_PREFIX = "saga operation/"

decode = msgspec.json.Decoder(Saga).decode
_encode = msgspec.json.Encoder().encode


class Table(Part):
    def __init__(self, base: Base, recovered: Recovered) -> None:
        super().__init__(base)
        self._retention_ms = round(self.settings.operation_retention_s * 1000)
        entries = [entry for entry in recovered.entries if entry.kind == _UNFINISHED]
        # A saga leaves once its end is durable.
        self.unfinished = {entry.key: decode(entry.body) for entry in entries}
        self.sizes_bytes = {entry.key: len(entry.body.encode()) for entry in entries}
        self.size_bytes = sum(self.sizes_bytes.values())

    def is_paused(self, saga: Saga) -> bool:
        """Follows from the log's epochs, so no crash can come between a restore and the pause."""
        return saga.gaps != self.history.gaps

    def status(self, saga: Saga) -> wire.SagaStatus.ValueType:
        back = saga.is_compensating
        if saga.is_finished:
            return wire.SAGA_STATUS_COMPENSATED if back else wire.SAGA_STATUS_COMPLETED
        if self.is_paused(saga):
            return wire.SAGA_STATUS_PAUSED
        if saga.stuck:
            return wire.SAGA_STATUS_STUCK
        return wire.SAGA_STATUS_COMPENSATING if back else wire.SAGA_STATUS_RUNNING

    def save(self, saga: Saga) -> None:
        """Puts the saga, as it is now, into the write that is collecting."""
        body = _encode(saga)
        self.unfinished[saga.id] = saga
        self.size_bytes += len(body) - self.sizes_bytes.get(saga.id, 0)
        self.sizes_bytes[saga.id] = len(body)
        kind, expires_ms = _UNFINISHED, None
        if saga.is_finished:
            kind = FINISHED_KINDS[self.status(saga)]
            expires_ms = self.clock.elapsed_ms + self._retention_ms
        operation_id = scoped(saga.identity, saga.operation_id)
        alias = ALIAS_PREFIX + operation_id if operation_id else None
        self.effects.put_entry(Entry(saga.id, kind, body.decode(), expires_ms, alias))

    def remove(self, saga: Saga) -> None:
        del self.unfinished[saga.id]
        self.size_bytes -= self.sizes_bytes.pop(saga.id)
