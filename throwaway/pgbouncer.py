"""A throwaway PgBouncer."""

import signal
from typing import Any, ClassVar

import psycopg

from throwaway.postgres import PostgresServer


class PgBouncer(PostgresServer):
    """Stands in front of every database of a running server. `url(name)` goes through it.

    It lets in each role that has the server's password.
    """

    programs = ("pgbouncer",)
    package = "pgbouncer"
    _defaults: ClassVar[dict[str, object]] = {
        "listen_addr": "127.0.0.1",
        "unix_socket_dir": "",
        "auth_type": "plain",
        "auth_file": "users.txt",
        "max_client_conn": 500,
        "default_pool_size": 50,
        # A client then seldom gets the same session twice, which exposes reliance on one.
        "server_round_robin": 1,
    }
    _quick_stop = signal.SIGKILL

    def __init__(self, server: PostgresServer, **settings: object) -> None:
        query = f"SELECT usename, '{server.password}'::text FROM pg_user WHERE usename = $1"
        super().__init__(auth_user=self.user, auth_query=query, **settings)
        self.password = server.password
        self._server = server

    def connect(self, database: str | None = None) -> Any:
        url = self.url(database or "postgres")
        return psycopg.connect(url, autocommit=True, prepare_threshold=None)

    def _prepare_install(self) -> list[str]:
        (self.folder / "users.txt").write_text(f'"{self.user}" "{self.password}"\n')
        return ["pgbouncer", "--version"]

    def _command(self) -> list[str]:
        lines = [
            "[databases]",
            f"* = host=127.0.0.1 port={self._server.port}",
            "[pgbouncer]",
            f"listen_port = {self.port}",
            *(f"{name} = {value}" for name, value in self.settings.items()),
        ]
        (self.folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        return ["pgbouncer", "pgbouncer.ini"]
