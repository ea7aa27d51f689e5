"""A branch's savepoints, and whose work a rollback to each would undo."""

from dataclasses import dataclass, field

from participant_sdk._base.errors import AbortReason, TransactionAborted
from participant_sdk._context.follow_ups import FollowUp, savepoints_variable
from participant_sdk.sql._base.statements import Statement


@dataclass(eq=False, slots=True)
class Savepoint:
    name: str
    # The block and the statement that made it. Those with no block are guarded by `Units`.
    maker: object
    serial: int
    # Code outside it has run a statement since, which a rollback would silently undo.
    covers_others: bool = False
    is_open: bool = True
    follow_ups: list[FollowUp] = field(default_factory=list)

    def enter(self) -> None:
        """Puts the running code inside it."""
        savepoints_variable.set((*[s for s in savepoints_variable.get() if s.is_open], self))

    def drop_follow_ups(self) -> None:
        while self.follow_ups:
            self.follow_ups.pop().is_dropped = True


class Savepoints:
    def __init__(self) -> None:
        self.stack: list[Savepoint] = []
        self.has_rolled_back = False

    def admit(self, statement: Statement) -> TransactionAborted | None:
        """Why the statement may not run, if it may not."""
        if not self.stack:
            return None
        inside = savepoints_variable.get()
        for verb, name in statement.savepoints:
            target = self.get(name) if verb == "ROLLBACK" else None
            if target is not None and target.maker is not None and target.covers_others:
                message = (
                    "Rolling back this savepoint would also undo the statements of a parallel "
                    "task, or what another session flushed. Give each task its own connection() "
                    "or session() block, and flush an outer session before the savepoint."
                )
                return TransactionAborted(AbortReason.ORPHAN_CALL, message, retryable=False)
        if not statement.savepoints or statement.writes:
            for savepoint in self.stack:
                savepoint.covers_others = savepoint.covers_others or savepoint not in inside
        return None

    def note_flush(self, block: object, first_serial: int) -> None:
        """A session that is older than a savepoint may flush changes that were made before it."""
        for savepoint in self.stack:
            if savepoint.maker is not block and savepoint.serial >= first_serial:
                savepoint.covers_others = True

    def note_success(self, statement: Statement, block: object, serial: int) -> None:
        for verb, name in statement.savepoints:
            self.has_rolled_back |= verb == "ROLLBACK"
            if verb == "SAVEPOINT":
                self.push(name, serial, block).enter()
            elif savepoint := self.get(name):
                if verb == "ROLLBACK":
                    savepoint.drop_follow_ups()
                self.drop(self.stack.index(savepoint) + (verb == "ROLLBACK"))

    def push(self, name: str, serial: int, block: object = None) -> Savepoint:
        self.stack.append(Savepoint(name, block, serial))
        return self.stack[-1]

    def get(self, name: str) -> Savepoint | None:
        return next((s for s in reversed(self.stack) if s.name == name), None)

    def release(self, savepoint: Savepoint) -> None:
        if savepoint.is_open:
            self.drop(self.stack.index(savepoint))

    def drop(self, start: int = 0) -> None:
        while len(self.stack) > start:
            self.stack.pop().is_open = False
