"""The manual's nginx configuration, in front of a real daemon."""

import asyncio
import contextlib
import socket
import subprocess

import pytest

from coordinator.cli.demo.cluster import free_addresses
from participant_sdk import Tls
from tests.support.manual import blocks
from tests.support.programs import require_program
from tests.support.secured import Authority, SecuredWorld
from tests.support.waiting import until
from tests.unit.txcoord.wire.test_grpc_link import freezable_proxy
from txcoord.v1.coordinator_pb2 import DESCRIPTOR, ExchangeRequest, Request
from txcoord.wire import grpc_link
from txcoord.wire.addresses import split_address
from txcoord.wire.link import Stream

TICK_S = 0.05
MAIN = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    uwsgi_temp_path .; scgi_temp_path .;
    {server}
}}
"""


@contextlib.asynccontextmanager
async def nginx(folder, upstream, authority):
    [address] = free_addresses(1)
    cert, key = authority.issue("nginx")
    [server] = blocks("deploy.md", "Behind nginx", "nginx")
    ours = {"443": address, "/etc/nginx/tls.crt": cert, "/etc/nginx/tls.key": key}
    for theirs, text in (ours | {"127.0.0.1:7420;": f"{upstream};"}).items():
        assert theirs in server
        server = server.replace(theirs, str(text), 1)
    (folder / "nginx.conf").write_text(MAIN.format(server=server))
    command = [require_program("nginx", "nginx-light"), "-p", folder, "-c", "nginx.conf"]
    with subprocess.Popen([*command, "-e", "stderr"]) as process:
        try:
            # It writes that file once it listens.
            await until(lambda: process.poll() is not None or (folder / "nginx.pid").exists())
            assert process.poll() is None
            socket.create_connection(split_address(address)).close()
            yield address
        finally:
            process.kill()


@pytest.fixture
async def proxied(tmp_path, monkeypatch):
    """A world whose callers go through nginx. Setting `frozen` silences the daemon behind it."""
    monkeypatch.setattr(grpc_link, "_TICK_S", TICK_S)
    authority, world = Authority(tmp_path), SecuredWorld(tmp_path)
    world.has_heartbeat, world.frozen = True, asyncio.Event()
    await world.start_daemon()
    async with (
        freezable_proxy(world.address, world.frozen) as upstream,
        nginx(tmp_path, upstream, authority) as address,
    ):
        world.address, world.tls = address, Tls(ca_file=authority.cert)
        yield world
        await world.close()


async def stream_of(world):
    dialer = grpc_link.GrpcDialer(world.address, await world.token("ida"), world.tls)
    return Stream(await dialer.dial_client(), lambda queued: ExchangeRequest(requests=queued))


async def test_a_stream_carries_more_than_a_mib(proxied, monkeypatch):
    monkeypatch.setattr(grpc_link, "_SILENCE_TICKS", 10_000)
    stream, replies = await stream_of(proxied), []
    running = asyncio.create_task(stream.run(lambda batch: replies.extend(batch.replies)))
    for number in range(1, 6):
        stream.put(Request(number=number, call={"arguments_json": "x" * 500_000}))
    await until(lambda: len(replies) == 5 or running.done())
    assert not running.done()
    stream.finish()
    await running


async def test_an_idle_stream_lasts_until_the_daemon_freezes(proxied):
    stream, beats = await stream_of(proxied), []
    running = asyncio.create_task(stream.run(beats.append))
    await until(lambda: len(beats) > grpc_link._SILENCE_TICKS or running.done())
    assert not running.done()
    proxied.frozen.set()
    assert await running == "its heartbeat has stopped"


async def test_a_participant_works_through_heartbeats_and_notices_a_frozen_daemon(proxied):
    async with await proxied.counter_of("bank") as bank:
        client = await proxied.client_of("ida")
        async with client.transaction():
            await client.call("bank", "add", amount=1)
            await asyncio.sleep(TICK_S * 12)  # Both ends beat meanwhile.
        assert await client.call("bank", "get") == 1
        proxied.frozen.set()
        await until(lambda: not bank.is_attached, patience_s=20)


async def test_a_caller_that_does_not_ask_gets_no_empty_batch(proxied):
    credentials = grpc_link.Credentials(await proxied.token("ida"), proxied.tls)
    method = DESCRIPTOR.services_by_name["Coordinator"].methods_by_name["Exchange"]
    async with grpc_link.open_channel(proxied.address, credentials) as channel:
        call = grpc_link.bind(channel, method)(metadata=credentials.metadata())
        assert grpc_link.HEARTBEAT not in await call.initial_metadata()
        await asyncio.sleep(TICK_S * 6)  # Three beats would have come.
        await call.write(ExchangeRequest(requests=[Request(number=1, begin={})]))
        assert (await call.read()).replies


async def test_a_daemon_that_promises_no_heartbeat_may_be_silent(world, monkeypatch):
    monkeypatch.setattr(grpc_link, "_TICK_S", 0.001)
    link = await grpc_link.GrpcDialer(world.address).dial_client()
    stream = Stream(link, lambda queued: ExchangeRequest(requests=queued))
    running = asyncio.create_task(stream.run(lambda _: None))
    assert not (await asyncio.wait([running], timeout=0.1))[0]
    stream.finish()
    await running
