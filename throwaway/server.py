"""What a throwaway server of any kind does. Every call blocks."""

import abc
import contextlib
import itertools
import os
import pwd
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import psutil

from throwaway import keeper
from throwaway.programs import find_program

Row = tuple[Any, ...]

_PATIENCE_S = 120
# Below the ports of outgoing connections, one of which could take ours during a restart.
_PORTS = range(12_000, 32_000)
# The process tells the keeper its own id, so there is no moment when it runs unknown. It also gives
# up root, which servers refuse. Popen(user=) would fork, and then gRPC can crash the child.
_LAUNCH = """
import os, sys
os.write(0, b"%d\\n" % os.getpid())
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
if os.geteuid() == 0:
    os.setgroups([])
    os.setgid(os.stat(".").st_gid)
    os.setuid(os.stat(".").st_uid)
os.execv(sys.argv[1], sys.argv[1:])
"""


class ServerFailed(Exception):
    """A server is not installed, or did not start."""


@dataclass(frozen=True)
class Database:
    server: "Server"
    name: str

    @property
    def url(self) -> str:
        """postgresql://… or mysql://…, with the password."""
        return self.server.url(self.name)

    def driver_url(self, driver: str) -> str:
        """For SQLAlchemy: asyncpg, psycopg, psycopg2, asyncmy or pymysql."""
        return self.url.replace("://", f"+{driver}://", 1)

    def query(self, *statements: str) -> list[Row]:
        """Runs them on one new autocommit connection, and returns the last one's rows."""
        return self.server.query(*statements, database=self.name)

    def value(self, statement: str) -> Any:
        return self.query(statement)[0][0]

    def prepared(self) -> list[str]:
        """The ids of prepared transactions. MariaDB lists those of the whole server."""
        return self.server.prepared(self.name)

    def drop(self) -> None:
        self.server.drop_database(self.name)


class Service(abc.ABC):
    """Keywords are server settings. Changes to `settings` apply at the next start."""

    programs: ClassVar[tuple[str, ...]]
    package: ClassVar[str]
    scheme: ClassVar[str]
    user: ClassVar[str]
    _defaults: ClassVar[dict[str, object]]
    _connection_error: ClassVar[type[Exception]]
    _clean_stop: ClassVar[signal.Signals]
    _quick_stop: ClassVar[signal.Signals]

    def __init__(self, **settings: object) -> None:
        self.settings = self._defaults | settings
        self.password = secrets.token_hex(12)
        self.port = free_port()
        self.process: subprocess.Popen[bytes] | None = None

    @classmethod
    def is_installed(cls) -> bool:
        return all(map(find_program, cls.programs))

    def __enter__(self) -> Self:
        if not self.is_installed():
            raise ServerFailed(
                f"{' or '.join(self.programs)} is missing. "
                f"Install it with: sudo apt-get install {self.package}"
            )
        self.folder = Path(tempfile.mkdtemp(prefix=f"txcoord-{self.scheme}-"))
        self._keeper = subprocess.Popen(
            [sys.executable, "-P", keeper.__file__, self.folder, str(self._quick_stop.value)],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        try:
            if os.geteuid() == 0:
                nobody = pwd.getpwnam("nobody")
                os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            if self._spawn(self._prepare_install()).wait() != 0:
                raise ServerFailed(f"{self.programs[0]} failed:\n{self.log()[-2000:]}")
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._keeper.communicate()
        self._reap()

    def start(self) -> None:
        """Returns once the server answers, on the same port and data as before."""
        self.process = self._spawn(self._command())
        deadline_s = time.monotonic() + _PATIENCE_S
        while self.process.poll() is None and time.monotonic() < deadline_s:
            with contextlib.suppress(self._connection_error):
                self._log_in()
                return
            time.sleep(0.02)
        raise ServerFailed(f"{self.programs[-1]} did not start:\n{self.log()[-2000:]}")

    def kill(self) -> None:
        """kill -9, for all of the server's processes at once."""
        if self.process is not None:
            keeper.kill_family(psutil.Process(self.process.pid))
        self._reap()

    def stop(self) -> None:
        if self.process is not None:
            self.process.send_signal(self._clean_stop)
        self._reap()

    def restart(self, **settings: object) -> None:
        """Kills the server if it runs, and starts it with these settings changed."""
        self.kill()
        self.settings |= settings
        self.start()

    def log(self) -> str:
        return (self.folder / "server.log").read_text(errors="replace")

    @abc.abstractmethod
    def _log_in(self) -> None:
        """Raises `_connection_error` until the server is up. No other knows the password."""

    @abc.abstractmethod
    def _prepare_install(self) -> list[str]:
        """Writes any files that it needs, and returns the command that fills the data folder."""

    @abc.abstractmethod
    def _command(self) -> list[str]: ...

    def _spawn(self, command: list[str]) -> subprocess.Popen[bytes]:
        program = find_program(command[0]) or command[0]
        # The user's own settings are for their own servers.
        theirs = ("PG", "MYSQL", "RABBITMQ", "ERL_")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(theirs)}
        with (self.folder / "server.log").open("ab") as output:
            return subprocess.Popen(
                [sys.executable, "-IS", "-c", _LAUNCH, program, *command[1:]],
                stdin=self._keeper.stdin,
                stdout=output,
                stderr=output,
                cwd=self.folder,
                env=environment | {"LC_ALL": "C"},
                start_new_session=True,
            )

    def _reap(self) -> None:
        process, self.process = self.process, None
        if process is not None:
            process.wait(_PATIENCE_S)


class Server(Service):
    """A database server."""

    def __init__(self, **settings: object) -> None:
        super().__init__(**settings)
        self._numbers = itertools.count(1)

    def url(self, database: str) -> str:
        return f"{self.scheme}://{self.user}:{self.password}@127.0.0.1:{self.port}/{database}"

    def create_database(self, name: str | None = None) -> Database:
        name = name or f"db{next(self._numbers)}"
        self.query(f"create database {name}")
        return Database(self, name)

    def query(self, *statements: str, database: str | None = None) -> list[Row]:
        with contextlib.closing(self.connect(database)) as connection:
            cursor = connection.cursor()
            for statement in statements:
                cursor.execute(statement)
            return list(cursor.fetchall()) if cursor.description else []

    @abc.abstractmethod
    def connect(self, database: str | None = None) -> Any:
        """A DB-API connection in autocommit, as the superuser."""

    @abc.abstractmethod
    def prepared(self, database: str) -> list[str]: ...

    @abc.abstractmethod
    def drop_database(self, name: str) -> None:
        """Also ends its connections, and rolls back what is prepared."""

    def _log_in(self) -> None:
        self.query("select 1")


def free_port() -> int:
    while True:
        port = secrets.choice(_PORTS)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
