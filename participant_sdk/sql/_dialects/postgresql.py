"""Two-phase commit in PostgreSQL's SQL."""

import random
import secrets
from collections.abc import Collection, Mapping, Sequence

from participant_sdk._base.errors import AbortReason
from participant_sdk.resource import Wait
from participant_sdk.sql._base import tables
from participant_sdk.sql._base.branch import Branch
from participant_sdk.sql._base.connection import ON_BEGIN, UNREPLICATED, Notes, Rows, SqlConnection
from participant_sdk.sql._base.gids import Gid, labelled_transaction
from participant_sdk.sql._base.statements import Statement, Syntax, read
from participant_sdk.sql._dialects import postgresql_snapshot
from participant_sdk.sql._dialects.dialect import Dialect, Unfit
from participant_sdk.sql._dialects.postgresql_session import (
    LOGIN,
    Session,
    as_owner_of,
    become,
    quote,
    session_of,
)

_SURVEY = f"""
SELECT (SELECT oid::text FROM pg_database WHERE datname = current_database()),
    (SELECT relnamespace::regnamespace::text FROM pg_class
        WHERE oid = to_regclass('{tables.STORES}') AND to_regclass('{tables.APPLIED}') IS NOT NULL),
    session_user::text, current_setting('role'), current_setting('search_path')"""

_CHECK = """
SELECT current_setting('server_version_num')::int,
    current_setting('max_prepared_transactions')::int, pg_is_in_recovery(),
    current_setting('default_transaction_read_only'),
    current_setting('synchronous_standby_names')"""

_OWN_SETTINGS = """
SELECT set_config(name, value, false) FROM pg_settings JOIN (VALUES
    ('statement_timeout', '0'), ('lock_timeout', '0'), ('idle_session_timeout', '0'),
    ('transaction_timeout', '0'), ('default_transaction_isolation', 'read committed')
) AS own (name, value) USING (name)"""
# A stricter isolation would fail when replicas meet.
_PLAINLY = (
    "SET LOCAL statement_timeout=0;SET LOCAL lock_timeout='10s';"
    "SET LOCAL idle_in_transaction_session_timeout='10s';SET LOCAL client_min_messages=warning"
)

# A branch may ask to wait for the standby, but not to skip that wait (rule 23).
_FOR_STANDBY = (
    ",set_config('client_min_messages','warning',true),"
    "CASE WHEN current_setting('synchronous_commit') IN ('off','local') "
    "THEN set_config('synchronous_commit',{},true) END"
)
# The session is put back at the prepare, but its locks must last until the decision.
_KEEP_LOCKS = """
SELECT CASE
    WHEN objsubid = 1 AND mode = 'ShareLock' THEN pg_advisory_xact_lock_shared(key)
    WHEN objsubid = 1 THEN pg_advisory_xact_lock(key)
    WHEN mode = 'ShareLock' THEN pg_advisory_xact_lock_shared(classid::int, objid::int)
    ELSE pg_advisory_xact_lock(classid::int, objid::int) END
FROM pg_locks, LATERAL (SELECT (classid::bigint << 32) | objid::bigint) AS whole (key)
WHERE locktype = 'advisory' AND pid = pg_backend_pid();"""

_DURABLY = """SELECT set_config('synchronous_commit', 'local', true)
WHERE current_setting('synchronous_commit') = 'off'"""

# A write to a foreign table takes no transaction id.
_WROTE = """
SELECT pg_current_xact_id_if_assigned() IS NOT NULL OR CASE
    WHEN EXISTS (SELECT FROM pg_foreign_table) THEN EXISTS (
        SELECT FROM pg_locks JOIN pg_foreign_table ON ftrelid = relation
        WHERE pid = pg_backend_pid() AND mode = 'RowExclusiveLock')
    ELSE false END"""

# Within a transaction, a write changes it. Row locks and sequences do not.
_WRITE_COUNT = """
SELECT CASE WHEN pg_current_xact_id_if_assigned() IS NULL THEN 0 ELSE (
    SELECT coalesce(sum(pg_stat_get_xact_tuples_inserted(relation)
        + pg_stat_get_xact_tuples_updated(relation) + pg_stat_get_xact_tuples_deleted(relation)
        + (mode <> 'RowExclusiveLock' OR current_setting('track_counts') = 'off')::int), 0)
    FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'relation'
        AND mode IN ('RowExclusiveLock', 'AccessExclusiveLock')) END"""

# A login that acts as another role is shown no state or wait event, even of its own sessions.
_WAITERS = """
SELECT pid, application_name,
    CASE WHEN wait_event_type = 'Lock' OR state IS NULL THEN pg_blocking_pids(pid) END
FROM pg_stat_get_activity(NULL) WHERE application_name ^@ 'txc:' OR wait_event_type = 'Lock'"""

# For each waiter: a table, and the prepared transactions in its way, which have no process.
_LOCKS = """
WITH locks AS MATERIALIZED (SELECT * FROM pg_locks)
SELECT w.pid,
    coalesce(w.relation, (
        SELECT min(relation) FROM locks WHERE pid = w.pid AND locktype = 'tuple'))::regclass::text,
    ARRAY(
        SELECT p.gid FROM locks h
        JOIN locks own ON own.virtualtransaction = h.virtualtransaction AND own.pid IS NULL
        JOIN pg_prepared_xacts p ON p.transaction = own.transactionid
        WHERE h.pid IS NULL
            AND (h.locktype, h.database, h.relation, h.transactionid, h.classid, h.objid)
            IS NOT DISTINCT FROM
            (w.locktype, w.database, w.relation, w.transactionid, w.classid, w.objid))
FROM locks w WHERE NOT w.granted"""

_REASONS = {
    "40P01": AbortReason.DEADLOCK,
    "55P03": AbortReason.LOCK_ACQUIRE_TIMEOUT,
    "25006": AbortReason.READ_ONLY_VIOLATED,
    # A serialization failure, and an idle timeout.
    "40001": AbortReason.RESOURCE_ERROR,
    "25P03": AbortReason.RESOURCE_ERROR,
}
# A lost connection, exhausted resources, a shutdown, and I/O.
_TRANSIENT = ("08", "53", "57P", "58")
_ADVICE = {
    "25P01": "The database's transaction was ended by something other than txcoord.",
    "28": "Check the user and password in the URL, and the server's pg_hba.conf.",
    "3D000": "Create the database, or correct its name in the URL.",
    "3F000": "Set a search_path that names a schema in which the role may create tables.",
    "42501": "Grant the role that right. All replicas must use one role.",
    "53200": "Raise max_prepared_transactions, and restart the server.",
    "53300": "Raise max_connections, or use smaller pools.",
    "0A000": "A two-phase transaction cannot use NOTIFY, temporary or foreign tables, or held "
    "cursors. Do that after it has committed.",
}
_TRIES_FOR_SESSION = 200
_STANDARD = Syntax(is_mysql=False, backslash_escapes=False)
_WITH_ESCAPES = Syntax(is_mysql=False, backslash_escapes=True)
# psycopg gives no code for a failure to connect, and PgBouncer gives 08P01 for all.
_UNCODED = (("authentication failed", "28"), ("FATAL:  database", "3D000"))


class Postgresql(Dialect):
    name = "postgresql"
    prepare_keeps_locks = True
    write_count = _WRITE_COUNT

    def __init__(self, after_begin: str = "") -> None:
        """`after_begin` starts with a semicolon, and rides with each branch's BEGIN."""
        self._after_begin = after_begin
        self._standbys = ""

    async def set_up(self, connection: SqlConnection) -> None:
        if not (await session_of(connection)).is_pooled:
            await connection.run(_OWN_SETTINGS)

    async def survey(self, connection: SqlConnection) -> None:
        [(self.location, schema, user, role, path)] = await self.read(connection, _SURVEY)
        # The role that has the rights to txcoord's tables, whichever a branch takes on.
        self._become_owner = become(user, role)
        self._as_surveyed = (
            f"{become(user, role, 'SET LOCAL')};SELECT set_config('search_path',{quote(path)},true)"
        )
        self.has_tables = schema is not None
        self.stores, self.applied = f"{schema}.{tables.STORES}", f"{schema}.{tables.APPLIED}"

    async def check(self, connection: SqlConnection) -> None:
        rows = await self.read(connection, _CHECK)
        [(version, slots, is_standby, read_only, self._standbys)] = rows
        if version < 130000:
            raise Unfit("the server is older than PostgreSQL 13. Upgrade it.")
        if is_standby:
            raise Unfit("the server is a read-only standby. Use the primary's address.")
        if read_only == "on":
            raise Unfit("default_transaction_read_only is on. Turn it off for this role.")
        if not slots:
            raise Unfit(
                "PostgreSQL has max_prepared_transactions = 0. Set it to the same number as "
                "max_connections, and restart the server."
            )

    def literal(self, text: str) -> str:
        return f"convert_from(decode('{text.encode().hex()}', 'hex'), 'UTF8')"

    async def read(self, connection: SqlConnection, query: str) -> Rows:
        session = await session_of(connection)
        if not session.is_pooled:
            return await connection.rows(query)
        await _begin(connection, f"BEGIN ISOLATION LEVEL READ COMMITTED{session.enter};{_PLAINLY}")
        rows = await connection.rows(query)
        await connection.run("ROLLBACK")
        return rows

    async def write(self, connection: SqlConnection, *statements: str) -> None:
        # One message is one transaction.
        level = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED"
        if (session := await session_of(connection)).is_pooled:
            level += f"{session.enter};{self._as_surveyed}"
        connection.notes.pop(UNREPLICATED, None)
        await connection.run(";".join([level, _PLAINLY, _DURABLY, *statements]))
        if UNREPLICATED in connection.notes:
            raise ConnectionError("a write stopped waiting for its synchronous standby")

    async def await_standby(self, connection: SqlConnection) -> None:
        # A standby that has this commit has all earlier ones. A row of its own blocks nobody.
        nobody = Gid("", secrets.token_hex(8))
        await self.write(
            connection, self.insert_marker(nobody), self.delete_markers("", [nobody.transaction_id])
        )

    def delete_markers(self, store_id: str, transaction_ids: Sequence[str]) -> str:
        listed = "', '".join(transaction_ids)
        condition = f"store_id = '{store_id}' AND transaction_id IN ('{listed}')"
        return f"DELETE FROM {self.applied} WHERE {condition}"

    async def prepared(self, connection: SqlConnection) -> list[Gid]:
        rows = await self.read(
            connection,
            "SELECT gid FROM pg_prepared_xacts WHERE database = current_database() "
            "ORDER BY prepared",
        )
        return [gid for (text,) in rows if (gid := Gid.parse(text))]

    def finish(self, gid: Gid, *, commit: bool) -> str:
        return f"{'COMMIT' if commit else 'ROLLBACK'} PREPARED '{gid}'"

    async def finish_orphan(self, connection: SqlConnection, gid: Gid, *, commit: bool) -> None:
        finish = self.finish(gid, commit=commit)
        if await _is_allowed(connection, finish):
            return
        async with as_owner_of(connection, gid):
            # A pooler may give each statement another session, and only one has the role.
            for _ in range(_TRIES_FOR_SESSION if (await session_of(connection)).is_pooled else 0):
                if await _is_allowed(connection, finish):
                    return
            await connection.run(finish)

    async def is_applied(self, connection: SqlConnection, gid: Gid) -> bool | None:
        return bool(await self.read(connection, self.select_marker(gid)))

    async def interrupt(self, connection: SqlConnection, gid: Gid, notes: Notes) -> None:
        # By label, since a process id is reused, and means nothing behind a pooler.
        # The right to end a session is its login's, not that of the role that it acts as.
        # Another login's is left to the server, and must not hold up other decisions.
        await _is_allowed(
            connection,
            "SET LOCAL ROLE NONE;SELECT pg_terminate_backend(pid) "
            f"FROM pg_stat_get_activity(NULL) WHERE application_name = '{gid.label}'",
        )

    async def waits(
        self, connection: SqlConnection, waiting: Collection[str], branches: Mapping[str, Branch]
    ) -> list[Wait]:
        sessions = await connection.rows(_WAITERS)
        owners = {pid: labelled_transaction(name or "") for pid, name, _ in sessions}
        blockers = {pid: pids for pid, _, pids in sessions if pids}
        waiters = [(pid, t) for pid in blockers if (t := owners[pid]) and t in waiting]
        if not waiters:
            return []
        locks = {pid: (table, gids) for pid, table, gids in await connection.rows(_LOCKS)}
        report = []
        for waiter, transaction_id in waiters:
            ahead: set[str] = set()
            # A session that is not ours passes on the wait to whoever it waits for.
            chain = [waiter]
            for pid in chain:
                gids = map(Gid.parse, locks.get(pid, ("", ()))[1])
                ahead.update(gid.transaction_id for gid in gids if gid)
                for blocker in blockers.get(pid, ()):
                    if owner := owners.get(blocker):
                        ahead.add(owner)
                    elif blocker not in chain:
                        chain.append(blocker)
            if ahead and waiter in locks:
                report.append(Wait(transaction_id, sorted(ahead), locks[waiter][0] or "a lock"))
        return report

    async def begin(
        self, connection: SqlConnection, branch: Branch, isolation: str, timeout_s: float
    ) -> None:
        session = await session_of(connection)
        branch.isolation = isolation or session.default_isolation
        isolation = isolation or session.isolation
        # Equal timeouts would fail both sides of a deadlock that nobody can see.
        timeout_ms = max(1, int(timeout_s * random.uniform(750, 1000)))
        sql = (
            f"BEGIN{isolation and ' ISOLATION LEVEL '}{isolation}{session.enter};"
            f"SET LOCAL application_name='{branch.gid.label}';SET LOCAL lock_timeout={timeout_ms}"
        )
        if branch.is_snapshot:
            # The pool's checkout events come later, as a SELECT among them would take it now.
            await connection.run(f"{sql};{postgresql_snapshot.MAY_IDLE}")
        else:
            await _begin(connection, sql, self._after_begin)

    async def take_snapshot(self, connection: SqlConnection) -> None:
        await _begin(connection, postgresql_snapshot.TAKE, self._after_begin)

    async def check_snapshot(self, connection: SqlConnection, branch: Branch) -> None:
        await postgresql_snapshot.check(connection, branch.savepoints.has_rolled_back)

    def read_statement(self, sql: str, connection: SqlConnection) -> Statement:
        escapes = "\\" in sql and connection.reported("standard_conforming_strings") != "on"
        return read(sql, _WITH_ESCAPES if escapes else _STANDARD)

    async def forbid_writes(self, connection: SqlConnection, branch: Branch) -> None:
        # Only the end of a savepoint can make the transaction writable again.
        await connection.run("SAVEPOINT txcoord_read_only;SET LOCAL transaction_read_only=on")

    async def allow_writes(self, connection: SqlConnection, branch: Branch) -> bool:
        await connection.run("RELEASE txcoord_read_only")
        return True

    async def has_written(self, connection: SqlConnection) -> bool:
        return bool((await connection.rows(_WROTE))[0][0])

    async def prepare(self, connection: SqlConnection, branch: Branch) -> None:
        """Also puts the session back, since a pooler may give it away right after this message."""
        session, gid = await session_of(connection), branch.gid
        sql = (
            # Deferred triggers run in the application's role, and under its settings.
            f"SET CONSTRAINTS ALL IMMEDIATE;{_KEEP_LOCKS * branch.locked_session}"
            f"{self._become_owner};{self.insert_marker(gid)} RETURNING {session.unlock}"
            f"{_FOR_STANDBY.format(session.synchronous_commit) if self._standbys else ''};"
            # Only the role that prepares can finish, and a pooler's sessions have the login's.
            f"{f'{LOGIN};' * session.is_pooled}"
            # Had the transaction ended, these would form a new one and be prepared, but for this.
            f"SAVEPOINT txcoord;PREPARE TRANSACTION '{gid}';"
            f"{self._put_back(session) if session.has_settings else 'RESET ALL'}"
        )
        connection.notes.pop(UNREPLICATED, None)
        try:
            await connection.run(sql)
        except Exception as error:
            # A cancellation may have come after the PREPARE.
            branch.is_broken = branch.is_broken or _code(error) == "57014"
            raise
        if UNREPLICATED in connection.notes:
            branch.is_broken = True
            await self._confirm_replication(connection, "prepare")
            branch.is_broken = False

    async def conclude(self, connection: SqlConnection, gid: Gid, *, commit: bool) -> None:
        connection.notes.pop(UNREPLICATED, None)
        await connection.run(self.finish(gid, commit=commit))
        notes = connection.notes
        if commit and (UNREPLICATED in notes or (await session_of(connection)).hides_standby_wait):
            await self._confirm_replication(connection, "commit")

    async def _confirm_replication(self, connection: SqlConnection, step: str) -> None:
        # PostgreSQL only warns of this, yet a failover would lose the step (rule 23).
        if connection.notes.get(UNREPLICATED):
            raise ConnectionError(f"a {step} stopped waiting for its synchronous standby")
        await self.await_standby(connection)

    async def end(self, connection: SqlConnection, branch: Branch) -> None:
        session = await session_of(connection)
        unlock = f"SELECT {session.unlock}"
        # SERIALIZABLE forgets the reads of a transaction that rolls back.
        commit = f"{unlock};COMMIT;{session.tidy}"
        ending = commit if branch.was_committed else f"ROLLBACK;{unlock}"
        await connection.run(f"{ending};{self._put_back(session)}")

    def _put_back(self, session: Session) -> str:
        # Some settings take the login's rights.
        settings = f"{LOGIN};{session.reset_settings}"
        return settings if session.is_pooled else f"{settings};{self._become_owner}"

    def reason(self, error: BaseException) -> AbortReason | None:
        code = _code(error)
        if code.startswith(_TRANSIENT) or _is_stale_plan(error):
            return AbortReason.RESOURCE_ERROR
        return _REASONS.get(code)

    def is_conflict(self, error: BaseException) -> bool:
        return _code(error) in ("40001", "40P01")

    def outdates_connections(self, error: BaseException) -> bool:
        return _is_stale_plan(error) or _code(error) == "25006"

    def is_not_ours_to_finish(self, error: Exception) -> bool:
        return _code(error) in ("42704", "55000")

    def advice(self, error: BaseException) -> str:
        if isinstance(error, TimeoutError) and self._standbys:
            return "Check that a standby of synchronous_standby_names is connected."
        code, text = _code(error), str(error)
        if code == "0A000" and "PREPARE" not in text:
            return ""
        if code in ("", "08P01"):
            code = next((c for words, c in _UNCODED if words in text), code)
        return _ADVICE.get(code) or _ADVICE.get(code[:2], "")


async def _begin(connection: SqlConnection, sql: str, then: str = "") -> None:
    if not (repeat_checkout := connection.notes.get(ON_BEGIN)):
        await connection.run(sql + then)
        return
    await connection.run(sql)
    await repeat_checkout()
    if then:
        await connection.run(then.lstrip(";"))


async def _is_allowed(connection: SqlConnection, sql: str) -> bool:
    """Runs it, unless the role lacks the right."""
    try:
        await connection.run(sql)
    except Exception as error:
        if _code(error) != "42501":
            raise
        return False
    return True


def _code(error: BaseException) -> str:
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""


def _is_stale_plan(error: BaseException) -> bool:
    """After a migration. A driver can plan anew and retry only outside a transaction."""
    function = getattr(getattr(error, "diag", None), "source_function", None)
    return function == "RevalidateCachedQuery" or "InvalidCachedStatement" in type(error).__name__
