"""Accepts HTTP connections, and bounds their number and age, so that gRPC keeps its descriptors.

It accepts by itself, since the loop's own server hides a connection until TLS is set up.
"""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable

MAX_CONNECTIONS = 128
# Each connection carries one request, so its age is all that needs a limit.
MAX_AGE_S = 30.0
_RETRY_S = 0.1


class Listener:
    def __init__(
        self, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None
    ) -> None:
        self._protocol = protocol
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._sockets = contextlib.ExitStack()
        self._tasks: set[asyncio.Task[None]] = set()
        # Oldest first. A socket that its transport has closed stays until the next accept.
        self._connections: dict[socket.socket, asyncio.TimerHandle] = {}

    def start(self, host: str, port: int) -> int:
        """Listens on each address of the host, and returns the port. Raises OSError."""
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        for family, *_, (address, _, *scope) in dict.fromkeys(found):
            server = socket.create_server((address, port, *scope), family=family)
            self._sockets.enter_context(server).setblocking(False)
            port = server.getsockname()[1]
            self._tasks.add(asyncio.create_task(self._accept(server)))
        return port

    async def stop(self) -> None:
        """Connections that are set up are left to the protocol's server."""
        for timer in self._connections.values():
            timer.cancel()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._sockets.close()

    async def _accept(self, server: socket.socket) -> None:
        while True:
            try:
                connection, _ = await self._loop.sock_accept(server)
            except OSError:
                await asyncio.sleep(_RETRY_S)
                continue
            self._make_room()
            self._connections[connection] = self._loop.call_later(MAX_AGE_S, self._cut, connection)
            self._tasks.add(task := asyncio.create_task(self._set_up(connection)))
            task.add_done_callback(self._tasks.discard)
            # Lets those that were cut close, and a stop find this one's task under way.
            await asyncio.sleep(0)

    async def _set_up(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            await self._loop.connect_accepted_socket(self._protocol, connection, ssl=self._tls)

    def _make_room(self) -> None:
        """The oldest goes, and not the newcomer, so that idle sockets keep no probe out."""
        for closed in [c for c in self._connections if c.fileno() < 0]:
            self._connections.pop(closed).cancel()
        if len(self._connections) >= MAX_CONNECTIONS:
            self._cut(next(iter(self._connections)))

    def _cut(self, connection: socket.socket) -> None:
        """Its transport owns the descriptor, and closes it on seeing the end."""
        self._connections.pop(connection).cancel()
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
