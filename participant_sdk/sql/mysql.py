"""Two-phase commit by XA, on MariaDB and MySQL."""

import math
import random
import secrets
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from participant_sdk._branches import logger
from participant_sdk._errors import AbortReason
from participant_sdk.resource import Wait
from participant_sdk.sql import tables
from participant_sdk.sql._branch import Branch
from participant_sdk.sql._statements import Statement, Syntax
from participant_sdk.sql.dialect import Dialect, Unfit
from participant_sdk.sql.gids import Gid
from participant_sdk.sql.lines import Line, Rows

_SURVEY = f"""
SELECT database(), @@sql_mode, version(), (
    SELECT count(*) FROM information_schema.tables
    WHERE table_schema = database() AND table_name IN ('{tables.STORES}', '{tables.APPLIED}'))"""

# These also count the statements of a function that a SELECT called. The Handler_ counters would
# include the server's own writes, such as to a log table.
_WRITE_COUNT = """SHOW SESSION STATUS WHERE variable_name IN (
    'Com_insert', 'Com_insert_select', 'Com_replace', 'Com_replace_select', 'Com_load',
    'Com_update', 'Com_update_multi', 'Com_delete', 'Com_delete_multi')"""

_WITHOUT_TRANSACTIONS = """
SELECT t.table_name, t.engine FROM information_schema.tables t
JOIN information_schema.engines e ON e.engine = t.engine AND e.transactions <> 'YES'
WHERE t.table_schema IN (database(), {names}) AND t.table_name IN ({names})"""
_ENGINE_CHECK_S = 60.0
_MAX_CHECKED = 2_000

# The server answers from a cache, which it renews only when nobody has read it for 0.1 s. It is
# fresh if it lists this very statement.
_WAITS = """/* {nonce} */
SELECT waiter.trx_mysql_thread_id, holder.trx_mysql_thread_id, l.lock_table
FROM information_schema.innodb_trx own, information_schema.innodb_lock_waits w
JOIN information_schema.innodb_trx waiter ON waiter.trx_id = w.requesting_trx_id
JOIN information_schema.innodb_trx holder ON holder.trx_id = w.blocking_trx_id
JOIN information_schema.innodb_locks l ON l.lock_id = w.requested_lock_id
WHERE own.trx_mysql_thread_id = connection_id() AND locate('{nonce}', own.trx_query)
    AND waiter.trx_id <> 0 AND holder.trx_id <> 0"""
# The user lacks PROCESS, or this is MySQL, which has no such tables.
_WAITS_ARE_HIDDEN = (1227, 1109)

_REASONS = {
    1213: AbortReason.DEADLOCK,
    1614: AbortReason.DEADLOCK,
    1205: AbortReason.LOCK_ACQUIRE_TIMEOUT,
    3572: AbortReason.LOCK_ACQUIRE_TIMEOUT,
    1792: AbortReason.READ_ONLY_VIOLATED,
    # A snapshot conflict, a full disk, a read-only server, and the ways to lose a connection.
    **dict.fromkeys(
        (1020, 1021, 1290, 1040, 1053, 1927, 2003, 2006, 2013, 4031), AbortReason.RESOURCE_ERROR
    ),
}
_ADVICE = {
    1040: "Raise max_connections, or use smaller pools.",
    1044: "Create the database and grant the user access to it, or correct the URL.",
    1045: "Check the user and password in the URL.",
    1049: "Create the database, or correct its name in the URL.",
    1142: "Grant the user that right.",
    1227: "On MySQL, run: GRANT XA_RECOVER_ADMIN ON *.* TO the user.",
    1401: "On MySQL, run: GRANT XA_RECOVER_ADMIN ON *.* TO the user.",
}
_UNKNOWN_XID, _ROLLED_BACK, _UNKNOWN_THREAD = 1397, 1402, 1094


class Mysql(Dialect):
    name = "mysql"
    # REPEATABLE READ would lock the gaps into which branches put their markers.
    set_up = ("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",)
    pins_prepared = True

    def __init__(self) -> None:
        # When each set of names was last seen to hold only tables with transactions.
        self._checked_s: dict[frozenset[str], float] = {}

    async def survey(self, line: Line) -> None:
        [(database, mode, version, count)] = await line.rows(_SURVEY)
        if database is None:
            raise Unfit("the URL names no database. Add one, as in mysql://host/shop.")
        self.location = database
        self.syntax = Syntax(is_mysql=True, backslash_escapes="NO_BACKSLASH_ESCAPES" not in mode)
        self.has_tables = count == 2
        oldest = (10, 5) if "MariaDB" in version else (8, 0)
        self._is_too_old = tuple(int(part) for part in version.split(".")[:2]) < oldest
        schema = "`" + database.replace("`", "``") + "`"
        self.stores, self.applied = f"{schema}.{tables.STORES}", f"{schema}.{tables.APPLIED}"

    async def check(self, line: Line) -> None:
        if self._is_too_old:
            raise Unfit("the server is older than MariaDB 10.5 or MySQL 8.0. Upgrade it.")
        [(flushing,)] = await line.rows("SELECT @@innodb_flush_log_at_trx_commit")
        if flushing in (0, 2):
            raise Unfit(
                f"with innodb_flush_log_at_trx_commit = {flushing}, a crash can lose a prepared "
                "branch. Set it to 1."
            )

    def literal(self, text: str) -> str:
        return f"x'{text.encode().hex()}'"

    async def write(self, line: Line, *statements: str) -> None:
        for statement in statements:
            await line.run(statement)

    def delete_markers(self, store_id: str, transaction_ids: Sequence[str]) -> str:
        # One look-up for each id. For IN (...), the server may scan all of the store's markers,
        # even on a forced index, and then waits for those of prepared branches.
        listed = " UNION ALL ".join(f"SELECT _binary'{t}' AS id" for t in transaction_ids)
        return (
            f"DELETE m FROM ({listed}) gone STRAIGHT_JOIN {self.applied} m FORCE INDEX (PRIMARY) "
            f"ON m.store_id = '{store_id}' AND m.transaction_id = gone.id"
        )

    async def prepared(self, line: Line) -> list[Gid]:
        rows = await line.rows("XA RECOVER")
        return [gid for row in rows if (gid := Gid.parse_xid(row[0], row[1], row[3]))]

    def finish(self, gid: Gid, *, commit: bool) -> str:
        return f"XA {'COMMIT' if commit else 'ROLLBACK'} {gid.xid}"

    async def is_applied(self, line: Line, gid: Gid) -> bool | None:
        try:
            return bool(await line.rows(f"{self.select_marker(gid)} FOR UPDATE NOWAIT"))
        except Exception as error:
            if self.reason(error) is not AbortReason.LOCK_ACQUIRE_TIMEOUT:
                raise
        logger.warning(
            "Branch %s holds its locks, but XA RECOVER does not list it. If that lasts, restart "
            "the database server, which brings it back so that it can commit.",
            gid.xid,
        )
        return None

    async def interrupt(self, line: Line, gid: Gid, notes: Mapping[object, str]) -> None:
        if lock := notes.get("lock"):
            [(connection_id,)] = await line.rows(f"SELECT is_used_lock('{lock}')")
            try:
                if connection_id is not None:
                    await line.run(f"KILL {int(connection_id)}")
            except Exception as error:
                if _code(error) != _UNKNOWN_THREAD:
                    raise

    def rest_before_waits_s(self) -> float:
        # At random, so that several readers leave the cache a gap.
        return random.uniform(0.1, 0.3)

    async def waits(
        self, line: Line, transaction_ids: Collection[str], branches: Mapping[str, Branch]
    ) -> list[Wait]:
        """Only those among this process's branches, as the server does not name transactions."""
        before = _by_connection(branches)
        await line.run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        await line.run("START TRANSACTION WITH CONSISTENT SNAPSHOT")
        try:
            rows = await line.rows(_WAITS.format(nonce=secrets.token_hex(8)))
        except Exception as error:
            self.shows_waits = _code(error) not in _WAITS_ARE_HIDDEN
            raise
        await line.run("ROLLBACK")
        owners = dict(before.items() & _by_connection(branches).items())
        waits: dict[tuple[str, str], list[str]] = {}
        for waiter, holder, table in rows:
            if waiter in owners and holder in owners:
                waits.setdefault((owners[waiter], table), []).append(owners[holder])
        return [Wait(waiter, sorted(ahead), table) for (waiter, table), ahead in waits.items()]

    async def begin(self, line: Line, gid: Gid, isolation: str, lock_timeout_s: float) -> None:
        if line.notes.get("lock_timeout_s") != lock_timeout_s:
            # Equal timeouts would fail both sides of a deadlock across databases.
            seconds = random.randint(math.ceil(lock_timeout_s * 0.6), math.ceil(lock_timeout_s))
            await line.run(f"SET innodb_lock_wait_timeout={seconds}, lock_wait_timeout={seconds}")
            if isolation:
                await line.run(f"SET SESSION TRANSACTION ISOLATION LEVEL {isolation}")
            # Names the connection for `interrupt`. Its id would be another's after a restart.
            lock = line.notes.setdefault("lock", f"txcoord:{secrets.token_hex(16)}")
            [(line.notes["id"], _)] = await line.rows(
                f"SELECT connection_id(), get_lock('{lock}', 0)"
            )
            line.notes["lock_timeout_s"] = lock_timeout_s
        await line.run(f"XA START {gid.xid}")

    async def forbid_writes(self, line: Line, branch: Branch) -> None:
        # A transaction cannot turn read-only and back here, so a hidden write is found afterwards.
        branch.write_count_at_read_only = _total(await line.rows(_WRITE_COUNT))

    async def allow_writes(self, line: Line, branch: Branch) -> bool:
        return _total(await line.rows(_WRITE_COUNT)) == branch.write_count_at_read_only

    def inspect(self, statement: Statement, branch: Branch, rows: Callable[[str], Rows]) -> str:
        if branch.may_have_written and not branch.wrote and branch.write_count is None:
            branch.write_count = _total(rows(_WRITE_COUNT))
        now_s, targets = time.monotonic(), statement.targets
        if not targets or now_s < self._checked_s.get(targets, -math.inf) + _ENGINE_CHECK_S:
            return ""
        names = ", ".join(f"_utf8mb4 {self.literal(name)}" for name in targets)
        for table, engine in rows(_WITHOUT_TRANSACTIONS.format(names=names)):
            return (
                f"Table {table} uses the engine {engine}, which cannot roll back. "
                f"Run: ALTER TABLE {table} ENGINE=InnoDB"
            )
        if len(self._checked_s) >= _MAX_CHECKED:
            self._checked_s.clear()
        self._checked_s[targets] = now_s
        return ""

    def wrote(self, branch: Branch) -> tuple[str, Callable[[Rows], bool]]:
        return _WRITE_COUNT, lambda rows: _total(rows) != branch.write_count

    async def prepare(self, line: Line, branch: Branch) -> None:
        await line.run(self.insert_marker(branch.gid))
        await line.run(f"XA END {branch.gid.xid}")
        await line.run(f"XA PREPARE {branch.gid.xid}")

    async def end(self, line: Line, gid: Gid, *, was_committed: bool) -> None:
        try:
            await line.run(f"XA END {gid.xid}")
        except Exception as error:
            # After a deadlock it cannot be ended, only rolled back.
            if _code(error) not in (1399, 1614, _ROLLED_BACK):
                raise
        await line.run(f"XA ROLLBACK {gid.xid}")

    def reason(self, error: BaseException) -> AbortReason | None:
        return _REASONS.get(_code(error))

    def is_not_ours_to_finish(self, error: Exception) -> bool:
        return _code(error) in (_UNKNOWN_XID, _ROLLED_BACK)

    def advice(self, error: BaseException) -> str:
        return _ADVICE.get(_code(error), "")


def _code(error: BaseException) -> int:
    return error.args[0] if error.args and isinstance(error.args[0], int) else 0


def _by_connection(branches: Mapping[str, Branch]) -> dict[int, str]:
    return {branch.line.notes["id"]: t for t, branch in branches.items() if branch.line}


def _total(rows: Rows) -> int:
    return sum(int(count) for _, count in rows)
