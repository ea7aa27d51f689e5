"""Every saga and enqueued call, as a log last held it."""

from collections import defaultdict

from coordinator.core.sagas import stored


class LoggedSagas(dict):
    """By id. A call whose entry is gone keeps its last state."""

    def __init__(self):
        super().__init__()
        self._pieces = defaultdict(dict)

    def take_in(self, write):
        """Returns those that the write has changed."""
        entries = [e for e in write.entries.values() if e.key.startswith("saga-")]
        for entry in entries:
            if entry.kind == stored.PIECE and entry.body:
                self._pieces[entry.key.partition("/")[0]][entry.key] = entry
        changed = []
        for entry in entries:
            if entry.body and entry.kind != stored.PIECE:
                saga = self[entry.key] = stored.decode(entry.body)
                if not (saga.steps or saga.function):
                    stored.Pieces.read(saga, list(self._pieces[entry.key].values()))
                changed.append(saga)
        return changed

    def is_in_pieces(self, saga):
        return saga.id in self._pieces
