"""Two-phase commit by XA, on MariaDB and MySQL."""

import math
import random
import re
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence

from participant_sdk._base.errors import AbortReason
from participant_sdk._base.logs import logger
from participant_sdk.resource import Wait
from participant_sdk.sql._base import tables
from participant_sdk.sql._base.branch import Branch
from participant_sdk.sql._base.connection import Notes, Rows, SqlConnection
from participant_sdk.sql._base.gids import Gid
from participant_sdk.sql._base.statements import ENDS_TRANSACTION, Statement, Syntax, read
from participant_sdk.sql._dialects import mysql_session
from participant_sdk.sql._dialects.dialect import Dialect, Unfit
from participant_sdk.sql._dialects.mysql_session import error_code
from participant_sdk.sql._dialects.mysql_tables import UnsafeTables

_SURVEY = f"""
SELECT database(), version(), (
    SELECT count(*) FROM information_schema.tables
    WHERE table_schema = database() AND table_name IN ('{tables.STORES}', '{tables.APPLIED}'))"""

# What a setting must not be, and why.
_UNFIT = {
    "read_only": "the server has read_only on. Use the primary's address.",
    "innodb_read_only": "the server has innodb_read_only on. Use the primary's address.",
    "tx_read_only": "tx_read_only is on. Turn it off for this user.",
    "transaction_read_only": "transaction_read_only is on. Turn it off for this user.",
    "wsrep_on": "Galera (wsrep_on) has no XA transactions. Use a server without it.",
}
_SETTINGS = "SHOW VARIABLES WHERE variable_name IN ('{}')".format(
    "', '".join(
        [*_UNFIT, "innodb_flush_log_at_trx_commit", "log_bin", "binlog_format", "sync_binlog"]
    )
)
_OWN_SETTINGS = f"""
SET sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION', sql_safe_updates = 0,
    {mysql_session.NO_LIMITS}, wait_timeout = 28800, lock_wait_timeout = 10,
    innodb_lock_wait_timeout = 10"""

# They start at 0 in each branch, as its connection has been reset. They also count the statements
# of a function that a SELECT called. The Handler_ counters would include the server's own writes.
_WRITE_COUNT = """SHOW SESSION STATUS WHERE variable_name IN (
    'Com_insert', 'Com_insert_select', 'Com_replace', 'Com_replace_select', 'Com_load',
    'Com_update', 'Com_update_multi', 'Com_delete', 'Com_delete_multi')"""
_WRITE_COUNTERS = 9
# The first read of an InnoDB table takes the snapshot, even if it finds nothing.
_NO_ROW = "WHERE store_id = '' AND transaction_id = '' LIMIT 1"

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
    # A row or table that changed since the snapshot, a full disk, a read-only server, and the ways
    # to lose a connection.
    **dict.fromkeys(
        (1020, 1412, 1021, 1290, 1836, 1040, 1053, 1927, 2003, 2006, 2013, 4031),
        AbortReason.RESOURCE_ERROR,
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
_DENIED = 1142
_READ_ONLY = (1290, 1792, 1836)
# The server's answers to a statement that would end the branch, or change its kind.
_NOT_IN_A_BRANCH = (_UNKNOWN_XID, 1398, 1399, 1400, 1440, 1568)


class Mysql(Dialect):
    name = "mysql"
    # Below SERIALIZABLE, XA PREPARE frees gap locks and shared locks.
    prepare_keeps_locks = False
    pins_prepared = True

    def __init__(self) -> None:
        self._unsafe_tables = UnsafeTables()
        self._plainly = ""

    async def set_up(self, connection: SqlConnection) -> None:
        session = await mysql_session.session_of(connection)
        await connection.run(f"{_OWN_SETTINGS}, {session.no_time_limit}")
        # REPEATABLE READ would lock the gaps into which branches put their markers.
        await connection.run("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")

    async def survey(self, connection: SqlConnection) -> None:
        self._plainly = (await mysql_session.session_of(connection)).plainly
        self.write_count = self._plainly + _WRITE_COUNT
        [(database, version, count)] = await self.read(connection, _SURVEY)
        if database is None:
            raise Unfit("the URL names no database. Add one, as in mysql://host/shop.")
        self.location = database
        self._unsafe_tables.look_in(self.literal(database), self._plainly)
        self.has_tables = count == 2
        # Before 8.0.30, MySQL's XA does not agree with its binary log after a crash.
        oldest = (10, 5) if "MariaDB" in version else (8, 0, 30)
        self._is_too_old = tuple(map(int, re.findall(r"\d+", version)[:3])) < oldest
        schema = mysql_session.backquote(database)
        self.stores, self.applied = f"{schema}.{tables.STORES}", f"{schema}.{tables.APPLIED}"

    async def check(self, connection: SqlConnection) -> None:
        if self._is_too_old:
            raise Unfit("the server is older than MariaDB 10.5 or MySQL 8.0.30. Upgrade it.")
        settings = {row[0]: row[1] for row in await self.read(connection, _SETTINGS)}
        for name, complaint in _UNFIT.items():
            if settings.get(name, "OFF") != "OFF":
                raise Unfit(complaint)
        if (flushing := settings["innodb_flush_log_at_trx_commit"]) in ("0", "2"):
            raise Unfit(
                f"with innodb_flush_log_at_trx_commit = {flushing}, a crash can lose a prepared "
                "branch. Set it to 1."
            )
        if settings["log_bin"] == "OFF":
            return
        if settings["binlog_format"] == "STATEMENT":
            raise Unfit(
                "with binlog_format = STATEMENT, a replica may apply XA transactions differently. "
                "Set it to ROW or MIXED."
            )
        if settings["sync_binlog"] != "1":
            raise Unfit(
                f"with sync_binlog = {settings['sync_binlog']}, a crash can lose a commit from "
                "the binary log, which recovery and replicas go by. Set it to 1."
            )

    async def refresh(self, connection: SqlConnection) -> None:
        # An administrator's writes succeed on a server that has become read-only.
        await self.check(connection)
        await self._unsafe_tables.refresh(connection)

    def literal(self, text: str) -> str:
        return f"x'{text.encode().hex()}'"

    async def read(self, connection: SqlConnection, query: str) -> Rows:
        return await connection.rows(self._plainly + query)

    async def await_standby(self, connection: SqlConnection) -> None:
        """No statement can ask whether a replica has caught up."""

    async def write(self, connection: SqlConnection, *statements: str) -> None:
        for statement in statements:
            await connection.run(statement)

    def delete_markers(self, store_id: str, transaction_ids: Sequence[str]) -> str:
        # One look-up for each id. For IN (...), the server may scan all of the store's markers,
        # even on a forced index, and then waits for those of prepared branches.
        listed = " UNION ALL ".join(f"SELECT _binary'{t}' AS id" for t in transaction_ids)
        return (
            f"DELETE m FROM ({listed}) gone STRAIGHT_JOIN {self.applied} m FORCE INDEX (PRIMARY) "
            f"ON m.store_id = '{store_id}' AND m.transaction_id = gone.id"
        )

    async def prepared(self, connection: SqlConnection) -> list[Gid]:
        rows = await connection.rows("XA RECOVER")
        return [gid for row in rows if (gid := Gid.parse_xid(row[0], row[1], row[3]))]

    def finish(self, gid: Gid, *, commit: bool) -> str:
        return f"XA {'COMMIT' if commit else 'ROLLBACK'} {gid.xid}"

    async def is_applied(self, connection: SqlConnection, gid: Gid) -> bool | None:
        try:
            return bool(await connection.rows(f"{self.select_marker(gid)} FOR UPDATE NOWAIT"))
        except Exception as error:
            if self.reason(error) is not AbortReason.LOCK_ACQUIRE_TIMEOUT:
                raise
        logger.warning(
            "Branch %s holds its locks, but XA RECOVER does not list it. If that lasts, restart "
            "the database server, which brings it back so that it can commit.",
            gid.xid,
        )
        return None

    async def interrupt(self, connection: SqlConnection, gid: Gid, notes: Notes) -> None:
        if lock := notes.get("lock"):
            [(connection_id,)] = await connection.rows(f"SELECT is_used_lock('{lock}')")
            try:
                if connection_id is not None:
                    await connection.run(f"KILL {int(connection_id)}")
            except Exception as error:
                if error_code(error) != _UNKNOWN_THREAD:
                    raise

    def rest_before_waits_s(self) -> float:
        # At random, so that several readers leave the cache a gap.
        return random.uniform(0.1, 0.3)

    async def waits(
        self, connection: SqlConnection, waiting: Collection[str], branches: Mapping[str, Branch]
    ) -> list[Wait]:
        """Only those among this process's branches, as the server does not name transactions."""
        before = _by_connection(branches)
        await connection.run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        await connection.run("START TRANSACTION WITH CONSISTENT SNAPSHOT")
        try:
            rows = await connection.rows(_WAITS.format(nonce=secrets.token_hex(8)))
        except Exception as error:
            self.shows_waits = error_code(error) not in _WAITS_ARE_HIDDEN
            raise
        await connection.run("ROLLBACK")
        owners = dict(before.items() & _by_connection(branches).items())
        waits: dict[tuple[str, str], list[str]] = {}
        for waiter, holder, table in rows:
            if waiter in owners and holder in owners:
                waits.setdefault((owners[waiter], table), []).append(owners[holder])
        return [Wait(waiter, sorted(ahead), table) for (waiter, table), ahead in waits.items()]

    async def begin(
        self, connection: SqlConnection, branch: Branch, isolation: str, timeout_s: float
    ) -> None:
        session = await mysql_session.session_of(connection)
        branch.isolation = isolation or session.default_isolation
        if connection.notes.get("timeout_s") != timeout_s:
            connection.notes["timeout_s"] = timeout_s
            # Equal timeouts would fail both sides of a deadlock across databases.
            seconds = random.randint(math.ceil(timeout_s * 0.6), math.ceil(timeout_s))
            waits = f"innodb_lock_wait_timeout={seconds}, lock_wait_timeout={seconds}"
            connection.notes["waits"] = waits
            await connection.run(f"SET {waits}")
            # Names the connection for `interrupt`. Its id would be another's after a restart.
            lock = connection.notes.setdefault("lock", f"txcoord:{secrets.token_hex(16)}")
            [(connection.notes["id"], _)] = await connection.rows(
                f"SELECT connection_id(), get_lock('{lock}', 0) LIMIT 1"
            )
        if branch.is_snapshot:
            await connection.run(f"SET {session.for_snapshot}")
        if branch.isolation != session.default_isolation:
            await connection.run(f"SET TRANSACTION ISOLATION LEVEL {isolation}")
        await connection.run(f"XA START {branch.gid.xid}")

    async def take_snapshot(self, connection: SqlConnection) -> None:
        # Not WITH CONSISTENT SNAPSHOT: only in XA does the server refuse all that would end it.
        await self.read(connection, f"SELECT SQL_NO_CACHE 1 FROM {self.applied} {_NO_ROW}")

    async def check_snapshot(self, connection: SqlConnection, branch: Branch) -> None:
        """The server refuses to read a table that was rebuilt since."""

    def read_statement(self, sql: str, connection: SqlConnection) -> Statement:
        escapes = mysql_session.known_session(connection).backslash_escapes
        return read(sql, Syntax(is_mysql=True, backslash_escapes=escapes))

    async def forbid_writes(self, connection: SqlConnection, branch: Branch) -> None:
        # A transaction cannot turn read-only and back here, so a hidden write is found afterwards.
        branch.write_count_at_read_only = _total(await self.read(connection, _WRITE_COUNT))

    async def allow_writes(self, connection: SqlConnection, branch: Branch) -> bool:
        count = _total(await self.read(connection, _WRITE_COUNT))
        return count is not None and count == branch.write_count_at_read_only

    def inspect(self, statement: Statement, branch: Branch, rows: Callable[[str], Rows]) -> str:
        return self._unsafe_tables.refusal(statement, branch, rows)

    async def look_back(self, connection: SqlConnection, branch: Branch) -> bool:
        return await self._unsafe_tables.look_back(connection, branch)

    async def has_written(self, connection: SqlConnection) -> bool:
        return _total(await self.read(connection, _WRITE_COUNT)) != 0

    async def prepare(self, connection: SqlConnection, branch: Branch) -> None:
        try:
            await connection.run(self._plainly + self.insert_marker(branch.gid))
        except Exception as error:
            if error_code(error) != _DENIED:
                raise
            await connection.run(mysql_session.known_session(connection).set_role)
            await connection.run(self._plainly + self.insert_marker(branch.gid))
        await connection.run(f"XA END {branch.gid.xid}")
        await connection.run(f"XA PREPARE {branch.gid.xid}")

    async def restore(self, connection: SqlConnection) -> bool:
        take_lock = f"get_lock('{connection.notes['lock']}', 0)"
        return await mysql_session.restore(connection, connection.notes["waits"], take_lock)

    async def end(self, connection: SqlConnection, branch: Branch) -> None:
        try:
            await connection.run(f"XA END {branch.gid.xid}")
        except Exception as error:
            # After a deadlock it cannot be ended, only rolled back.
            if error_code(error) not in (1399, 1614, _ROLLED_BACK):
                raise
        await connection.run(f"XA ROLLBACK {branch.gid.xid}")

    def reason(self, error: BaseException) -> AbortReason | None:
        return _REASONS.get(error_code(error))

    def is_conflict(self, error: BaseException) -> bool:
        return error_code(error) in (1020, 1213, 1614)

    def outdates_connections(self, error: BaseException) -> bool:
        return error_code(error) in _READ_ONLY

    def refusal(self, error: BaseException) -> str:
        if error_code(error) not in _NOT_IN_A_BRANCH:
            return ""
        return f"The statement {ENDS_TRANSACTION} DDL commits implicitly, so run it outside."

    def is_not_ours_to_finish(self, error: Exception) -> bool:
        return error_code(error) in (_UNKNOWN_XID, _ROLLED_BACK)

    def advice(self, error: BaseException) -> str:
        return _ADVICE.get(error_code(error), "")


def _by_connection(branches: Mapping[str, Branch]) -> dict[int, str]:
    # A copy, since threads add to it.
    listed = dict(branches).items()
    return {branch.connection.notes["id"]: t for t, branch in listed if branch.connection}


def _total(rows: Rows) -> int | None:
    """None if MySQL's sql_select_limit has cut the list short."""
    return sum(int(count) for _, count in rows) if len(rows) == _WRITE_COUNTERS else None
