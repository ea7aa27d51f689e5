"""The program `pg_dump`: whether it will do, what it is given, and how far it has come."""

import collections
import os
import re
import subprocess
import threading
from pathlib import Path
from typing import Self
from urllib.parse import unquote

import click

from coordinator.cli.text import safe
from txcoord.storage.database_url import describe_error

# Our drivers send any other option to the server as a setting, which libpq would refuse.
_is_libpq_option = re.compile(
    r"host|hostaddr|port|dbname|user|passfile|service|options|connect_timeout|channel_binding"
    r"|keepalives\w*|tcp_user_timeout|ssl\w+|gss\w+|krbsrvname|require\w+|target_session_attrs"
).fullmatch
_PARTS = re.compile(r"[\w+]+://(?:([^:@/?]*)(?::([^@/?]*))?@)?([^?]*)\??(.*)", re.DOTALL)
_TABLE = b"pg_dump: dumping contents of table "
_COMPLAINT = re.compile(rb"pg_dump: (error|detail|hint): ")
_LOCK_WAIT_MS = 60_000
_MAX_COMPLAINTS = 5


def installed_version() -> int:
    """The major one."""
    try:
        output = subprocess.run(["pg_dump", "--version"], capture_output=True, text=True).stdout
    except OSError:
        output = ""
    if not (found := re.search(r"\) (\d+)", output)):
        raise click.ClickException(
            "Cannot run pg_dump. Install PostgreSQL's client programs, such as the package "
            "postgresql-client, and put them on the PATH."
        )
    return int(found[1])


def login(url: str) -> tuple[str, dict[str, str]]:
    """The URL for libpq, and variables that hold its password, as a command line is public."""
    if not (parts := _PARTS.fullmatch(url.strip())) or "@" in parts[3]:
        raise click.ClickException("A URL's user and password must have @ / ? as %40 %2F %3F.")
    user, password, place, query = parts.groups("")
    pairs = (piece.partition("=") for piece in query.split("&"))
    options = {unquote(name): value for name, _, value in pairs}
    if "sslpassword" in options:
        raise click.ClickException(
            "pg_dump would show the URL's sslpassword in the process list. Put it in "
            "~/.pg_service.conf, and name that entry with service=."
        )
    password = password or options.get("password", "")
    if mode := options.get("ssl"):
        options.setdefault("sslmode", "require" if mode == "true" else mode)
    query = "&".join(f"{name}={value}" for name, value in options.items() if _is_libpq_option(name))
    public = f"postgresql://{user}{user and '@'}{place}{query and '?'}{query}"
    return public, {"PGPASSWORD": unquote(password)} if password else {}


class PgDump:
    """One run, into an existing file. It is killed if its block ends first."""

    def __init__(self, url: str, role: str, snapshot: str, path: Path) -> None:
        self._url = url
        self.tables_begun = 0
        self._complaints: collections.deque[bytes] = collections.deque(maxlen=_MAX_COMPLAINTS)
        public, variables = login(url)
        self._process = subprocess.Popen(
            [
                *("pg_dump", "--format=custom", "--verbose", "--no-password"),
                *(f"--dbname={public}", f"--role={role}", f"--snapshot={snapshot}"),
                f"--file={path.absolute()}",
                f"--lock-wait-timeout={_LOCK_WAIT_MS}",
                # All commits had been acknowledged, and a restored store would never delete these.
                "--exclude-table-data=*.txcoord_applied",
            ],
            # Its messages are read, so they must be in English.
            env={**os.environ, **variables, "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process:
            self._process.kill()
            self._reader.join()

    def _read(self) -> None:
        for line in self._process.stderr or ():
            self.tables_begun += line.startswith(_TABLE)
            if complaint := _COMPLAINT.match(line):
                self._complaints.append(line[complaint.end() :])

    def is_done(self, title: str) -> bool:
        """Raises if it has failed."""
        if (code := self._process.poll()) is None:
            return False
        self._reader.join()
        if code:
            text = " ".join(b" ".join(self._complaints).decode(errors="replace").split())
            cause = describe_error(text or f"it ended with {code}.", self._url)
            raise click.ClickException(safe(f"pg_dump failed on {title}: {cause}"))
        return True
