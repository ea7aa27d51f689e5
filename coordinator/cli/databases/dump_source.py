"""One database of a dump: whose it is, and the snapshot that `pg_dump` reads."""

import contextlib
from collections.abc import Callable, Iterator

import click

from coordinator.cli.databases import pg_dump, trial_stores
from coordinator.cli.databases.connection import Database, DatabaseFailed
from coordinator.cli.databases.recovery import Objection, Recovery
from coordinator.cli.text import safe
from participant_sdk.sql._base import tables
from participant_sdk.sql._dialects.ledger import Store
from participant_sdk.sql._dialects.postgresql_session import session_of
from participant_sdk.sql._dialects.postgresql_snapshot import MAY_IDLE, TAKE
from txcoord.v1.operator_pb2 import ReconcileRequest, ReconcileResponse

_FACTS = """
SELECT current_user::text, current_setting('server_version_num')::int / 10000, pg_is_in_recovery(),
    (SELECT count(*) FROM pg_class WHERE relkind = 'r' AND relpersistence <> 't' AND oid >= 16384)
"""
_TABLES_NAMED = "SELECT oid::regclass::text FROM pg_class WHERE relname = '{}' AND relkind = 'r'"
# pg_class shows the snapshot's moment, and these functions show the present.
_REPLACED = """
SELECT min(name) FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace,
    format('%I.%I', nspname, relname) AS name
WHERE relkind = 'r' AND relpersistence <> 't' AND pg_class.oid >= 16384
    AND (pg_relation_filenode(pg_class.oid) IS DISTINCT FROM relfilenode
        OR (pg_identify_object_as_address('pg_class'::regclass, pg_class.oid, 0)).object_names
            <> ARRAY[nspname, relname]::text[])"""


class Source:
    def __init__(self, database: Database, url: str) -> None:
        self._database = database
        self.url, self.title = url, database.title
        self.stores: list[Store] = []
        self.has_log = False
        self.snapshot = ""
        if database.dialect.name != "postgresql":
            raise click.ClickException(
                f"Only PostgreSQL can be dumped, and {self.title} is not. mariadb-dump and "
                "mysqldump cannot join a snapshot: read the tables in client.snapshot() instead."
            )
        pg_dump.login(url)

    @contextlib.contextmanager
    def _used(self) -> Iterator[Database]:
        try:
            yield self._database
        except DatabaseFailed as error:
            raise self._unfit(str(error)) from None

    def _unfit(self, cause: str) -> click.ClickException:
        return click.ClickException(safe(f"Cannot dump {self.title}: {cause}"))

    def check_server(self, pg_dump_version: int) -> None:
        with self._used() as database:
            [(self.role, self.version, is_standby, self.table_count)] = database.rows(_FACTS)
            is_pooled = database.do(session_of).is_pooled
        if is_pooled:
            raise self._unfit("pg_dump cannot work through a pooler. Use the server's own address.")
        if is_standby:
            raise self._unfit("a standby may lag behind the moment. Use the primary's address.")
        if self.version > pg_dump_version:
            raise self._unfit(
                f"the server is PostgreSQL {self.version}, and pg_dump is {pg_dump_version}. Put a "
                "pg_dump that is at least as new first on the PATH."
            )

    def identify(
        self, log_id: str, reconcile: Callable[[ReconcileRequest], ReconcileResponse]
    ) -> None:
        """In every schema, since `pg_dump` takes them all. A quarantined store takes no work."""
        objections = []
        with self._used() as database:
            dialect, recovery = database.dialect, Recovery(database, reconcile, True)
            database.do(dialect.survey)
            for (table,) in database.rows(_TABLES_NAMED.format("txcoord_log_head")):
                self.has_log |= (log_id,) in database.rows(f"SELECT log_id FROM {table}")
            for (table,) in database.rows(_TABLES_NAMED.format(tables.STORES)):
                dialect.stores, dialect.has_tables = table, True
                for store in database.do(database.ledger.stores):
                    try:
                        if store.log.log_id and not trial_stores.is_trial(store):
                            recovery.reconcile(store)
                            self.stores.append(store)
                    except Objection as objection:
                        objections.append(f'"{store.name}" is not in service there: {objection}.')
        if not (self.stores or self.has_log):
            cause = " ".join(objections) or "no participant has used this database."
            raise self._unfit(f"{cause} Check the URL and --address.")

    def begin(self) -> list[str]:
        """Does all that can be done before the hold. Returns the transactions that are prepared."""
        store_ids = {store.store_id for store in self.stores}
        with self._used() as database:
            if self.snapshot:
                database.run("ROLLBACK")
            gids = database.do(database.dialect.prepared)
        return [gid.transaction_id for gid in gids if gid.store_id in store_ids]

    def export(self) -> None:
        with self._used() as database:
            database.run(f"BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY;{MAY_IDLE};{TAKE}")
            [(self.snapshot,)] = database.rows("SELECT pg_export_snapshot()")

    def let_go(self) -> None:
        """Once `pg_dump` has locked its tables. One that was replaced before that looks empty."""
        with self._used() as database:
            [(table,)] = database.rows(_REPLACED)
            database.hang_up()
        self.snapshot = ""
        if table is not None:
            raise self._unfit(f"{table} was truncated, rewritten or renamed meanwhile. Try again.")
