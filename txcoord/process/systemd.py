"""Tells systemd that a service is ready, alive or stopping. Without systemd it does nothing."""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator


def notify(state: str) -> None:
    """Sends a line such as `READY=1`. Never blocks, and never fails."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        if address.startswith("@"):
            address = "\0" + address[1:]
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
            link.sendto(state.encode(), socket.MSG_DONTWAIT, address)


def is_credential(path: str) -> bool:
    """Whether the file is a copy that systemd made at the start, and that only a restart renews."""
    folder = os.environ.get("CREDENTIALS_DIRECTORY")
    return bool(folder) and os.path.dirname(path) == folder


@contextlib.asynccontextmanager
async def watchdog() -> AsyncIterator[None]:
    """Feeds the watchdog from the event loop, so that a stalled loop gets the service restarted."""
    limit_us = os.environ.get("WATCHDOG_USEC", "")
    is_ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    if not (is_ours and limit_us.isdecimal() and int(limit_us)):
        yield
        return
    feeding = asyncio.create_task(_feed(int(limit_us) / 1e6 / 4))
    try:
        yield
    finally:
        feeding.cancel()


async def _feed(interval_s: float) -> None:
    while True:
        notify("WATCHDOG=1")
        await asyncio.sleep(interval_s)
