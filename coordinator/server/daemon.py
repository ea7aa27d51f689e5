"""The engine with its gRPC and HTTP servers."""

import asyncio
import errno
import socket
from contextlib import AsyncExitStack
from typing import Self

from coordinator.log import LogUnusable
from coordinator.runtime.engine import Engine
from coordinator.server.gate import Gate
from coordinator.server.rpc.server import RpcServer
from coordinator.server.security import Security
from coordinator.server.web.server import WebServer
from txcoord.wire.addresses import join_address, split_address


class CannotStart(Exception):
    """The message is one line for the operator."""


class Daemon:
    """Serves inside `async with`. A port of 0 picks a free one.

    With a heartbeat, callers give it up when its loop stalls, as it does at a breakpoint.
    """

    def __init__(
        self,
        engine: Engine,
        listen: str,
        http_listen: str | None,
        grace_s: float = 5.0,
        security: Security | None = None,
        *,
        has_heartbeat: bool = False,
    ) -> None:
        self._security = security = security or Security()
        try:
            auth = security.auth_at(
                {"--listen": listen, "--http-listen": http_listen}, dev=engine.settings.dev
            )
        except ValueError as error:
            raise CannotStart(str(error)) from None
        self.gate = Gate(engine, auth, security.bootstrap_folder, security.first_admin)
        self.certificates = security.certificates
        self.web: WebServer | None = None
        self.engine = engine
        self.address = listen
        self.http_address = http_listen
        self._grace_s = grace_s
        self._has_heartbeat = has_heartbeat
        self._stack = AsyncExitStack()
        # Ends by itself only with an error.
        self.running: asyncio.Task[None]

    async def __aenter__(self) -> Self:
        # Before the log opens, so that a mistyped port does not start an epoch.
        check_address(self.address, "--listen")
        if self.http_address is not None:
            check_address(self.http_address, "--http-listen")
        if self.engine.standby is not None:
            self.engine.standby.name = _name(self.address)
        try:
            await self.engine.start()
        except LogUnusable as error:
            raise CannotStart(str(error)) from None
        except Exception as error:
            cause = str(error).rstrip(".")
            raise CannotStart(f"Cannot open the decision log: {cause}.") from None
        self.running = asyncio.create_task(self.engine.run())
        try:
            await self._listen()
        except BaseException as error:
            await self.__aexit__()
            if isinstance(error, RuntimeError | OSError):
                raise CannotStart(f"Cannot listen: {error}") from None
            raise
        return self

    async def _listen(self) -> None:
        self.gate.collect()
        self._stack.callback(asyncio.create_task(self.gate.keep_collecting()).cancel)
        rpc = RpcServer(
            self.engine, self.gate, self.certificates, has_heartbeat=self._has_heartbeat
        )
        self.engine.on_readiness = lambda _: rpc.readiness_changed()
        host, port = split_address(self.address)
        port = await rpc.start(join_address(host, port))
        self.address = join_address(host, port)
        self._stack.push_async_callback(rpc.stop)
        if self.http_address is not None:
            self.web = web = WebServer(self.engine, self.certificates, _name(self.address))
            self._stack.push_async_callback(web.stop)
            host, port = split_address(self.http_address)
            port = await web.start(host, port, self.gate, self._security)
            self.http_address = join_address(host, port)

    async def __aexit__(self, *_: object) -> None:
        async with self._stack:
            await self.engine.stop(self._grace_s)
            await self.running


def _name(address: str) -> str:
    host, port = split_address(address)
    return join_address(socket.gethostname() if host in ("0.0.0.0", "::") else host, port)


def check_address(address: str, option: str, *, may_be_in_use: bool = False) -> None:
    """gRPC reports a failed bind only by a line of its own on stderr, and without the cause."""
    try:
        family, *_, target = socket.getaddrinfo(*split_address(address), type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as trial:
            # It never listens, so a daemon that starts at this moment gets the port too.
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if family == socket.AF_INET6:
                trial.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            trial.bind(target)
    except OSError as error:
        if not (may_be_in_use and error.errno == errno.EADDRINUSE):
            raise CannotStart(f"Cannot listen on {address} ({option}): {error.strerror}.") from None
