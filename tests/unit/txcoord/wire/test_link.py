"""The waits that keep batches large when requests arrive one by one."""

import asyncio

import pytest

from participant_sdk import Call
from tests.support.waiting import until
from txcoord.v1.coordinator_pb2 import Request
from txcoord.wire.limits import BATCH_BYTES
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


@pytest.mark.parametrize(
    ("earlier", "expected"),
    [
        ([1] * 5, [1, 1]),
        ([2] * 20, [1, 1]),
        ([8] * 5, [2]),
        ([8] * 5 + [1] * 20, [1, 1]),
        ([8] * 5 + [2] * 200, [1, 1]),
        ([500] * 5, [1, 1]),
    ],
)
async def test_only_a_stream_of_several_messages_at_a_time_waits_for_the_next_turns(
    earlier, expected
):
    sizes = []

    class Link:
        async def send(self, batch):
            sizes.append(len(batch))

        async def receive(self):
            await asyncio.Future()

        async def close(self):
            pass

    stream = Stream(Link(), list)
    running = asyncio.create_task(stream.run(lambda _: None))
    for number, size in enumerate(earlier, 1):
        for _ in range(size):
            stream.put(Request())
        while len(sizes) < number:
            await asyncio.sleep(0)
    for _ in range(2):
        stream.put(Request())
        await asyncio.sleep(0)
    stream.finish()
    await running
    assert sizes == earlier + expected


@pytest.mark.parametrize(
    ("under_way", "batch", "expected"),
    [
        (257, 257, [128, 129]),
        (128, 128, [64, 64]),
        (127, 127, [127]),
        (300, 256, [256]),
        (0, 256, [256]),
    ],
)
async def test_callers_that_all_ask_together_go_in_groups_and_in_order(under_way, batch, expected):
    sent = []

    class Link:
        async def send(self, batch):
            sent.append([request.number for request in batch])

        async def receive(self):
            await asyncio.Future()

        async def close(self):
            pass

    stream = Stream(Link(), list, lambda: under_way)
    for number in range(batch):
        stream.put(Request(number=number))
    stream.finish()
    await stream.run(lambda _: None)
    assert list(map(len, sent)) == expected
    assert [number for part in sent for number in part] == list(range(batch))


@pytest.mark.parametrize("size_bytes", [0, BATCH_BYTES // 7, BATCH_BYTES])
@pytest.mark.parametrize("has_ended", [False, True])
async def test_messages_that_are_put_together_are_batched_as_if_one_by_one(size_bytes, has_ended):
    together, singly = Stream(None, list), Stream(None, list)
    if has_ended:
        together.give_up()
        singly.give_up()
    for count in (1, 3, 5, 2):
        group = [Request(number=n, commit={"result_json": "x" * size_bytes}) for n in range(count)]
        together.put_all(group)
        for message in group:
            singly.put(message)
    assert together._batches == singly._batches
    assert together.backlog_bytes == singly.backlog_bytes


async def test_requests_for_an_absent_participant_cause_no_pause(world, client):
    await world.stop(await world.start(world.counter("a")))
    calls = asyncio.gather(*(client.send(Call("a", "get"), timeout=60) for _ in range(50)))
    await until(lambda: len(world.core.participants.records["a"].parked) == 50)
    await until(lambda: client._connection._current._stream._count_under_way() == 0)
    await world.start(world.counter("a"))
    assert await calls == [0] * 50
