"""Faults at exact steps, such as "before write decision" or "after send vote".

A test sets a trap by writing a file, and the process renames that file as the trap springs. The
hooks wrap the seams from outside, so the product has none.
"""

import contextlib
import json
import os
import signal
import threading
from pathlib import Path

from txcoord.wire.grpc_link import GrpcLink


class Trap:
    """The test's end, for one process and its successors."""

    def __init__(self, stem):
        self.armed = Path(f"{stem}.trap")
        self.sprung = Path(f"{stem}.sprung")
        # Made when a write fails. It is empty, so that a full disk allows it.
        self.write_failed = Path(f"{stem}.write-failed")

    def set(self, step, action="SIGKILL", count=1):
        """At the `count`th such step from now: a signal's name, or "raise" for an OSError."""
        self.sprung.unlink(missing_ok=True)
        draft = self.armed.with_suffix(".draft")
        draft.write_text(json.dumps([step, action, count, os.urandom(8).hex()]))
        draft.rename(self.armed)

    def disarm(self):
        """Returns whether it had sprung."""
        self.armed.unlink(missing_ok=True)
        return self.sprung.exists()


class _Tripwire:
    """The process's end."""

    def __init__(self, trap):
        self.trap = trap
        self._setting = None
        self._passed = 0

    def reach(self, what, names):
        with contextlib.suppress(FileNotFoundError):
            setting = json.loads(self.trap.armed.read_text())
            if setting != self._setting:
                self._setting, self._passed = setting, 0
            step, action, count, _ = setting
            self._passed += sum(f"{what} {name}" == step for name in names)
            if self._passed >= count:
                self.trap.armed.rename(self.trap.sprung)
                if action == "raise":
                    raise OSError(f"a planted error {step}")
                # Sent to the process, a stop could let this thread run on for a moment.
                signal.pthread_kill(threading.get_ident(), signal.Signals[action])


_tripwire = None


def lay(stem):
    """Runs first in each process. It makes steps of all messages."""
    global _tripwire
    _tripwire = _Tripwire(Trap(stem))
    send, receive = GrpcLink.send, GrpcLink.receive

    async def watched_send(link, batch):
        _tripwire.reach("before send", _kinds(batch))
        await send(link, batch)
        _tripwire.reach("after send", _kinds(batch))

    async def watched_receive(link):
        batch = await receive(link)
        _tripwire.reach("after receive", _kinds(batch))
        return batch

    GrpcLink.send, GrpcLink.receive = watched_send, watched_receive


def watch(owner, method, name_steps):
    """Makes "before write X" and "after write X" of an async method's calls.

    `name_steps` gets the call's arguments, and returns each X that it holds.
    """
    write = getattr(owner, method)

    async def watched(*arguments):
        names = name_steps(*arguments)
        _tripwire.reach("before write", names)
        try:
            result = await write(*arguments)
        except Exception:
            _tripwire.trap.write_failed.touch()
            raise
        _tripwire.reach("after write", names)
        return result

    setattr(owner, method, watched)


def _kinds(batch):
    for field in ("messages", "requests", "replies"):
        for message in getattr(batch, field, ()):
            yield message.WhichOneof("kind")


def _around(verb, *names):
    return [f"{when} {verb} {name}" for name in names for when in ("before", "after")]


def _received(*names):
    return [f"after receive {name}" for name in names]


def coordinator_steps(form):
    """Each step of a commit on two participants, as (step, count)."""
    once = _around("write", "decision", "confirmed")
    twice = _around("send", "invoke", "decide", "forget") + _received("vote", "acknowledge")
    if form == "transact":
        once += _received("transact") + _around("send", "transact")
    else:
        once += _received("begin", "commit") + _around("send", "commit")
        twice += _received("call", "result") + _around("send", "call", "prepare")
    return [(step, 1) for step in once + twice] + [(step, 2) for step in twice]


def participant_steps(form):
    steps = _received("invoke", "decide", "forget") + _around("send", "vote", "acknowledge")
    steps += _around("write", "prepare", "commit", "end")
    if form != "transact":
        steps += _received("prepare") + _around("send", "result")
    return [(step, 1) for step in steps]
