"""gRPC hangs or crashes in a process that was forked after its parent used it. This says so."""

import os

_has_dialled = False
_is_tainted = False
# Unlike a pid, it is unique among machines.
process_id = os.urandom(8).hex()


class Forked(RuntimeError):
    """The process was forked after its parent had connected, so it cannot use txcoord."""


def note_dial() -> None:
    """Call before each use of gRPC that opens a channel."""
    global _has_dialled
    check()
    # gRPC's own fork handlers restart its threads in the child, and these then crash even a child
    # that never uses gRPC. gRPC reads this when it makes its first channel or server.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    _has_dialled = True


def is_tainted() -> bool:
    return _is_tainted


def check() -> None:
    if _is_tainted:
        raise Forked(
            "This process was forked after its parent had connected to the coordinator, and gRPC "
            "cannot work in such a child. Nothing was sent. Make the first call only after the "
            "fork, and start participants with start(), which waits for it. Or drop gunicorn's "
            '--preload, give uWSGI --lazy-apps, or use multiprocessing\'s "spawn" start method.'
        )


def _after_fork() -> None:
    global _is_tainted, process_id
    process_id = os.urandom(8).hex()
    _is_tainted = _has_dialled


os.register_at_fork(after_in_child=_after_fork)
