"""Makes a local coordinator the one that a whole application uses, however early it was built."""

import contextlib
import os
import time
from collections.abc import Iterator

from participant_sdk._client import standing
from participant_sdk.testing._coordinator import LocalCoordinator
from txcoord.wire import redirection
from txcoord.wire.credentials import VARIABLES
from txcoord.wire.grpc_link import default_address

_ATTACH_S = 5.0
_POLL_S = 0.005

_active: list[LocalCoordinator] = []


def end_imports() -> None:
    """From here on, a client that is made for an address of its own keeps it."""
    if redirection.current.usual_address is None:
        redirection.current.usual_address = default_address()


@contextlib.contextmanager
def default_coordinator() -> Iterator[LocalCoordinator]:
    """A coordinator for each client and participant that exists, or is made with no address.

    Afterwards they reach none until the next such block. A nested block shares the outer one's.
    """
    if _active:
        yield _active[0]
        return
    end_imports()
    redirection.current.is_on = True
    with LocalCoordinator() as local, _variables(local.address):
        _active.append(local)
        try:
            _redirect(local.address)
            yield local
        finally:
            _active.clear()
            redirection.current.address = ""


@contextlib.contextmanager
def _variables(address: str) -> Iterator[None]:
    """For child processes. A token or TLS setting in the shell is for the developer's daemon."""
    saved = {name: os.environ.pop(name) for name in VARIABLES if name in os.environ}
    os.environ["TXCOORD_ADDRESS"] = address
    try:
        yield
    finally:
        os.environ.pop("TXCOORD_ADDRESS", None)
        os.environ.update(saved)


def _redirect(address: str) -> None:
    """Waits for the participants that already run, since a new log does not know their names."""
    moved = standing.expect_anew(redirection.NOWHERE)
    redirection.current.address = address
    deadline_s = time.monotonic() + _ATTACH_S
    while time.monotonic() < deadline_s and any(
        each in standing.unaccepted and each.loop.is_running() for each in moved
    ):
        time.sleep(_POLL_S)
