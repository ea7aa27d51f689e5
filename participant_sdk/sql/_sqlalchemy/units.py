"""Units of work: what one connection has run in a branch since its last commit() or rollback().

All units share the branch's one database transaction. Each is undone by going back to a *mark*, a
savepoint that was set before it. That undoes everything since, so it is refused if another unit
would lose by it.

A query may write where its text shows nothing. So the server's count of writes is compared across a
unit's queries, before another unit runs or anything is undone.
"""

import threading
from collections.abc import Callable

from participant_sdk._base.errors import AbortReason, TransactionAborted
from participant_sdk.sql._base.effects import Effect
from participant_sdk.sql._base.savepoints import Savepoint, Savepoints
from participant_sdk.sql._base.statements import Statement

Run = Callable[[list[str]], None]

_MARK = "txcoord_mark_"
# On PostgreSQL it is set in the message that begins the branch.
FIRST_MARK = f"{_MARK}0"


class Unit:
    def __init__(self, *, is_block: bool) -> None:
        self.is_block = is_block
        self.is_open = True
        self.is_kept = False
        # It was dropped for having only read, and its session may yet call commit().
        self.is_abandoned = False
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

    def __init__(
        self, savepoints: Savepoints, count_writes: Callable[[], int | None], *, is_postgres: bool
    ) -> None:
        self._count_writes = count_writes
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
        if is_postgres:
            self._clean = Savepoint(FIRST_MARK, None, 1)
            savepoints.stack.insert(0, self._clean)
        # Who ran the last statement, and its serial if it is a query that is yet to be examined.
        self._latest: Unit | None = None
        self._queried_at = 0
        # The server's count before those queries. None once something else may have changed it.
        self._write_count: int | None = 0

    def begin(self, *, is_block: bool) -> Unit:
        unit = Unit(is_block=is_block)
        with self._lock:
            self._units = [*filter(self._matters, self._units), unit]
        return unit

    def _matters(self, unit: Unit) -> bool:
        return unit.is_open or unit.has_effects or self.is_unexamined(unit)

    def is_unexamined(self, unit: Unit) -> bool:
        return unit is self._latest and bool(self._queried_at)

    def _is_alone(self, unit: Unit) -> bool:
        return not any(other is not unit and self._matters(other) for other in self._units)

    def keep(self, unit: Unit) -> bool:
        """False if it has been dropped."""
        with self._lock:
            if not unit.is_open:
                return False
            if self.is_unexamined(unit) and self._is_alone(unit):
                # Nobody could undo its queries, so there is no need to ask what they did.
                self._queried_at, self._write_count, self._clean = 0, None, None
            self._protect(unit)
            self._units = [other for other in self._units if other is not unit]
            unit.is_open, unit.is_kept = False, True
        return True

    def _protect(self, unit: Unit) -> None:
        # A block's locks last until the decision. A session expects commit() to free its own.
        self._kept_at = max(self._kept_at, unit.held_at if unit.is_block else unit.wrote_at)
        if not unit.is_block:
            self._own_kept_at = max(self._own_kept_at, unit.wrote_at)

    def drop_all(self) -> bool:
        """True if something must be undone before the branch prepares."""
        with self._lock:
            for unit in self._units:
                unit.is_abandoned = unit.is_abandoned or unit.is_open
                unit.is_open = False
            return any(u.wrote_at or u.failure or self.is_unexamined(u) for u in self._units)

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
        if any(map(self._matters, dropped)):
            self._examine()
        undone = [unit for unit in dropped if unit.last is not None and unit.last.is_open]
        marks = [mark for unit in dropped if (mark := self._way_back(unit))]
        if marks:
            mark = min(marks, key=lambda mark: mark.serial)
            run([f"ROLLBACK TO SAVEPOINT {mark.name}"])
            self._savepoints.drop(self._savepoints.stack.index(mark) + 1)
            self._savepoints.has_rolled_back = True
            self._clean, self._write_count = mark, None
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
        goes_on = unit is self._latest
        if not goes_on:
            self._examine()
        for verb, name in statement.savepoints:
            savepoint = self._savepoints.get(name) if verb == "ROLLBACK" else None
            # Blocks within a block's savepoint are meant to be undone with it.
            if savepoint and self._covers_others(savepoint, unit, blocks=not unit.is_block):
                raise _entangled()
        # On PostgreSQL even a failed read spoils the whole transaction.
        needs_mark = (effect or self._is_postgres) and not (statement.recovers or unit.wrote_at)
        last = unit.last
        if needs_mark and (last is None or not last.is_open or self._covers_others(last, unit)):
            self._examine()
            if not unit.wrote_at:
                unit.last = None
                unit.last = self._mark(serial, run)
        self._latest = unit
        if effect in (Effect.QUERIES, Effect.HOLDS) and not statement.recovers:
            # To spare the count, where taking it for a write changes next to nothing.
            if (goes_on and unit.wrote_at and not self._queried_at) or (
                unit.is_block and self._is_alone(unit)
            ):
                effect = Effect.WRITES
            else:
                if self._write_count is None:
                    self._write_count = self._count_writes()
                self._queried_at = serial
        elif statement.recovers and not self._queried_at:
            self._write_count = None
        self.note(unit, effect, serial)

    def _examine(self) -> None:
        unit, serial = self._latest, self._queried_at
        if unit is None or not serial:
            return
        before = self._write_count
        after = None if before is None else self._count_writes()
        has_written = after is None or after != before
        if has_written and unit.is_abandoned and not unit.wrote_at:
            raise left_open()
        with self._lock:
            if has_written:
                self.note(unit, Effect.WRITES, max(serial, unit.held_at))
            if unit.is_kept:
                self._protect(unit)
            self._queried_at, self._write_count = 0, after

    def note(self, unit: Unit, effect: Effect, serial: int) -> None:
        if effect >= Effect.HOLDS:
            unit.first = unit.first or unit.last
            unit.held_at, self._clean = serial, None
        if effect is Effect.WRITES:
            unit.wrote_at, self._write_count = serial, None
            if unit is self._latest:
                self._queried_at = 0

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


def left_open() -> TransactionAborted:
    return TransactionAborted(
        AbortReason.ORPHAN_CALL,
        "A session still had uncommitted changes when its transaction's code ended, or when it was "
        "used elsewhere. Commit or close it before then. Middleware that does so belongs inside "
        "txcoord's.",
        retryable=False,
    )


def _entangled() -> TransactionAborted:
    return TransactionAborted(
        AbortReason.ORPHAN_CALL,
        "A session rolled back, or ended without commit(), after another session had worked on "
        "top of its changes. They share one database transaction, so the one cannot be undone "
        "without the other. Commit or roll back the first before the second writes or locks.",
        retryable=False,
    )
