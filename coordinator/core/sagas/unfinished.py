"""Sagas by id. One that waits is kept encoded, which takes much less memory."""

from collections.abc import Iterator, Mapping
from weakref import WeakValueDictionary

from coordinator.core.sagas import stored
from coordinator.core.sagas.saga import Saga

# Python's own allocator serves blocks of up to 512 bytes. Larger ones that live long leave holes
# in malloc's heap, which slows down every message.
_CHUNK_BYTES = 448


class Unfinished(Mapping[str, Saga]):
    def __init__(self) -> None:
        self._sagas: dict[str, Saga | tuple[bytes, ...]] = {}
        # Packed ones that something still refers to. No saga is ever two objects.
        self._in_use: WeakValueDictionary[str, Saga] = WeakValueDictionary()

    def __getitem__(self, saga_id: str) -> Saga:
        held = self._sagas[saga_id]
        if isinstance(held, Saga):
            return held
        if (saga := self._in_use.get(saga_id)) is None:
            saga = self._in_use[saga_id] = stored.unpack(b"".join(held))
        return saga

    def __contains__(self, saga_id: object) -> bool:
        return saga_id in self._sagas

    def __iter__(self) -> Iterator[str]:
        return iter(self._sagas)

    def __len__(self) -> int:
        return len(self._sagas)

    def put(self, saga: Saga) -> None:
        """Call it after each change, or that of a packed saga is lost."""
        self._sagas[saga.id] = saga

    def pack(self, saga: Saga) -> None:
        body = memoryview(stored.encode(saga))
        starts = range(0, len(body), _CHUNK_BYTES)
        self._sagas[saga.id] = tuple(bytes(body[at : at + _CHUNK_BYTES]) for at in starts)
        self._in_use[saga.id] = saga

    def remove(self, saga: Saga) -> None:
        del self._sagas[saga.id]
