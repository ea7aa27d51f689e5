"""A throwaway MariaDB."""

import contextlib
import signal
import time
from typing import Any, ClassVar

import pymysql

from throwaway.server import Server, ServerFailed

_DROP_PATIENCE_S = 30
# Small files make installing and starting quick.
_SIZES = ["--innodb-log-file-size=16M", "--innodb-buffer-pool-size=32M"]


class MariadbServer(Server):
    programs = ("mariadb-install-db", "mariadbd")
    package = "mariadb-server"
    scheme = "mysql"
    user = "admin"
    _defaults: ClassVar[dict[str, object]] = {
        "bind_address": "127.0.0.1",
        "skip_name_resolve": 1,
        "max_connections": 200,
        "character_set_server": "utf8mb4",
    }
    _connection_error = pymysql.OperationalError
    _clean_stop = signal.SIGTERM
    _quick_stop = signal.SIGKILL

    def connect(self, database: str | None = None) -> Any:
        return pymysql.connect(
            host="127.0.0.1",
            port=self.port,
            user=self.user,
            password=self.password,
            database=database,
            autocommit=True,
            ssl_disabled=True,
        )

    def prepared(self, database: str) -> list[str]:
        return sorted(row[3].decode(errors="replace") for row in self.query("xa recover"))

    def drop_database(self, name: str) -> None:
        """XA does not say which database a branch is in, so this rolls back the whole server's."""
        users = f"select id from information_schema.processlist where db = '{name}'"
        deadline_s = time.monotonic() + _DROP_PATIENCE_S
        while leftovers := [
            *(f"kill {id_}" for (id_,) in self.query(users)),
            *(f"xa rollback {_text(row[3])}" for row in self.query("xa recover format='SQL'")),
        ]:
            if time.monotonic() > deadline_s:
                raise ServerFailed(f"{name} is still in use after: {leftovers}")
            for statement in leftovers:
                with contextlib.suppress(pymysql.Error):
                    self.query(statement)
        self.query(f"drop database {name}")

    def _prepare_install(self) -> list[str]:
        account = f"'{self.user}'@'127.0.0.1'"
        (self.folder / "init.sql").write_text(
            f"create user if not exists {account} identified by '{self.password}';\n"
            f"grant all on *.* to {account} with grant option;\n"
        )
        return ["mariadb-install-db", *self._shared_options(), "--skip-test-db"]

    def _command(self) -> list[str]:
        return [
            "mariadbd",
            *self._shared_options(),
            f"--port={self.port}",
            "--socket=mariadb.sock",
            f"--init-file={self.folder}/init.sql",
            *(f"--{name}={value}" for name, value in self.settings.items()),
        ]

    def _shared_options(self) -> list[str]:
        return [
            "--no-defaults",
            f"--datadir={self.folder}/data",
            f"--tmpdir={self.folder}",
            *_SIZES,
        ]


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
