"""Two-phase commit in PostgreSQL's SQL."""

import random
from collections.abc import Callable, Collection, Mapping, Sequence

from participant_sdk._errors import AbortReason
from participant_sdk.resource import Wait
from participant_sdk.sql import tables
from participant_sdk.sql._branch import Branch
from participant_sdk.sql._statements import Syntax
from participant_sdk.sql.dialect import Dialect, Unfit
from participant_sdk.sql.gids import Gid, labelled_transaction
from participant_sdk.sql.lines import UNREPLICATED, Line, Rows

_SURVEY = f"""
SELECT (SELECT oid::text FROM pg_database WHERE datname = current_database()),
    (SELECT relnamespace::regnamespace::text FROM pg_class
        WHERE oid = to_regclass('{tables.STORES}') AND to_regclass('{tables.APPLIED}') IS NOT NULL),
    current_setting('standard_conforming_strings'), quote_ident(current_user)"""

_CHECK = """
SELECT current_setting('server_version_num')::int,
    current_setting('max_prepared_transactions')::int, pg_is_in_recovery()"""

_DURABLY = """SELECT set_config('synchronous_commit', 'local', true)
WHERE current_setting('synchronous_commit') = 'off'"""

# A write to a foreign table takes no transaction id.
_WROTE = """
SELECT pg_current_xact_id_if_assigned() IS NOT NULL OR CASE
    WHEN EXISTS (SELECT FROM pg_foreign_table) THEN EXISTS (
        SELECT FROM pg_locks JOIN pg_foreign_table ON ftrelid = relation
        WHERE pid = pg_backend_pid() AND mode = 'RowExclusiveLock')
    ELSE false END"""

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
    "42501": "Grant the role that right. All replicas must use one role.",
    "53200": "Raise max_prepared_transactions, and restart the server.",
    "53300": "Raise max_connections, or use smaller pools.",
    "0A000": "A two-phase transaction cannot use NOTIFY, temporary or foreign tables, or held "
    "cursors. Do that after it has committed.",
}
# psycopg gives no code for a failure to connect.
_UNCODED = (("authentication failed", "28"), ("FATAL:  database", "3D000"))


class Postgresql(Dialect):
    name = "postgresql"

    def __init__(self, *, resets_settings: bool = False) -> None:
        # A function may have changed one unseen. With BEGIN, the reset costs no round trip.
        self._reset = "RESET ALL;" if resets_settings else ""

    async def survey(self, line: Line) -> None:
        [(self.location, schema, conforming, self._role)] = await line.rows(_SURVEY)
        self.syntax = Syntax(is_mysql=False, backslash_escapes=conforming != "on")
        self.has_tables = schema is not None
        self.stores, self.applied = f"{schema}.{tables.STORES}", f"{schema}.{tables.APPLIED}"

    async def check(self, line: Line) -> None:
        [(version, slots, is_standby)] = await line.rows(_CHECK)
        if version < 130000:
            raise Unfit("the server is older than PostgreSQL 13. Upgrade it.")
        if is_standby:
            raise Unfit("the server is a read-only standby. Use the primary's address.")
        if not slots:
            raise Unfit(
                "PostgreSQL has max_prepared_transactions = 0. Set it to the same number as "
                "max_connections, and restart the server."
            )

    def literal(self, text: str) -> str:
        return f"convert_from(decode('{text.encode().hex()}', 'hex'), 'UTF8')"

    async def write(self, line: Line, *statements: str) -> None:
        # One message is one transaction. A stricter default would fail when replicas meet.
        level = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED"
        await line.run(";".join([level, _DURABLY, *statements]))

    def delete_markers(self, store_id: str, transaction_ids: Sequence[str]) -> str:
        listed = "', '".join(transaction_ids)
        condition = f"store_id = '{store_id}' AND transaction_id IN ('{listed}')"
        return f"DELETE FROM {self.applied} WHERE {condition}"

    async def prepared(self, line: Line) -> list[Gid]:
        rows = await line.rows(
            "SELECT gid FROM pg_prepared_xacts WHERE database = current_database() "
            "ORDER BY prepared"
        )
        return [gid for (text,) in rows if (gid := Gid.parse(text))]

    def finish(self, gid: Gid, *, commit: bool) -> str:
        return f"{'COMMIT' if commit else 'ROLLBACK'} PREPARED '{gid}'"

    async def is_applied(self, line: Line, gid: Gid) -> bool | None:
        return bool(await line.rows(self.select_marker(gid)))

    async def interrupt(self, line: Line, gid: Gid, notes: Mapping[object, str]) -> None:
        # By label, since a process id is reused, and means nothing behind a pooler.
        try:
            # The right to end a session is its login's, not that of the role that it acts as.
            await line.run(
                "SET LOCAL ROLE NONE;SELECT pg_terminate_backend(pid) "
                f"FROM pg_stat_get_activity(NULL) WHERE application_name = '{gid.label}'"
            )
        except Exception as error:
            # Another login's is left to the server, and must not hold up other decisions.
            if _code(error) != "42501":
                raise

    async def waits(
        self, line: Line, transaction_ids: Collection[str], branches: Mapping[str, Branch]
    ) -> list[Wait]:
        sessions = await line.rows(_WAITERS)
        owners = {pid: labelled_transaction(name or "") for pid, name, _ in sessions}
        blockers = {pid: pids for pid, _, pids in sessions if pids}
        waiters = [(pid, t) for pid in blockers if (t := owners[pid]) and t in transaction_ids]
        if not waiters:
            return []
        locks = {pid: (table, gids) for pid, table, gids in await line.rows(_LOCKS)}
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

    async def begin(self, line: Line, gid: Gid, isolation: str, lock_timeout_s: float) -> None:
        # Equal timeouts would fail both sides of a deadlock that nobody can see.
        timeout_ms = max(1, int(lock_timeout_s * random.uniform(750, 1000)))
        await line.run(
            f"BEGIN{isolation and ' ISOLATION LEVEL '}{isolation};{self._reset}"
            f"SET LOCAL application_name='{gid.label}';SET LOCAL lock_timeout={timeout_ms}"
        )

    async def forbid_writes(self, line: Line, branch: Branch) -> None:
        # Only the end of a savepoint can make the transaction writable again.
        await line.run("SAVEPOINT txcoord_read_only;SET LOCAL transaction_read_only=on")

    async def allow_writes(self, line: Line, branch: Branch) -> bool:
        await line.run("RELEASE txcoord_read_only")
        return True

    def wrote(self, branch: Branch) -> tuple[str, Callable[[Rows], bool]]:
        return _WROTE, lambda rows: bool(rows[0][0])

    async def prepare(self, line: Line, branch: Branch) -> None:
        # Had the transaction ended, these would form a new one and be prepared, but for SAVEPOINT.
        gid = branch.gid
        sql = (
            f"{self.insert_marker(gid)};SET LOCAL client_min_messages=warning;"
            f"SAVEPOINT txcoord;PREPARE TRANSACTION '{gid}'"
        )
        if branch.changed_session:
            # Only the role that prepares can finish. Deferred triggers still run as the user's.
            sql = f"SET CONSTRAINTS ALL IMMEDIATE;SET ROLE {self._role};{sql}"
        line.notes.pop(UNREPLICATED, None)
        # In a transaction that has failed, PREPARE raises nothing.
        if await line.run(sql) != "PREPARE TRANSACTION":
            raise Unfit(_ADVICE["25P01"])
        # PostgreSQL only warns of this, yet a failover would lose the branch (rule 7).
        if UNREPLICATED in line.notes:
            branch.is_broken = True
            raise ConnectionError("a prepare stopped waiting for its synchronous standby")

    async def end(self, line: Line, gid: Gid, *, was_committed: bool) -> None:
        # SERIALIZABLE forgets the reads of a transaction that rolls back.
        await line.run("COMMIT" if was_committed else "ROLLBACK")

    def reason(self, error: BaseException) -> AbortReason | None:
        code = _code(error)
        # After a migration. The driver has dropped its plan, and can retry only outside a branch.
        if "InvalidCachedStatement" in type(error).__name__:
            return AbortReason.RESOURCE_ERROR
        return AbortReason.RESOURCE_ERROR if code.startswith(_TRANSIENT) else _REASONS.get(code)

    def is_not_ours_to_finish(self, error: Exception) -> bool:
        return _code(error) in ("42704", "55000")

    def advice(self, error: BaseException) -> str:
        code, text = _code(error), str(error)
        if code == "0A000" and "PREPARE" not in text:
            return ""
        code = code or next((c for words, c in _UNCODED if words in text), "")
        return _ADVICE.get(code) or _ADVICE.get(code[:2], "")


def _code(error: BaseException) -> str:
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""
