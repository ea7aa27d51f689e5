"""The pause that keeps batches large when requests arrive one by one."""

import asyncio

import pytest

from participant_sdk import Call
from tests.support.waiting import until
from txcoord.v1.coordinator_pb2 import Request
from txcoord.wire.link import LinkClosed, Stream


@pytest.mark.parametrize(
    ("under_way", "batch", "expected_s"),
    [(9, 1, []), (50, 1, [0.005]), (5000, 1, [0.01]), (5000, 64, [])],
)
async def test_only_a_small_batch_among_many_requests_is_followed_by_a_pause(
    monkeypatch, under_way, batch, expected_s
):
    pauses_s, sent = [], asyncio.Event()

    async def pause(seconds):
        pauses_s.append(seconds)

    class Link:
        async def send(self, _):
            sent.set()

        async def receive(self):
            await sent.wait()
            raise LinkClosed

        async def close(self):
            pass

    monkeypatch.setattr(asyncio, "sleep", pause)
    stream = Stream(Link(), list, lambda: under_way)
    for _ in range(batch):
        stream.put(Request())
    await stream.run(lambda _: None)
    assert pauses_s == pytest.approx(expected_s)


async def test_requests_for_an_absent_participant_cause_no_pause(world, client):
    await world.stop(await world.start(world.counter("a")))
    calls = asyncio.gather(*(client.send(Call("a", "get"), timeout=60) for _ in range(50)))
    await until(lambda: len(world.core.participants.records["a"].parked) == 50)
    await until(lambda: client._connection._current._stream._count_under_way() == 0)
    await world.start(world.counter("a"))
    assert await calls == [0] * 50
