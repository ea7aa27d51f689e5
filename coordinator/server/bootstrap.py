"""Admin tokens for whoever can write to the daemon's data folder.

The command leaves a token's hash there, and the daemon moves it into the log. That needs neither
the log's lock nor an earlier token, so it works whether or not the daemon runs.
"""

import glob
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from random import SystemRandom

import msgspec
import structlog

from coordinator.core import Role, Token, adopt, mint
from txcoord.wire import pem

_PATTERN = "bootstrap-*.json"


class _File(msgspec.Struct, tag_field="version", tag=1):
    token: Token


def leave(folder: Path, identity: str) -> str:
    """Returns the token's text. Raises OSError, or Refused for a bad name."""
    text, token = mint(SystemRandom(), identity, Role.ADMIN, (), time.time_ns() // 1_000_000)
    # systemd's state folder is a link, which stays when the folder is lost.
    folder = folder.resolve()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(prefix="bootstrap-", dir=folder)
    try:
        with open(descriptor, "wb") as file:
            if os.geteuid() == 0:
                # So that a daemon under a user of its own can read it.
                os.fchown(descriptor, folder.stat().st_uid, -1)
            file.write(msgspec.json.encode(_File(token)))
            file.flush()
            os.fsync(descriptor)
        os.rename(draft, folder / _PATTERN.replace("*", token.id))
    except OSError:
        os.unlink(draft)
        raise
    return text


def read_first_admin(path: Path) -> Token:
    """From a file that holds the token itself, as a container's secret does. Raises ValueError."""
    text = pem.read_file(path, "admin token file").decode("utf-8-sig", "replace").strip()
    if token := adopt(text, "admin", Role.ADMIN, time.time_ns() // 1_000_000):
        return token
    raise ValueError(
        f"The admin token file {path} holds no token. Make one with: "
        'echo "txc_$(openssl rand -hex 6)_$(openssl rand -hex 32)"'
    )


class Inbox:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._rejected: set[Path] = set()

    def collect(self) -> Iterator[Token]:
        """Each file is gone before its token counts, so that it cannot undo a revocation."""
        paths = {self._folder / name for name in glob.glob(_PATTERN, root_dir=self._folder)}
        self._rejected &= paths
        for path in sorted(paths - self._rejected):
            try:
                token = _read(path)
                path.unlink()
            except (OSError, ValueError) as error:
                self._rejected.add(path)
                structlog.get_logger().error(
                    "ignored a bootstrap file", path=str(path), cause=str(error)
                )
            else:
                yield token


def _read(path: Path) -> Token:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        # The folder may be one that others can write to.
        if status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022:
            raise ValueError("another user could have written it")
        return msgspec.json.decode(file.read(4096) or b"", type=_File).token
