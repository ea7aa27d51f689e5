"""Idle sockets on the HTTP port use up nothing that gRPC clients and probes need."""

import asyncio
import contextlib
import resource
import socket

from coordinator.server.web import listener
from participant_sdk import Call, Client
from tests.faults.cluster import CLIENT, COORDINATOR
from txcoord.wire.addresses import split_address


async def test_idle_sockets_keep_no_client_and_no_probe_out(cluster):
    own, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.prlimit(cluster.processes[COORDINATOR].pid, resource.RLIMIT_NOFILE, (1024, hard))
    address = ("127.0.0.1", cluster._http_ports[COORDINATOR])
    with contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(own, 2048), hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (own, hard))
        for _ in range(1500):
            stack.enter_context(await asyncio.to_thread(socket.create_connection, address, 10))
        async with Client(cluster.address_for(CLIENT)) as client:
            assert await client.send(Call("a", "leftovers")) == []
        assert (await cluster.metrics())["process_open_fds"] < listener.MAX_CONNECTIONS + 100


async def test_an_idle_socket_times_out(world, monkeypatch):
    monkeypatch.setattr(listener, "MAX_AGE_S", 0.05)
    reader, writer = await asyncio.open_connection(*split_address(world.daemon.http_address))
    with contextlib.closing(writer):
        assert await reader.read() == b""
