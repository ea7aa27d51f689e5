"""Gives a whole process to some participants."""

import asyncio
import contextlib
import os
import resource
import signal
from collections.abc import Iterable, Sequence
from typing import Protocol

import prometheus_client
import uvloop

from participant_sdk._base.errors import PermissionDenied, ResourceUnusable
from participant_sdk._participant.attachment import stops_when_refused
from txcoord.process import systemd
from txcoord.process.collector import WITH_APPLICATION_CODE, calm_collector

# Its sockets and files. A store in a server may have a connection for each call.
_FILES_PER_PARTICIPANT = 64


class Runnable(Protocol):
    name: str

    async def __aenter__(self) -> object: ...

    async def __aexit__(self, *_: object) -> None: ...

    async def wait(self) -> None: ...


def run_all(
    participants: Iterable[Runnable],
    *,
    metrics_port: int | None = None,
    metrics_host: str = "127.0.0.1",
) -> None:
    """`Participant.run` for several. They start and stop together, also if one loses its store."""
    every = list(participants)
    names = {participant.name for participant in every}
    if not every or len(names) < len(every):
        raise ValueError("run_all needs at least one participant, and each with its own name.")
    try:
        if metrics_port is not None:
            prometheus_client.start_http_server(metrics_port, metrics_host)
    except OSError as error:
        raise SystemExit(
            f"Cannot serve metrics on {metrics_host}:{metrics_port}: {error.strerror}."
        ) from None
    _allow_files(_FILES_PER_PARTICIPANT * (len(every) - 1))
    try:
        uvloop.run(_run_until_signalled(every))
    except (ResourceUnusable, PermissionDenied) as error:
        raise SystemExit(str(error)) from None


def _allow_files(more: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = soft + more if hard == resource.RLIM_INFINITY else min(soft + more, hard)
    # macOS has a ceiling that it does not report.
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


async def _run_until_signalled(participants: Sequence[Runnable]) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    stops_when_refused.set(systemd.is_credential(os.environ.get("TXCOORD_TOKEN_FILE", "")))
    starting = len(participants)

    async def run(participant: Runnable) -> None:
        nonlocal starting
        try:
            async with participant:
                if not (starting := starting - 1):
                    calm_collector(WITH_APPLICATION_CODE)
                    systemd.notify("READY=1")
                watching = asyncio.create_task(participant.wait())
                watching.add_done_callback(lambda _: stop.set())
                await stop.wait()
                systemd.notify("STOPPING=1")
                # Leaving the block raises whatever ended it.
                watching.cancel()
                await asyncio.gather(watching, return_exceptions=True)
        finally:
            stop.set()

    async with systemd.watchdog():
        for ending in await asyncio.gather(*map(run, participants), return_exceptions=True):
            if ending is not None:
                raise ending
