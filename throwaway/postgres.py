"""A throwaway PostgreSQL."""

import signal
from typing import Any, ClassVar

import psycopg
from psycopg import sql

from throwaway.server import Server


class PostgresServer(Server):
    programs: ClassVar[tuple[str, ...]] = ("initdb", "postgres")
    package = "postgresql"
    scheme = "postgresql"
    user = "postgres"
    _defaults: ClassVar[dict[str, object]] = {
        "listen_addresses": "127.0.0.1",
        "unix_socket_directories": "",
        "max_connections": 200,
        "max_prepared_transactions": 200,
        "shared_buffers": "32MB",
        # Keeps that memory in the folder, so a kill leaves none of it behind.
        "dynamic_shared_memory_type": "mmap",
    }
    _connection_error = psycopg.OperationalError
    _clean_stop = signal.SIGINT
    _quick_stop = signal.SIGQUIT

    def connect(self, database: str | None = None) -> Any:
        return psycopg.connect(self.url(database or "postgres"), autocommit=True)

    def prepared(self, database: str) -> list[str]:
        rows = self.query("select gid, database from pg_prepared_xacts order by gid")
        return [gid for gid, owner in rows if owner == database]

    def drop_database(self, name: str) -> None:
        users = f"pg_stat_activity where datname = '{name}'"
        self.query(f"select pg_terminate_backend(pid, 10000) from {users}")
        for gid in self.prepared(name):
            self.query(f"rollback prepared {sql.quote(gid)}", database=name)
        self.query(f"drop database {name} with (force)")

    def _prepare_install(self) -> list[str]:
        (self.folder / "password").write_text(self.password)
        access = [f"--username={self.user}", "--auth=password", "--pwfile=password"]
        return ["initdb", "--pgdata=data", "--no-sync", "--encoding=UTF8", "--locale=C", *access]

    def _command(self) -> list[str]:
        settings = [f"--{name}={value}" for name, value in self.settings.items()]
        return ["postgres", "-D", "data", "-p", str(self.port), *settings]


class PostgresReplica(PostgresServer):
    """A streaming standby of a running server."""

    programs = ("pg_basebackup", "postgres")

    def __init__(self, primary: PostgresServer, **settings: object) -> None:
        super().__init__(**settings)
        self.password = primary.password
        self._source = primary.url("postgres")

    def promote(self) -> None:
        self.query("select pg_promote()")

    def _prepare_install(self) -> list[str]:
        options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        return ["pg_basebackup", "--pgdata=data", f"--dbname={self._source}", *options]
