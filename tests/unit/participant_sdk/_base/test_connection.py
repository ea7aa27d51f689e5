"""A stall of the client's own loop says nothing of the coordinator."""

import asyncio
import time

import pytest

from participant_sdk import Call, CoordinatorUnavailable
from participant_sdk._base import connection
from txcoord.v1.coordinator_pb2 import Request
from txcoord.wire.link import LinkClosed


@pytest.fixture(autouse=True)
def short_stalls(monkeypatch):
    monkeypatch.setattr(connection, "_STALL_S", 0.05)
    monkeypatch.setattr(connection, "_SECOND_CHANCE_S", 30)


def stall():
    time.sleep(0.3)


async def test_a_new_client_that_stalls_while_it_dials_tries_again(world):
    await world.start(world.counter("a"))
    client = await world.client()
    client._connection.timeout_s = 0.1
    asyncio.get_running_loop().call_soon(stall)
    assert await client.send(Call("a", "get")) == 0


async def test_a_reply_is_not_given_up_for_a_stall(world, client):
    session = await client._connection.wait(client._connection.now_s() + 30)
    reply = session.ask(Request(), client._connection.now_s() + 0.1)
    stall()
    assert await reply is not None


async def test_a_loop_that_keeps_stalling_still_gives_up(world, client, monkeypatch):
    async def dial():
        stall()
        raise LinkClosed("cannot connect")

    monkeypatch.setattr(connection, "_SECOND_CHANCE_S", 0.4)
    monkeypatch.setattr(client._connection.dialer, "dial_client", dial)
    with pytest.raises(CoordinatorUnavailable):
        await client._connection.wait(client._connection.now_s() + 0.1)
