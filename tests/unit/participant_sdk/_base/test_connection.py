"""A stall of the client's own loop says nothing of the coordinator."""

import asyncio
import time
from unittest import mock

import pytest

from participant_sdk import Call, CoordinatorUnavailable
from participant_sdk._base import connection
from tests.support.waiting import until
from txcoord.v1.coordinator_pb2 import ExchangeResponse, Reply, Request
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


class Attempt(asyncio.Future):
    searched = 0

    def remove_done_callback(self, callback):
        self.searched += len(self._callbacks)
        return super().remove_done_callback(callback)


async def test_a_crowd_that_gives_up_on_a_silent_coordinator_takes_no_quadratic_time(client):
    waiting = client._connection
    waiting._connecting = attempt = Attempt()
    crowd = [waiting.wait(waiting.now_s() + 0.01) for _ in range(100)]
    with mock.patch.object(connection, "_SECOND_CHANCE_S", 0):
        errors = await asyncio.gather(*crowd, return_exceptions=True)
    assert {type(error) for error in errors} == {CoordinatorUnavailable}
    assert attempt.searched <= len(crowd)


class Arrivals(asyncio.Queue):
    receive = asyncio.Queue.get

    async def close(self):
        pass


async def test_a_beat_that_waited_out_a_stall_does_not_pass_for_a_fresh_id_prefix():
    session = connection.Session(link := Arrivals())
    link.put_nowait(ExchangeResponse(replies=[Reply(number=1)], id_prefix="answered"))
    await until(link.empty)
    heard_s = session.heard_s
    link.put_nowait(ExchangeResponse(id_prefix="of any age"))
    await until(link.empty)
    session.end("done")
    await session.task
    assert (session.id_prefix, session.heard_s) == ("answered", heard_s)
