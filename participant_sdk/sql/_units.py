"""Units of work: what one connection has run in a branch since its last commit() or rollback().

All units share the branch's one database transaction. Each is undone by going back to a *mark*, a
savepoint that was set before it. That undoes everything since, so it is refused if another unit
would lose by it.
"""

import threading
from collections.abc import Callable

from participant_sdk._errors import AbortReason, TransactionAborted
from participant_sdk.sql._effects import Effect
from participant_sdk.sql._savepoints import Savepoint, Savepoints
from participant_sdk.sql._statements import Statement

Run = Callable[[list[str]], None]

_MARK = "txcoord_mark_"


class Unit:
    def __init__(self, *, is_block: bool) -> None:
        self.is_block = is_block
        self.is_open = True
        # The marks before its first effect, and before its first write or else its last statement.
        self.first: Savepoint | None = None
        self.last: Savepoint | None = None
        # The serial numbers of its latest statements with these effects.
        self.held_at = 0
        self.wrote_at = 0
        self.failure: BaseException | None = None

    @property
    def has_effects(self) -> bool:
        return bool(self.held_at or self.wrote_at or self.failure)


class Units:
    """A method that takes `run` needs the branch's connection. The others work in any thread."""

    def __init__(self, savepoints: Savepoints, *, is_postgres: bool) -> None:
        self._savepoints = savepoints
        self._is_postgres = is_postgres
        self._lock = threading.Lock()
        # Those that are open, and those that were dropped and are not yet undone.
        self._units: list[Unit] = []
        # The latest effect that must last: of any unit that was kept, and of one that is no block.
        self._kept_at = 0
        self._own_kept_at = 0
        # A mark since which nothing has had an effect.
        self._clean: Savepoint | None = None

    def begin(self, *, is_block: bool) -> Unit:
        unit = Unit(is_block=is_block)
        with self._lock:
            self._units = [*(u for u in self._units if u.is_open or u.has_effects), unit]
        return unit

    def keep(self, unit: Unit) -> bool:
        """False if it has been dropped."""
        with self._lock:
            if not unit.is_open:
                return False
            # A block's locks last until the decision. A session expects commit() to free its own.
            self._kept_at = max(self._kept_at, unit.held_at if unit.is_block else unit.wrote_at)
            if not unit.is_block:
                self._own_kept_at = max(self._own_kept_at, unit.wrote_at)
            self._units = [other for other in self._units if other is not unit]
            unit.is_open = False
        return True

    def drop_all(self) -> bool:
        """True if something must be undone before the branch prepares."""
        with self._lock:
            for unit in self._units:
                unit.is_open = False
            return any(unit.wrote_at or unit.failure for unit in self._units)

    def drop_failed(self, failure: BaseException, asker: Unit) -> None:
        """One that can only roll back need not hold up the others until it does."""
        # With a savepoint of its own, it may go back to that and carry on.
        if all(s.name.startswith(_MARK) or not s.name for s in self._savepoints.stack):
            for unit in self._units:
                if unit.failure is failure and unit is not asker and not unit.is_block:
                    unit.is_open = False

    def has_dropped(self, failure: BaseException) -> bool:
        return any(unit.failure is failure and not unit.is_open for unit in self._units)

    def undo_dropped(self, run: Run) -> None:
        dropped = [unit for unit in self._units if not unit.is_open]
        undone = [unit for unit in dropped if unit.last is not None and unit.last.is_open]
        marks = [mark for unit in dropped if (mark := self._way_back(unit))]
        if marks:
            mark = min(marks, key=lambda mark: mark.serial)
            run([f"ROLLBACK TO SAVEPOINT {mark.name}"])
            self._savepoints.drop(self._savepoints.stack.index(mark) + 1)
            self._clean = mark
        if any(unit.wrote_at and unit not in undone for unit in dropped):
            raise _entangled()
        if dropped:
            with self._lock:
                self._units = [unit for unit in self._units if unit not in dropped]

    def _way_back(self, unit: Unit) -> Savepoint | None:
        if not unit.has_effects:
            return None
        for mark in (unit.first, unit.last):
            if mark is not None and mark.is_open and not self._covers_others(mark, unit):
                return mark
        if unit.wrote_at:
            raise _entangled()
        # Its locks and settings stay until the transaction ends.
        return None

    def _covers_others(self, savepoint: Savepoint, unit: Unit, *, blocks: bool = True) -> bool:
        with self._lock:
            latest = [self._kept_at if blocks else self._own_kept_at]
            for other in self._units:
                if other is not unit and other.is_open and (blocks or not other.is_block):
                    latest += (other.held_at, other.wrote_at)
        return max(latest) >= savepoint.serial

    def admit(
        self, unit: Unit, statement: Statement, effect: Effect, serial: int, run: Run
    ) -> None:
        """Sees to it that the statement, which is next to run, can be undone."""
        for verb, name in statement.savepoints:
            savepoint = self._savepoints.get(name) if verb == "ROLLBACK" else None
            # Blocks within a block's savepoint are meant to be undone with it.
            if savepoint and self._covers_others(savepoint, unit, blocks=not unit.is_block):
                raise _entangled()
        # On PostgreSQL even a failed read spoils the whole transaction.
        needs_mark = (effect or self._is_postgres) and not (statement.recovers or unit.wrote_at)
        last = unit.last
        if needs_mark and (last is None or not last.is_open or self._covers_others(last, unit)):
            unit.last = None
            unit.last = self._mark(serial, run)
        self.note(unit, effect, serial)

    def note(self, unit: Unit, effect: Effect, serial: int) -> None:
        if effect is not Effect.NONE:
            unit.first = unit.first or unit.last
            unit.held_at, self._clean = serial, None
        if effect is Effect.WRITES:
            unit.wrote_at = serial

    def _mark(self, serial: int, run: Run) -> Savepoint:
        stack = self._savepoints.stack
        if stack and stack[-1] is self._clean:
            return stack[-1]
        needed = {mark for unit in self._units for mark in (unit.first, unit.last)}
        depth = len(stack)
        while depth and stack[depth - 1].name.startswith(_MARK) and stack[depth - 1] not in needed:
            depth -= 1
        name = f"{_MARK}{depth}"
        # MariaDB replaces a savepoint of the same name, where PostgreSQL would pile them up.
        releases = self._is_postgres and depth < len(stack)
        run([f"RELEASE SAVEPOINT {name}"] * releases + [f"SAVEPOINT {name}"])
        self._savepoints.drop(depth)
        self._clean = self._savepoints.push(name, serial)
        return self._clean


def _entangled() -> TransactionAborted:
    return TransactionAborted(
        AbortReason.ORPHAN_CALL,
        "A session rolled back, or ended without commit(), after another session had worked on "
        "top of its changes. They share one database transaction, so the one cannot be undone "
        "without the other. Commit or roll back the first before the second writes or locks.",
        retryable=False,
    )
