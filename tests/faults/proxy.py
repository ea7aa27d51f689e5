"""A TCP proxy on loopback that stalls and cuts."""

import asyncio
import contextlib

UP, DOWN = "to the coordinator", "from the coordinator"


class Proxy:
    def __init__(self, port):
        self._port = port
        self._flowing = {UP: asyncio.Event(), DOWN: asyncio.Event()}
        self._connections = {}
        # Chunks that a stall held back.
        self.held = 0
        self.heal()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        tasks = list(self._connections)
        self.cut()
        await asyncio.gather(*tasks, return_exceptions=True)

    def stall(self, *directions):
        """Nothing passes, not even the end of a connection, and neither side is told."""
        for direction in directions or self._flowing:
            self._flowing[direction].clear()

    def heal(self):
        for flowing in self._flowing.values():
            flowing.set()

    def cut(self):
        """Ends every connection, and loses what a stall held. Returns how many there were."""
        for task in self._connections:
            task.cancel()
        return len(self._connections)

    def _accept(self, reader, writer):
        task = asyncio.create_task(self._relay(reader, writer))
        self._connections[task] = None
        task.add_done_callback(self._connections.pop)
        task.add_done_callback(lambda _: writer.transport.abort())

    async def _relay(self, near_reader, near_writer):
        with contextlib.suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
            try:
                await asyncio.gather(
                    self._pump(near_reader, far_writer, UP),
                    self._pump(far_reader, near_writer, DOWN),
                )
            finally:
                far_writer.transport.abort()

    async def _pump(self, reader, writer, direction):
        flowing = self._flowing[direction]
        with contextlib.suppress(OSError):
            while chunk := await reader.read(1 << 16):
                self.held += not flowing.is_set()
                await flowing.wait()
                writer.write(chunk)
                await writer.drain()
        await flowing.wait()
        writer.close()
