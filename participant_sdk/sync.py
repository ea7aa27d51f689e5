"""The SDK for blocking code: scripts, WSGI applications and plain `def` methods."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Coroutine, Iterable
from contextlib import AbstractContextManager
from random import Random
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack, cast, overload

from participant_sdk._base.errors import InvalidRequest
from participant_sdk._base.operation_ids import name_of
from participant_sdk._base.options import Call, Result
from participant_sdk._base.partitions import Partitions
from participant_sdk._base.saga_values import ListedStep, SagaReport, SagaStatus
from participant_sdk._client import client, sagas
from participant_sdk._client.block import Block
from participant_sdk._client.client import RunOptions, TransactOptions
from participant_sdk._client.proxies import PartitionedProxy, make_proxy
from participant_sdk._context import loop_thread
from participant_sdk._context.loop_thread import BlockingCall, background_loop
from participant_sdk._context.scope import Transaction, ambient, ambient_transaction
from participant_sdk._participant.flows.flow import BlockingFlow as Flow
from txcoord.process import forking
from txcoord.wire.credentials import Tls
from txcoord.wire.link import Dialer
from txcoord.wire.pem import File

__all__ = ["Client", "Flow", "Saga", "wait"]

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")
V = TypeVar("V")
W = TypeVar("W")


def wait(coroutine: Coroutine[Any, Any, T]) -> T:
    """Blocks on a coroutine, such as `accounts[key].update(...)`, in the ambient transaction."""
    transaction = ambient_transaction()
    loop = background_loop() if transaction is None else transaction.loop
    return loop_thread.run(coroutine, loop)


def _in_background(start: Callable[[], Coroutine[Any, Any, T]]) -> T:
    async def call() -> T:
        return await start()

    loop = background_loop()
    return loop_thread.run(call(), loop)


def _blocking(
    method: Callable[Concatenate[client.Client, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    @functools.wraps(method)
    def block(self: "Client", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return _in_background(functools.partial(method, self._client, *arguments, **keywords))

    return block


def _blocking_block(
    method: Callable[Concatenate[client.Client, P], Block],
) -> Callable[Concatenate["Client", P], AbstractContextManager[Transaction]]:
    @functools.wraps(method)
    def block(self: "Client", /, *arguments: P.args, **keywords: P.kwargs) -> Any:
        return method(self._client, *arguments, **keywords).blocking()

    return block


class Client:
    """`participant_sdk.Client` without `await`. Share one among all the threads of a process.

    It connects on first use, so it may be made before a fork.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        token: File | None = None,
        tls: Tls | bool | None = None,
        namespace: str | None = None,
        dialer: Dialer | None = None,
        random: Random | None = None,
    ) -> None:
        self._client = client.Client(
            address, token=token, tls=tls, namespace=namespace, dialer=dialer, random=random
        )

    def __enter__(self) -> Self:
        client.connection_of(self._client).is_closed = False
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the stream. Transactions that have not asked to commit are aborted."""
        if not forking.is_tainted():
            _in_background(self._client.close)

    transaction = _blocking_block(client.Client.transaction)
    snapshot = _blocking_block(client.Client.snapshot)
    call = _blocking(client.Client.call)
    _send = _blocking(client.Client.send)
    outcome = _blocking(client.Client.outcome)
    _saga = _blocking(client.Client.saga)

    def send(self, call: Call[T], *, timeout: float | None = None) -> T:
        """`call`, with a typed result and a timeout of its own."""
        return self._send(call, timeout=timeout)

    @overload
    def proxy(self, interface: Callable[..., T], name: str) -> T: ...

    @overload
    def proxy(self, interface: Callable[..., T], name: Partitions) -> PartitionedProxy[T]: ...

    def proxy(self, interface: Any, name: str | Partitions) -> Any:
        """An object with the interface's methods, each of which calls `name` and blocks."""
        return make_proxy(interface, name, self.send, blocks=True)

    @overload
    def transact(  # type: ignore[overload-overlap]
        self, calls: tuple[Call[T], Call[U]], **options: Unpack[TransactOptions]
    ) -> tuple[T, U]: ...

    @overload
    def transact(  # type: ignore[overload-overlap]
        self, calls: tuple[Call[T], Call[U], Call[V]], **options: Unpack[TransactOptions]
    ) -> tuple[T, U, V]: ...

    @overload
    def transact(  # type: ignore[overload-overlap]
        self, calls: tuple[Call[T], Call[U], Call[V], Call[W]], **options: Unpack[TransactOptions]
    ) -> tuple[T, U, V, W]: ...

    @overload
    def transact(self, calls: Iterable[Call[T]], **options: Unpack[TransactOptions]) -> list[T]: ...

    @overload
    def transact(
        self, calls: Iterable[Call[Any]], **options: Unpack[TransactOptions]
    ) -> list[Any]: ...

    def transact(self, calls: Iterable[Call], **options: Unpack[TransactOptions]) -> Any:
        """Runs the calls as one transaction, in one request, and returns their results."""
        # A generator may block, or belong to this thread.
        listed = list(calls)
        return _in_background(lambda: self._client.transact(listed, **options))

    @overload
    def start_saga(
        self, steps: Call[T], *, operation_id: str | None = ..., timeout: float | None = ...
    ) -> "Saga[T]": ...

    @overload
    def start_saga(
        self,
        steps: Iterable[ListedStep],
        *,
        operation_id: str | None = ...,
        timeout: float | None = ...,
    ) -> "Saga[list[Any]]": ...

    def start_saga(
        self,
        steps: Call | Iterable[ListedStep],
        *,
        operation_id: str | None = None,
        timeout: float | None = None,
    ) -> "Saga":
        """Starts a saga, from the Call of its function or from a list."""
        plan = sagas.plan_of(steps)
        start = self._client.start_saga
        return Saga(_in_background(lambda: start(plan, operation_id=operation_id, timeout=timeout)))

    def saga(self, saga_id: str | None = None, *, operation_id: str | None = None) -> "Saga":
        """Finds a saga again. Raises UnknownSaga."""
        return Saga(self._saga(saga_id, operation_id=operation_id))

    def run(self, function: Callable[[], T], **options: Unpack[RunOptions]) -> T:
        """Runs `function` on this thread, in a transaction, and again after a retryable abort."""
        if options.get("operation_id") is not None:
            options["returns"] = options.get("returns") or client.return_type(function)
            options["function_name"] = options.get("function_name") or name_of(function)

        has_loop = asyncio._get_running_loop() is not None

        async def attempt() -> T:
            result, error = await call.hand_over() if has_loop else _attempt(function)
            if error is not None:
                raise error
            return cast(T, result)

        # Transactions are paced by their function, which is not this stand-in.
        attempt.__wrapped__ = function  # type: ignore[attr-defined]

        async def attempts() -> T:
            return await self._client.run(attempt, **options)

        if not has_loop:
            return loop_thread.at_once(attempts())
        with BlockingCall[T](background_loop()) as call:
            call.start(attempts())
            while turn := call.next_turn():
                with ambient(turn.scope):
                    call.hand_back(turn, _attempt(function))
            return call.result()


class Saga(Generic[Result]):
    """`participant_sdk.Saga` without `await`."""

    def __init__(self, saga: sagas.Saga[Result]) -> None:
        self.operation_id = saga.operation_id
        self._saga = saga

    def __repr__(self) -> str:
        return repr(self._saga)

    @property
    def id(self) -> str:
        """What the command line knows it by."""
        return self._saga.id

    def signal(self, name: str, value: object = None, *, signal_id: str | None = None) -> None:
        """Gives the value to a wait for that name, now or later. Raises SagaFinished."""
        _in_background(lambda: self._saga.signal(name, value, signal_id=signal_id))

    def cancel(self) -> None:
        """Turns it back. `result` waits for the compensations."""
        _in_background(self._saga.cancel)

    def result(self, *, timeout: float | None = None) -> Result:
        """Waits for the function's result, or a list's. Raises SagaCompensated, or TimeoutError."""
        return _in_background(lambda: self._saga.result(timeout=timeout))

    def status(self) -> SagaStatus:
        """How it stands at this moment."""
        return _in_background(self._saga.status)

    def report(self) -> SagaReport:
        """Its status, results and history."""
        return _in_background(self._saga.report)


def _attempt(function: Callable[[], T]) -> tuple[T | None, Exception | None]:
    try:
        result = function()
    except Exception as error:
        return None, error
    if inspect.iscoroutine(result):
        result.close()
        return None, InvalidRequest("sync.Client.run takes a plain function, not an async one.")
    return result, None
