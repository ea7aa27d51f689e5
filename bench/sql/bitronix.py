"""Bitronix, a Java XA manager with a real log, from Debian's packages."""

import asyncio
import contextlib
import os
import shutil
from collections.abc import AsyncIterator
from pathlib import Path
from urllib.parse import urlsplit

import click
import msgspec

from bench.load import Sample
from bench.repeats import Contender
from bench.sql.contenders import Databases

_INSTALL = (
    "sudo apt-get install default-jdk-headless libbtm-java libpostgresql-jdbc-java "
    "libgeronimo-jta-1.2-spec-java"
)
WARM_UP_S = 40.0

_JARS = [
    Path("/usr/share/java", f"{name}.jar")
    for name in ("btm", "postgresql", "geronimo-jta-1.2-spec", "slf4j-api", "slf4j-nop")
]
_SOURCE = Path(__file__).with_name("Bitronix.java")
_PATIENCE_S = 120.0


def require() -> None:
    if not (shutil.which("javac") and all(jar.exists() for jar in _JARS)):
        raise click.ClickException(f"Bitronix is missing. Install it with: {_INSTALL}")


def _jdbc(url: str) -> str:
    parts = urlsplit(url)
    login = f"user={parts.username}&password={parts.password}"
    return f"jdbc:postgresql://{parts.hostname}:{parts.port}{parts.path}?{login}"


@contextlib.asynccontextmanager
async def contender(databases: Databases, folder: Path) -> AsyncIterator[Contender]:
    """One JVM serves every repeat. Its log goes in the folder, beside the coordinator's."""
    process = await asyncio.create_subprocess_exec(
        *("java", "-cp", os.pathsep.join(map(str, _JARS)), _SOURCE),
        *map(str, (databases.concurrency, databases.accounts)),
        cwd=folder,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        limit=1 << 30,
    )

    async def ask(line: str, seconds: float) -> bytes:
        assert process.stdin is not None and process.stdout is not None
        process.stdin.write(f"{line}\n".encode())
        answer = await asyncio.wait_for(process.stdout.readline(), seconds + _PATIENCE_S)
        if not answer:
            raise click.ClickException("Bitronix failed, with the error above.")
        return answer

    async def run(seconds: float) -> Sample:
        answer = await ask(str(seconds), seconds)
        elapsed_s, done = msgspec.json.decode(
            answer, type=tuple[float, list[tuple[int, int, float]]]
        )
        return databases.tally(done, elapsed_s)

    try:
        # On its input, since other users can read a command line.
        await ask(" ".join(map(_jdbc, databases.urls)), 0)
        yield Contender(run, WARM_UP_S)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
