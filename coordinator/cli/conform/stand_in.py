"""Plays the coordinator, one step at a time, and starts and kills the participant."""

import asyncio
import contextlib
import itertools
import os
import shlex
import tempfile
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from coordinator.cli.conform.process import Process
from coordinator.cli.conform.record import LOG, Branch, Record, is_ours
from coordinator.cli.conform.streams import Stream, serving
from txcoord.v1 import participant_pb2 as wire
from txcoord.v1.coordinator_pb2 import CallContext, MethodCall
from txcoord.wire import credentials, limits
from txcoord.wire.failures import Refused, fail, reasons

METHODS = ("balance", "deposit", "withdraw")
_JOINING = (
    wire.TRANSACTION_OPTION_CREATE_OR_JOIN,
    wire.TRANSACTION_OPTION_JOIN,
    wire.TRANSACTION_OPTION_SUPPORTED,
)
_PING_INTERVAL_MS = 500
_GRACE_S = 2.0
_RESTARTS = 3


class Broken(Exception):
    """The participant broke the rule that is being checked."""


class Interrupted(Exception):
    """It gave up a branch or its stream, as it may. The check has to begin again."""


class Unusable(Exception):
    """The command cannot be checked."""


class Absent(Unusable):
    """It did not attach. After a fault, that fails the rule which is being checked."""


@dataclass(frozen=True)
class Patience:
    answer_s: float
    attach_s: float
    # How long a prepared branch is left undecided.
    hold_s: float


class StandIn:
    def __init__(self, command: Sequence[str], patience: Patience) -> None:
        self.record = Record()
        self.patience = patience
        self.process: Process | None = None
        # The one that was welcomed last.
        self.stream = Stream(ended=True)
        # The ids in the latest Inquire.
        self.inquired: Sequence[str] = ()
        self._command = command
        self._environment = {k: v for k, v in os.environ.items() if k not in credentials.VARIABLES}
        self._greeting: list[Stream] = []
        self._changed = asyncio.Event()
        self._numbers = itertools.count(1)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with tempfile.TemporaryDirectory(prefix="txcoord-conform-") as folder:
            async with serving(self._on_batch, self._changed.set) as address:
                self._environment |= {"TXCOORD_ADDRESS": address, "TXCOORD_CONFORM_DIR": folder}
                try:
                    yield
                finally:
                    if self.process:
                        await self.process.kill()

    @property
    def hello(self) -> wire.Hello:
        return self.stream.hello or wire.Hello()

    # Hearing

    def _on_batch(self, stream: Stream, batch: wire.AttachRequest) -> None:
        for message in batch.messages:
            is_new = stream.hello is None
            self.record.on_message(stream, message, batch.position)
            if is_new and stream.hello is not None:
                self._greeting = [*(s for s in self._greeting if not s.ended), stream]
            elif stream is self.stream and message.HasField("inquire"):
                self.inquired = message.inquire.transaction_ids
                self._answer(self.inquired)
            elif stream is self.stream and message.HasField("acknowledge"):
                listed = message.acknowledge.transaction_ids
                self.forget(t for t in listed if is_ours(t) and t not in self.record.branches)
        self._changed.set()

    def _answer(self, transaction_ids: Iterable[str]) -> None:
        """Repeats the decisions that there are. What an earlier run left behind aborts."""
        for transaction_id in filter(is_ours, transaction_ids):
            branch = self.record.branches.get(transaction_id)
            if (commits := branch.commits if branch else False) is not None:
                self.send(decision(transaction_id, commit=commits))

    async def _wait(self, condition: Callable[[], object], within_s: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(within_s):
                while not condition():
                    self._changed.clear()
                    await self._changed.wait()
        return bool(condition())

    async def happens(self, condition: Callable[[], object], within_s: float) -> bool:
        await self._wait(lambda: condition() or self.stream.ended, within_s)
        if self.stream.ended and not condition():
            self.record.note("The participant ends the stream.")
            raise Interrupted("It ended the stream.")
        return bool(condition())

    async def expect(self, condition: Callable[[], object], what: str) -> None:
        if not await self.happens(condition, self.patience.answer_s):
            raise Broken(f"Waited {self.patience.answer_s:g} s for {what}.")

    # Speaking

    def send(self, *messages: wire.ToParticipant) -> None:
        for message in messages:
            self.record.note_message(message)
        batch = wire.AttachResponse(messages=messages, log_position=LOG.position)
        self.stream.outbox.put_nowait(batch)

    def begin(self) -> Branch:
        return self.record.new_branch(self.stream)

    def invocation(
        self, branch: Branch, *calls: MethodCall, prepare: bool = False, read_only: bool = False
    ) -> wire.ToParticipant:
        number = next(self._numbers)
        branch.running[number] = len(calls)
        branch.calls += len(calls)
        branch.asked_to_vote = prepare
        invoke = wire.Invoke(
            number=number,
            transaction_id=branch.id,
            calls=calls,
            prepare=prepare,
            context=CallContext(read_only=True) if read_only else None,
            turn=number,
        )
        for call in invoke.calls:
            call.participant = self.hello.name
        return wire.ToParticipant(invoke=invoke)

    def invoke(self, *calls: MethodCall, **options: Any) -> Branch:
        """Opens a branch, and does not wait for the answer."""
        self.send(self.invocation(branch := self.begin(), *calls, **options))
        return branch

    def ask_to_vote(self, branch: Branch) -> None:
        branch.asked_to_vote = True
        self.send(wire.ToParticipant(prepare=wire.Prepare(transaction_id=branch.id)))

    def decide(self, branch: Branch, *behind: wire.ToParticipant, commit: bool) -> None:
        branch.commits = commit
        self.send(decision(branch.id, commit=commit), *behind)

    def forget(self, transaction_ids: Iterable[str]) -> None:
        if listed := list(transaction_ids):
            self.send(wire.ToParticipant(forget=wire.Forget(transaction_ids=listed)))

    def tidy_up(self, branches: Sequence[Branch]) -> None:
        for branch in branches:
            if branch.commits is None:
                self.decide(branch, commit=False)
        self.forget(b.id for b in branches if b.commits and b.acknowledgements)

    # Faults. After each, the participant is attached again.

    async def cut(self, pause_s: float = 0) -> None:
        self._check_alone()
        self.record.note("The stream is cut.")
        self.stream.cut()
        await self.attach(pause_s)

    async def kill(self) -> None:
        await self._stop("The process is killed, and started again.", Process.kill)

    async def terminate(self) -> None:
        event = "The process gets SIGTERM, and is started again."
        await self._stop(event, lambda process: process.terminate(_GRACE_S))

    async def _stop(self, event: str, stop: Callable[[Process], Any]) -> None:
        assert self.process
        self._check_alone()
        self.record.note(event)
        await stop(self.process)
        if not await self._wait(lambda: self.stream.ended, self.patience.answer_s):
            raise Unusable(
                "The participant outlived the command, which cannot kill it. Give a command that "
                "runs the participant itself, not one that asks a container or a service to."
            )
        self._greeting.clear()
        await self.attach()

    def _check_alone(self) -> None:
        if not self.stream.ended and any(not stream.ended for stream in self._greeting):
            raise Unusable("It has two streams open. Run one participant, in one process.")

    async def attach(self, pause_s: float = 0) -> None:
        """Starts the command unless it runs, and welcomes its next stream after the pause."""
        for branch in self.record.branches.values():
            if branch.commits is None and branch.ballot != wire.BALLOT_PREPARED:
                branch.commits = False
        stream = await self._next_hello()
        hello = stream.hello or wire.Hello()
        _check_fit(hello)
        if (hello.shared or hello.rereads) and stream.position < self.record.position:
            self.stream = stream
            self.send(wire.ToParticipant(goodbye=wire.Goodbye(position=self.record.position)))
            stream.cut()
            stream = await self._next_hello()
            _check_fit(hello := stream.hello or hello)
        await asyncio.sleep(pause_s)
        self.record.on_welcome(hello, stream.position)
        self.stream, stream.welcomed, self.inquired = stream, True, ()
        welcome = wire.Welcome(log=LOG, ping_interval_ms=_PING_INTERVAL_MS)
        self.send(wire.ToParticipant(welcome=welcome))
        self._answer(hello.prepared)

    async def _next_hello(self) -> Stream:
        # A store that was killed may stay locked for a moment, so a restart may fail at first.
        for attempt in range(_RESTARTS if self.process else 1):
            await asyncio.sleep(attempt)
            if self.process is None or self.process.ending.done():
                self.process = await Process.start(self._command, self._environment)
                self.process.ending.add_done_callback(lambda _: self._changed.set())
            if stream := await self._hello_from(self.process):
                return stream
        assert self.process
        again = " again" if self.record.first_hello else ""
        raise Absent(
            f"It did not attach{again}: {shlex.join(self._command)} {self.process.ending.result()}."
        )

    async def _hello_from(self, process: Process) -> Stream | None:
        def newest() -> Stream | None:
            return next((s for s in reversed(self._greeting) if not s.ended), None)

        if not await self._wait(lambda: newest() or process.ending.done(), self.patience.attach_s):
            raise Absent(
                f"No Hello came within {self.patience.attach_s:g} s. The participant must dial "
                "$TXCOORD_ADDRESS without TLS, call Attach and send Hello, and do so again "
                "whenever its stream ends. If it is only slow, raise --attach-timeout."
            )
        if stream := newest():
            self._greeting.remove(stream)
        return stream


def decision(*transaction_ids: str, commit: bool) -> wire.ToParticipant:
    cause = None if commit else fail(reasons.REASON_REQUESTED, "")
    decide = wire.Decide(transaction_ids=transaction_ids, commit=commit, cause=cause)
    return wire.ToParticipant(decide=decide)


def _check_fit(hello: wire.Hello) -> None:
    # A Welcome would take a real store from its log, and an abort could lose its money.
    if hello.log.log_id not in ("", LOG.log_id) or not all(map(is_ours, hello.prepared)):
        raise Unusable(
            "Its store belongs to a real coordinator, or lists another's prepared branches, so it "
            "was left as it is. Give it an empty database, or the folder $TXCOORD_CONFORM_DIR."
        )
    try:
        limits.check_name(hello.name, "participant name")
        limits.check_name(hello.store_id, "store id")
    except Refused as refusal:
        raise Unusable(f"Its Hello is malformed. {refusal}") from None
    offered = {method.name for method in hello.methods if method.option in _JOINING}
    if missing := [name for name in METHODS if name not in offered]:
        raise Unusable(
            f'Participant "{hello.name}" must offer {", ".join(missing)}, with the option '
            "CREATE_OR_JOIN or JOIN. See: txcoord conform --help"
        )
