"""Runs the calls that the coordinator relays."""

import asyncio
import logging
import traceback
from collections.abc import Awaitable, Callable, Mapping

from participant_sdk._base.connection import Connection
from participant_sdk._base.errors import Declined, UnknownMethod, to_failure
from participant_sdk._base.logs import logger
from participant_sdk._context import tracing
from participant_sdk._context.accounting import LocalTransaction
from participant_sdk._context.scope import Scope, SuppressedScope, scope_variable
from participant_sdk._context.steps import external_variable, step_variable
from participant_sdk._participant.branches import Branch, Branches, Send, Stage
from participant_sdk._participant.flows.function import SagaFunction
from participant_sdk._participant.flows.history import History
from participant_sdk._participant.methods import Method, Misfit
from participant_sdk.resource import Host
from txcoord.v1 import participant_pb2 as wire
from txcoord.wire import limits
from txcoord.wire.failures import Refused, as_abort, fail, reasons

MAX_RUNNING = 20_000
# Of large results that have yet to leave. Well before its stream would end, which fails everyone.
MAX_OWED_BYTES = 256 << 20
_LARGE_BYTES = 16 << 10


class _Missing(UnknownMethod):
    """The invoked method itself is missing, and not one that it called."""


class Invocations:
    def __init__(
        self, host: Host, methods: Mapping[str, Method], branches: Branches, connection: Connection
    ) -> None:
        self._host = host
        self._methods = methods
        self._branches = branches
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        self.tasks: dict[asyncio.Task[None], None] = {}
        # Results that are on their way to the stream, and what waits in it.
        self._owed_bytes = 0
        self.unsent_bytes: Callable[[], int] = lambda: 0

    def start(self, invoke: wire.Invoke, send: Send, bound: asyncio.Event) -> None:
        """Tasks start in the order of arrival, so one-shots ask for their locks in that order."""
        if transaction_id := invoke.transaction_id:
            branch = self._branches.open(transaction_id, send)
            if branch.stage is not Stage.ACTIVE:
                return
            branch.running += 1
            branch.turn, branch.may_follow = invoke.turn, invoke.may_follow
            branch.rank = invoke.rank
            task = self._loop.create_task(self._run_inside(invoke, branch, send, bound))
            branch.tasks.append(task)
        elif len(self.tasks) >= MAX_RUNNING:
            # The coordinator stops counting such a call at its timeout, but nothing cancels it.
            failure = fail(reasons.REASON_OVERLOADED, f"{MAX_RUNNING:,} methods are still running.")
            send(wire.FromParticipant(result=wire.Result(number=invoke.number, failure=failure)))
            return
        else:
            task = self._loop.create_task(self._run_outside(invoke, send))
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop)

    def check(self, check: wire.Check, send: Send) -> None:
        checked = wire.Checked(number=check.number)
        try:
            for call in check.calls:
                for name in call.methods:
                    self._method(name).read_arguments(call.arguments_json)
        except Exception as error:
            checked.failure.CopyFrom(to_failure(error))
        send(wire.FromParticipant(checked=checked))

    def _method(self, name: str) -> Method:
        if (method := self._methods.get(name)) is None:
            raise _Missing(f'There is no method "{name}".')
        return method

    def replay(self, replay: wire.Replay, send: Send) -> None:
        # Without an answer, the coordinator asks again.
        if len(self.tasks) < MAX_RUNNING:
            task = self._loop.create_task(self._replay(replay, send))
            self.tasks[task] = None
            task.add_done_callback(self.tasks.pop)

    async def _replay(self, replay: wire.Replay, send: Send) -> None:
        history, function = History(replay), self._methods.get(replay.method)
        if not isinstance(function, SagaFunction):
            history.depart(f'There is no saga "{replay.method}".')
        elif tracing.spans is None or not replay.traceparent:
            await function.replay(history, replay.arguments_json)
        else:
            with tracing.spans.replay(self._branches.name, replay):
                await function.replay(history, replay.arguments_json)
        message = wire.FromParticipant(replayed=history.answer)
        message.replayed.number = replay.number
        send(message)

    def enter(self, branch: Branch) -> LocalTransaction:
        """The transaction, as one call or join of the branch sees it."""
        branches: dict[object, Branch] = {self._host: branch}
        return LocalTransaction(
            branch.id, self._connection, self._loop, branches, follow_ups=branch.follow_ups
        )

    async def _run_inside(
        self, invoke: wire.Invoke, branch: Branch, send: Send, bound: asyncio.Event
    ) -> None:
        transaction = self.enter(branch)
        results: list[str] = []
        if is_step := invoke.HasField("step"):
            step_variable.set(invoke.step)
        try:
            await self._run(invoke, transaction, results)
            transaction.close()
            if transaction.tickets:
                await transaction.settle()
        except BaseException as error:
            transaction.is_closed = True
            failure = transaction.fail_with(error)
            # Only the step itself can tell: whatever called a method may have had effects.
            failure.declined = is_step and isinstance(error, Declined | Misfit | _Missing)
            failure.misfit = isinstance(error, Misfit)
            _log(error)
            if not isinstance(error, Exception | asyncio.CancelledError):
                raise
        finally:
            branch.running -= 1
            branch.tasks.remove(asyncio.current_task())  # type: ignore[arg-type]
            if transaction.failure is not None:
                self._branches.fail(branch, transaction.failure)
        if branch.stage is not Stage.ACTIVE:
            return
        branch.calls += len(results)
        if not invoke.prepare:
            message = wire.FromParticipant()
            result = message.result
            result.number = invoke.number
            result.transaction_id = branch.id
            result.results_json.extend(results)
            send(message)
        elif self._branches.start_prepare(branch):
            await self._branches.prepare(branch, bound, results)

    async def _run_outside(self, invoke: wire.Invoke, send: Send) -> None:
        result = wire.Result(number=invoke.number)
        results: list[str] = []
        try:
            await self._run(invoke, None, results)
            result.results_json.extend(results)
        except (Exception, asyncio.CancelledError) as error:
            _log(error)
            result.failure.CopyFrom(to_failure(error))
            # There is no transaction to run again, and the method may have had effects.
            if result.failure.reason == reasons.REASON_OVERLOADED:
                result.failure.CopyFrom(as_abort(result.failure))
            result.failure.retryable = False
        send(wire.FromParticipant(result=result))

    async def _run(
        self, invoke: wire.Invoke, transaction: LocalTransaction | None, results: list[str]
    ) -> None:
        read_only = exclusive = False
        depth, parent_id, suppressed = 1, "", None
        if invoke.HasField("context"):
            context = invoke.context
            read_only, exclusive = context.read_only, context.exclusive
            depth, parent_id = context.depth + 1, context.parent_id
            suppressed = SuppressedScope(is_over=True) if context.detached else None
        size_bytes = 0
        for call in invoke.calls:
            method = self._method(call.method)
            # An earlier call may have doomed it.
            if results and transaction is not None:
                transaction.check_usable()
            if method.external != external_variable.get():
                external_variable.set(method.external)
            scope_variable.set(
                Scope(
                    transaction,
                    read_only or method.read_only,
                    exclusive or method.exclusive,
                    depth,
                    parent_id,
                    suppressed,
                )
            )
            running: Awaitable[str] = method.run(call.arguments_json)
            if tracing.spans is not None:
                running = tracing.spans.method(self._branches.name, call.method, invoke, running)
            result = await running
            results.append(result)
            size_bytes += len(result) if result.isascii() else len(result.encode())
            if size_bytes > _LARGE_BYTES:
                limits.check_size(size_bytes, "The results")
        if size_bytes > _LARGE_BYTES:
            self._reserve(size_bytes)

    def _reserve(self, size_bytes: int) -> None:
        """Until the current task has sent its results, or failed."""
        if self._owed_bytes + self.unsent_bytes() + size_bytes > MAX_OWED_BYTES:
            raise Refused(
                reasons.REASON_OVERLOADED,
                f'Results that participant "{self._branches.name}" has yet to send are at the '
                f"limit of {MAX_OWED_BYTES >> 20} MiB.",
            )

        def release(_: object) -> None:
            self._owed_bytes -= size_bytes

        self._owed_bytes += size_bytes
        asyncio.current_task().add_done_callback(release)  # type: ignore[union-attr]


def _log(error: BaseException) -> None:
    # Without the message, which may quote arguments.
    if isinstance(error, Exception) and logger.isEnabledFor(logging.DEBUG):
        stack = "".join(traceback.format_tb(error.__traceback__))
        logger.debug("A method raised %s:\n%s", type(error).__name__, stack)
