"""The asynchronous client."""

import typing
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from functools import partial
from random import Random, SystemRandom
from typing import Any, Self, TypedDict, TypeVar, Unpack, overload

from participant_sdk._base.calls import check_timeout
from participant_sdk._base.connection import Connection
from participant_sdk._base.errors import InvalidRequest
from participant_sdk._base.operation_ids import NO_REQUEST, Namespace, name_of
from participant_sdk._base.options import LEAVING, Call, Outcome, TransactionOption
from participant_sdk._base.partitions import Partitions
from participant_sdk._base.saga_values import ListedStep
from participant_sdk._base.values import codec
from participant_sdk._client import block, one_shot, sagas, single_call
from participant_sdk._client.block import Block
from participant_sdk._client.interactive import Options
from participant_sdk._client.outcomes import ask_outcome
from participant_sdk._client.proxies import PartitionedProxy, make_proxy
from participant_sdk._client.retry import check_attempts
from participant_sdk._client.sagas import Saga
from participant_sdk._client.snapshot import SnapshotBlock
from participant_sdk._context.scope import promised, refuse_inside
from txcoord.v1.coordinator_pb2 import GetOutcomeRequest
from txcoord.wire import ids
from txcoord.wire.credentials import Tls
from txcoord.wire.grpc_link import GrpcDialer
from txcoord.wire.link import Dialer
from txcoord.wire.pem import File

T = TypeVar("T")
U = TypeVar("U")
V = TypeVar("V")
W = TypeVar("W")


class TransactOptions(TypedDict, total=False):
    operation_id: str | None
    timeout: float | None
    read_only: bool
    exclusive: bool
    wait: bool
    attempts: int | None


class RunOptions(TransactOptions, total=False):
    option: TransactionOption
    request: object
    returns: Any
    function_name: str | None


class Client:
    """Runs transactions. Share one among all the tasks of an event loop.

    `address`, `token` and `tls` default to TXCOORD_* variables. A token may be given as the Path
    of its file. It connects on first use. `namespace` keeps its operation ids apart from those of
    other applications.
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
        self._connection = Connection(
            dialer or GrpcDialer(address, token, tls),
            random or SystemRandom(),
            Namespace(namespace),
        )

    async def __aenter__(self) -> Self:
        self._connection.is_closed = False
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Ends the stream. Transactions that have not asked to commit are aborted."""
        await self._connection.close()

    def transaction(
        self,
        option: TransactionOption = TransactionOption.CREATE_OR_JOIN,
        *,
        timeout: float | None = None,
        read_only: bool = False,
        exclusive: bool = False,
        operation_id: str | None = None,
        request: object = NO_REQUEST,
        wait: bool = True,
    ) -> Block:
        """A block that commits when it ends, and aborts if it raises. It is not retried.

        With `wait=False`, a duplicate of a running operation id raises OperationInProgress.
        """
        options = Options(timeout, read_only, exclusive, operation_id, request, wait)
        return Block(self._connection, option, options)

    def snapshot(self, *participants: str, timeout: float | None = None) -> Block:
        """A read-only block in which these participants all show one moment. It is not retried.

        The moment includes every commit that was reported before. `timeout` is for the whole
        block, and is a day by default.
        """
        return SnapshotBlock(self._connection, participants, timeout)

    def run(
        self,
        function: Callable[[], Awaitable[T]],
        *,
        option: TransactionOption = TransactionOption.CREATE_OR_JOIN,
        timeout: float | None = None,
        read_only: bool = False,
        exclusive: bool = False,
        operation_id: str | None = None,
        request: object = NO_REQUEST,
        wait: bool = True,
        attempts: int | None = None,
        returns: Any = None,
        function_name: str | None = None,
    ) -> Coroutine[Any, Any, T]:
        """Runs `function` in a transaction, and again after a retryable abort.

        With an operation id its result is stored, and a repeat gets it back as `returns`, which
        defaults to the function's return annotation. The id is bound to `request`, and to
        `function_name`, which defaults to the function's module and name.
        """

        async def start() -> T:
            check_attempts(attempts)
            options = Options(timeout, read_only, exclusive, operation_id, request, wait)
            kind = None
            if operation_id is not None:
                options.function_name = function_name or name_of(function)
                kind = returns or return_type(function)
                codec.decoder(kind)
            return await block.run(self._connection, function, option, options, attempts, kind)

        return start() if option in LEAVING else promised(start)

    def call(self, participant: str, method: str, /, **arguments: Any) -> Coroutine[Any, Any, Any]:
        """Calls a method. Its option says whether it joins, gets a transaction, or has none."""
        return self.send(Call(participant, method, arguments))

    def send(self, call: Call[T], *, timeout: float | None = None) -> Coroutine[Any, Any, T]:
        """`call`, with a typed result and a timeout of its own."""
        return promised(partial(single_call.send, self._connection, call, timeout))

    # mypy refuses a Protocol for a `type[T]`.
    @overload
    def proxy(self, interface: Callable[..., T], name: str) -> T: ...

    @overload
    def proxy(self, interface: Callable[..., T], name: Partitions) -> PartitionedProxy[T]: ...

    def proxy(self, interface: Any, name: str | Partitions) -> Any:
        """An object with the interface's methods, each of which calls the participant `name`."""
        return make_proxy(interface, name, self.send, blocks=False)

    # As for asyncio.gather, only a tuple can give each result a type. The results are a list.
    @overload
    def transact(  # type: ignore[overload-overlap]
        self, calls: tuple[Call[T], Call[U]], **options: Unpack[TransactOptions]
    ) -> Coroutine[Any, Any, tuple[T, U]]: ...

    @overload
    def transact(  # type: ignore[overload-overlap]
        self, calls: tuple[Call[T], Call[U], Call[V]], **options: Unpack[TransactOptions]
    ) -> Coroutine[Any, Any, tuple[T, U, V]]: ...

    @overload
    def transact(  # type: ignore[overload-overlap]
        self, calls: tuple[Call[T], Call[U], Call[V], Call[W]], **options: Unpack[TransactOptions]
    ) -> Coroutine[Any, Any, tuple[T, U, V, W]]: ...

    @overload
    def transact(
        self, calls: Iterable[Call[T]], **options: Unpack[TransactOptions]
    ) -> Coroutine[Any, Any, list[T]]: ...

    @overload
    def transact(
        self, calls: Iterable[Call[Any]], **options: Unpack[TransactOptions]
    ) -> Coroutine[Any, Any, list[Any]]: ...

    def transact(
        self,
        calls: Iterable[Call],
        *,
        operation_id: str | None = None,
        timeout: float | None = None,
        read_only: bool = False,
        exclusive: bool = False,
        wait: bool = True,
        attempts: int | None = None,
    ) -> Coroutine[Any, Any, Any]:
        """Runs the calls as one transaction, in one request, and returns their results."""

        async def start() -> list[Any]:
            refuse_inside("transact() cannot join a transaction. Use call().")
            check_attempts(attempts)
            listed = list(calls)
            options = Options(timeout, read_only, exclusive, operation_id, None, wait)
            return await one_shot.transact(self._connection, listed, options, attempts)

        return promised(start)

    async def outcome(
        self,
        transaction_id: str | None = None,
        *,
        operation_id: str | None = None,
        timeout: float | None = None,
    ) -> Outcome:
        """How a transaction or an operation ended. ABORTED and COMMITTED are final."""
        check_timeout(timeout)
        if (transaction_id is None) == (operation_id is None):
            raise InvalidRequest("Give either transaction_id or operation_id.")
        if operation_id is not None:
            operation_id = self._connection.namespace.full(operation_id)
        elif not (isinstance(transaction_id, str) and ids.is_transaction_id(transaction_id)):
            raise InvalidRequest(f"{transaction_id!r:.64} is not a transaction id.")
        query = GetOutcomeRequest(
            transaction_id=transaction_id or "", operation_id=operation_id or ""
        )
        deadline_s = self._connection.now_s() + (timeout or self._connection.timeout_s)
        return Outcome((await ask_outcome(self._connection, query, deadline_s)).outcome)

    @overload
    def start_saga(
        self, steps: Call[T], *, operation_id: str | None = ..., timeout: float | None = ...
    ) -> Coroutine[Any, Any, Saga[T]]: ...

    @overload
    def start_saga(
        self,
        steps: Iterable[ListedStep],
        *,
        operation_id: str | None = ...,
        timeout: float | None = ...,
    ) -> Coroutine[Any, Any, Saga[list[Any]]]: ...

    def start_saga(
        self,
        steps: Call | Iterable[ListedStep],
        *,
        operation_id: str | None = None,
        timeout: float | None = None,
    ) -> Coroutine[Any, Any, Saga]:
        """Starts a saga, from the Call of its function or from a list. Returns once it is durable.

        Inside a transaction, it starts only if that commits. One operation id gives one saga. After
        `timeout` it compensates. The default is 24 hours, not counting waits.
        """
        return promised(
            lambda: sagas.start(self._connection, sagas.plan_of(steps), operation_id, timeout)
        )

    async def saga(self, saga_id: str | None = None, *, operation_id: str | None = None) -> Saga:
        """Finds a saga again. Raises UnknownSaga."""
        return await sagas.find(self._connection, saga_id, operation_id)


def connection_of(client: Client) -> Connection:
    return client._connection


def return_type(function: Callable[..., object]) -> Any:
    while isinstance(function, partial):
        function = function.func
    try:
        return typing.get_type_hints(function, include_extras=True).get("return", Any)
    except (NameError, TypeError) as error:
        raise InvalidRequest(
            f"Cannot read the return annotation ({error}). Pass returns=."
        ) from None
