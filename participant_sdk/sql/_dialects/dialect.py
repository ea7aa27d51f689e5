"""What differs between PostgreSQL, and MariaDB or MySQL."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import ClassVar, Protocol

from participant_sdk._base.errors import AbortReason
from participant_sdk.resource import Wait
from participant_sdk.sql._base.branch import Branch
from participant_sdk.sql._base.connection import Notes, Rows, SqlConnection
from participant_sdk.sql._base.gids import Gid
from participant_sdk.sql._base.statements import Statement

ISOLATION_LEVELS = ("READ UNCOMMITTED", "READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE")
# In place of a level. Both servers take the two together.
SNAPSHOT = "REPEATABLE READ, READ ONLY"


class Unfit(Exception):
    """The database cannot take part as it is. The text follows "Participant X cannot use Y: "."""


class Dialect(Protocol):
    """One object for each database. `survey` comes first, and sets the attributes."""

    name: ClassVar[str]
    prepare_keeps_locks: ClassVar[bool]
    # Whether others can finish a prepared branch only once its connection has closed.
    pins_prepared: ClassVar[bool] = False

    # Differs for a copy of the database on the same server.
    location: str
    has_tables: bool
    # Until `waits` finds that the user may not see them.
    shows_waits: bool = True
    # The tables' full names, which hold whatever a branch does to its search path.
    stores: str
    applied: str
    # A query whose last column sums to a number that each write of a branch changes.
    write_count: str

    # The database as a whole

    async def set_up(self, connection: SqlConnection) -> None:
        """Frees a reserved connection of the defaults that are meant for the application."""

    async def survey(self, connection: SqlConnection) -> None: ...

    async def check(self, connection: SqlConnection) -> None:
        """Raises Unfit if it cannot prepare durably."""

    def literal(self, text: str) -> str: ...

    async def read(self, connection: SqlConnection, query: str) -> Rows:
        """On an idle connection of any kind."""

    async def write(self, connection: SqlConnection, *statements: str) -> None:
        """Returns once they are durable. Holds no lock between round trips."""

    async def await_standby(self, connection: SqlConnection) -> None:
        """Returns once all commits that can be seen would survive a failover (rule 23)."""

    async def refresh(self, connection: SqlConnection) -> None:
        """At each scan. Raises Unfit if the server's settings have stopped being fit."""
        await self.check(connection)

    def delete_markers(self, store_id: str, transaction_ids: Sequence[str]) -> str: ...

    async def prepared(self, connection: SqlConnection) -> list[Gid]:
        """Branches of any txcoord store. On MariaDB and MySQL, those of the whole server."""

    def finish(self, gid: Gid, *, commit: bool) -> str: ...

    async def finish_orphan(self, connection: SqlConnection, gid: Gid, *, commit: bool) -> None:
        """On a connection other than the one that prepared it."""
        await connection.run(self.finish(gid, commit=commit))

    async def is_applied(self, connection: SqlConnection, gid: Gid) -> bool | None:
        """For a branch that is not listed as prepared. None if it is still held somewhere."""

    async def interrupt(self, connection: SqlConnection, gid: Gid, notes: Notes) -> None:
        """Ends the server's side of an unprepared branch. `notes` are its connection's, if any."""

    def rest_before_waits_s(self) -> float:
        return 0.0

    async def waits(
        self, connection: SqlConnection, waiting: Collection[str], branches: Mapping[str, Branch]
    ) -> list[Wait]:
        """Whom these transactions wait for. `branches` is all of this process's, kept current."""

    # One branch

    async def begin(
        self, connection: SqlConnection, branch: Branch, isolation: str, timeout_s: float
    ) -> None:
        """Sets `branch.isolation`. The timeout is for each lock."""

    async def take_snapshot(self, connection: SqlConnection) -> None:
        """Fixes what a branch that began as SNAPSHOT sees. Nothing earlier may have done so."""

    async def check_snapshot(self, connection: SqlConnection, branch: Branch) -> None:
        """At its end. Raises TransactionAborted if it may have shown another moment."""

    def read_statement(self, sql: str, connection: SqlConnection) -> Statement: ...

    async def forbid_writes(self, connection: SqlConnection, branch: Branch) -> None: ...

    async def allow_writes(self, connection: SqlConnection, branch: Branch) -> bool:
        """False if something was written all the same."""

    def inspect(self, statement: Statement, branch: Branch, rows: Callable[[str], Rows]) -> str:
        """Sees each statement of a SQLAlchemy branch before it runs. May return a refusal."""
        return ""

    async def look_back(self, connection: SqlConnection, branch: Branch) -> bool:
        """Sets `branch.left_behind`. True if it is certain that a rollback would leave that."""
        return False

    async def has_written(self, connection: SqlConnection) -> bool:
        """Whether its branch has changed anything."""

    async def prepare(self, connection: SqlConnection, branch: Branch) -> None: ...

    async def end(self, connection: SqlConnection, branch: Branch) -> None:
        """Ends a branch that is not prepared. Only one that changed nothing `was_committed`."""

    async def conclude(self, connection: SqlConnection, gid: Gid, *, commit: bool) -> None:
        """On the connection that prepared it. A commit returns once it is durable."""
        await connection.run(self.finish(gid, commit=commit))

    async def restore(self, connection: SqlConnection) -> bool:
        """After `end` or `conclude`: makes the session as it was set up. False if it cannot be."""
        return True

    def insert_marker(self, gid: Gid) -> str:
        return f"INSERT INTO {self.applied} VALUES ('{gid.store_id}', '{gid.transaction_id}')"

    def select_marker(self, gid: Gid) -> str:
        return (
            f"SELECT 1 FROM {self.applied} "
            f"WHERE store_id = '{gid.store_id}' AND transaction_id = '{gid.transaction_id}'"
        )

    # Errors

    def reason(self, error: BaseException) -> AbortReason | None:
        """Why to abort, for an error that is not the application's doing."""

    def is_conflict(self, error: BaseException) -> bool:
        """Whether the server chose this branch as the loser among serializable ones."""

    def outdates_connections(self, error: BaseException) -> bool:
        """Whether the pool's other connections would fail in the same way, and new ones may not."""

    def refusal(self, error: BaseException) -> str:
        """Why, if the server has refused a statement that cannot be part of a branch."""
        return ""

    def is_not_ours_to_finish(self, error: Exception) -> bool:
        """The branch is unknown, finished, or in another connection's hands."""

    def advice(self, error: BaseException) -> str:
        """The way out, as a sentence, or nothing."""
