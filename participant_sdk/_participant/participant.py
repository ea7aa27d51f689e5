"""A named set of methods on one resource."""

import asyncio
import threading
from collections.abc import Callable
from random import Random
from typing import Any, Self, TypeVar, overload

from participant_sdk._base.errors import ResourceUnusable
from participant_sdk._base.options import TransactionOption
from participant_sdk._base.saga_values import DECLARED, Declared
from participant_sdk._base.values import codec
from participant_sdk._client.client import Client, connection_of
from participant_sdk._context import loop_thread
from participant_sdk._participant.flows.function import SagaFunction
from participant_sdk._participant.host import ParticipantHost
from participant_sdk._participant.implementing import methods_of
from participant_sdk._participant.joining import Joining
from participant_sdk._participant.methods import Method
from participant_sdk._participant.no_resource import NoResource
from participant_sdk._participant.process import run_all
from participant_sdk._participant.relays import Handler
from participant_sdk._participant.runner import Runner
from participant_sdk._participant.starter import Starter
from participant_sdk.resource import Resource
from txcoord.process import exiting, forking
from txcoord.wire import limits
from txcoord.wire.credentials import Tls
from txcoord.wire.grpc_link import GrpcDialer
from txcoord.wire.link import Dialer
from txcoord.wire.pem import File

F = TypeVar("F", bound=Callable[..., Any])


class Participant:
    """Offers methods to transactions. It dials the coordinator, and needs no port of its own.

    One that only calls others needs no resource. `address`, `token`, `tls` and `namespace` are as
    for Client.
    """

    def __init__(
        self,
        name: str,
        resource: Resource | None = None,
        *,
        address: str | None = None,
        token: File | None = None,
        tls: Tls | bool | None = None,
        namespace: str | None = None,
        dialer: Dialer | None = None,
        random: Random | None = None,
    ) -> None:
        codec.check_name(name, "participant name")
        self.name = name
        self.resource: Resource = NoResource() if resource is None else resource
        dialer = dialer or GrpcDialer(address, token, tls, name)
        #: Makes calls from inside a method.
        self.client = Client(namespace=namespace, dialer=dialer, random=random)
        connection_of(self.client).participant_name = name
        self._methods: dict[str, Method] = {}
        self._handlers: dict[str, Handler] = {}
        self._host: ParticipantHost | None = None
        self._runner: Runner
        self._starter: Starter | None = None

    @overload
    def method(self, option: F, /) -> F: ...

    @overload
    def method(
        self,
        option: TransactionOption | None = ...,
        *,
        name: str | None = ...,
        read_only: bool = ...,
        exclusive: bool = ...,
        external: bool = ...,
        compensate: str | None = ...,
    ) -> Callable[[F], F]: ...

    def method(
        self,
        option: Any = None,
        *,
        name: str | None = None,
        read_only: bool = False,
        exclusive: bool = False,
        external: bool = False,
        compensate: str | Declared | None = DECLARED,
    ) -> Any:
        """Declares a method, and leaves the function as it is. A plain `def` runs in a thread.

        With no option it joins its caller's transaction, and when called alone it may only read.
        `external` says that it has effects which no abort undoes, so only a saga may repeat it.
        `compensate` names the method that undoes it as a saga's step. None says that nothing can.
        """
        if callable(option):
            return self.method()(option)
        if not isinstance(option, TransactionOption | None):
            raise TypeError(f"Expected a TransactionOption, not {option!r}.")
        if compensate is not None and compensate is not DECLARED:
            codec.check_name(compensate, "compensation's name")

        def declare(function: F) -> F:
            title = name or function.__name__
            self._add(Method(title, function, option, read_only, exclusive, external, compensate))
            return function

        return declare

    @overload
    def saga(self, function: F, /, *, name: str | None = ...) -> F: ...

    @overload
    def saga(self, /, *, name: str | None = ...) -> Callable[[F], F]: ...

    def saga(self, function: Any = None, /, *, name: str | None = None) -> Any:
        """Declares a saga's function, which takes a Flow first. `start_saga` takes its Call.

        It is run again from the top after each step, so it must ask for the same steps each time.
        """
        if function is None:
            return lambda function: self.saga(function, name=name)
        title, option = name or function.__name__, TransactionOption.NOT_ALLOWED
        self._add(SagaFunction(title, function, option, False, False, False))
        return function

    def _add(self, method: Method) -> None:
        codec.check_name(title := method.name, "method name")
        if self._host is not None or self._is_started:
            raise RuntimeError(f'Declare "{title}" before participant "{self.name}" starts.')
        if title in self._methods:
            raise ValueError(f'Participant "{self.name}" already has a method "{title}".')
        self._methods[title] = method

    def implement(self, interface: type, implementation: object) -> None:
        """Declares each method of the interface, to be run by the object's method of that name.

        Raises TypeError if the two do not match.
        """
        for function, options in methods_of(interface, implementation):
            self.method(**options)(function)

    def join(self, header: str) -> Joining:
        """A `with` or `async with` block that joins the transaction in a txcoord-context header.

        End the block before answering the request. Raises InvalidRequest for a header that is
        malformed or forged, and TransactionAborted for one that is replayed or too late.
        """
        return Joining(host_of(self), header)

    @property
    def is_attached(self) -> bool:
        """Whether the coordinator has accepted it, and it takes work."""
        return self._host is not None and self._host.standing.send is not None

    def start(self) -> None:
        """Has it run in the background until the process exits. Call it at import.

        It returns at once. The participant connects in each process that serves, such as a forked
        worker, and not in one that only supervises. It outwaits a daemon or database that is down.
        """
        if self._is_started:
            return
        self._get_ready()
        self._starter = Starter(self.name, _Running(self))

    def stop(self) -> None:
        """Undoes `start`, after a moment for open transactions. It also runs at exit."""
        if self._starter is not None:
            self._starter.stop()

    @property
    def _is_started(self) -> bool:
        return self._starter is not None and not self._starter.is_stopped

    def _get_ready(self) -> None:
        forking.check()
        if self._host is not None:
            raise RuntimeError(f'Participant "{self.name}" is already running.')
        for method in self._methods.values():
            method.start(self.name)
            if (undo := method.wire.compensate) and undo not in self._methods:
                raise ValueError(f'"{self.name}" has no method "{undo}" to undo "{method.name}".')

    async def __aenter__(self) -> Self:
        """Returns once it has recovered and attached, or after a short wait. It keeps trying."""
        if self._is_started:
            raise RuntimeError(f'Participant "{self.name}" is already running, by its start().')
        await self._enter()
        return self

    async def _enter(self) -> None:
        self._get_ready()
        methods = self._methods
        await self.client.__aenter__()
        self._host = ParticipantHost(
            self.name, self.resource, methods, connection_of(self.client), self._handlers
        )
        self._runner = Runner(self._host)
        try:
            await self._runner.start()
        except BaseException:
            self._host = None
            await self.client.close()
            raise

    async def __aexit__(self, *_: object) -> None:
        if forking.is_tainted():
            # It runs in the parent, which will stop it.
            return
        _running_host(self)
        runner = self._runner
        try:
            await runner.stop()
        finally:
            self._host = None
            await self.client.close()
        if not runner.serving.cancelled():
            runner.serving.result()

    def __enter__(self) -> Self:
        """For blocking code: runs the participant on the SDK's background event loop."""
        loop = loop_thread.background_loop()
        loop_thread.run(self.__aenter__(), loop)
        # Another thread's block may outlast the main thread.
        if threading.current_thread() is threading.main_thread():
            exiting.callbacks[self.__exit__] = None
        return self

    def __exit__(self, *_: object) -> None:
        exiting.callbacks.pop(self.__exit__, None)
        if self._host is not None and not forking.is_tainted():
            loop_thread.run(self.__aexit__(), self._host.loop)

    async def wait(self) -> None:
        """Waits while it runs. Raises ResourceUnusable if its store is lost for good."""

        async def serving() -> None:
            await asyncio.shield(self._runner.serving)

        host = await ready(self)
        await loop_thread.on_loop(serving(), host.loop)

    def run(self, *, metrics_port: int | None = None, metrics_host: str = "127.0.0.1") -> None:
        """Serves on an event loop of its own, until SIGTERM or Ctrl-C.

        It takes the process for its own, and has the garbage collector run less often.
        """
        run_all([self], metrics_port=metrics_port, metrics_host=metrics_host)


class _Running:
    """`async with participant`, for its starter."""

    def __init__(self, participant: Participant) -> None:
        self._participant = participant

    async def __aenter__(self) -> None:
        await self._participant._enter()

    async def __aexit__(self, *_: object) -> None:
        await self._participant.__aexit__()


def serve_relayed(participant: Participant, kind: str, handler: Handler) -> None:
    """Has it serve the requests of this kind that reach its other replicas, on its own loop."""
    codec.check_name(kind, "kind of request")
    handlers = participant._handlers
    if kind not in handlers and len(handlers) >= limits.MAX_RELAY_KINDS:
        raise ValueError(f"A participant serves at most {limits.MAX_RELAY_KINDS} kinds of request.")
    handlers[kind] = handler
    if (host := participant._host) is not None:
        host.loop.call_soon_threadsafe(host.relays.announce)


def host_of(participant: Participant) -> ParticipantHost:
    """Raises unless it is running. Blocks if `start` has yet to open it in this process."""
    starter = participant._starter
    if starter is not None and not (starter.is_running or starter.is_stopped):
        loop = loop_thread.background_loop()
        if asyncio._get_running_loop() is not loop:
            return loop_thread.run(ready(participant), loop)
    return _running_host(participant)


async def ready(participant: Participant) -> ParticipantHost:
    """`host_of`, for an event loop."""
    starter = participant._starter
    is_dormant = starter is not None and not (starter.is_running or starter.is_stopped)
    if starter is not None and is_dormant and (error := await starter.use()):
        raise ResourceUnusable(str(error))
    return _running_host(participant)


def _running_host(participant: Participant) -> ParticipantHost:
    forking.check()
    if participant._host is None:
        name = participant.name
        raise RuntimeError(
            f'Participant "{name}" is not running. Call its start(), or use `async with`.'
        )
    return participant._host
