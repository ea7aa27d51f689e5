"""What every link does. Subclass `LinkContract` and give it the fixture `ends`."""

import asyncio
import contextlib

import pytest

from txcoord.v1.coordinator_pb2 import ExchangeRequest, ExchangeResponse, Reply, Request
from txcoord.wire.limits import MAX_VALUE_BYTES
from txcoord.wire.link import LinkClosed, Stream


def requests(*numbers):
    return ExchangeRequest(requests=[Request(number=number) for number in numbers])


def replies(*numbers):
    return ExchangeResponse(replies=[Reply(number=number) for number in numbers])


class LinkContract:
    """`ends` is a fresh client stream, as (the link that was dialled, the link that was served)."""

    @pytest.fixture(params=["from the dialler", "from the server"])
    def way(self, request, ends):
        """A sender, its receiver, and what makes their batches."""
        dialled, served = ends
        if request.param == "from the dialler":
            return dialled, served, requests
        return served, dialled, replies

    async def test_batches_arrive_whole_in_order_and_once(self, way):
        sender, receiver, batch = way
        sent = [batch(*range(size)) for size in [3, 0, 1, 1, *range(30)]]

        async def send():
            for one in sent:
                await sender.send(one)

        async def receive():
            return [await receiver.receive() for _ in sent]

        assert (await asyncio.gather(send(), receive()))[1] == sent

    async def test_an_end_can_send_while_it_waits_to_receive(self, ends):
        dialled, served = ends
        answer = asyncio.create_task(dialled.receive())
        question = asyncio.create_task(served.receive())
        await dialled.send(requests(1))
        assert await question == requests(1)
        await served.send(replies(1))
        assert await answer == replies(1)

    async def test_closing_wakes_a_receiver_that_is_waiting(self, way):
        closer, other, _ = way
        waiting = asyncio.create_task(other.receive())
        await asyncio.sleep(0)
        await closer.close()
        with pytest.raises(LinkClosed):
            await waiting
        with pytest.raises(LinkClosed):
            await other.receive()

    async def test_sending_to_a_closed_end_comes_to_fail(self, way):
        sender, receiver, batch = way
        await receiver.close()
        with pytest.raises(LinkClosed):
            while True:
                await sender.send(batch(1))
                await asyncio.sleep(0)

    async def test_closing_loses_at_most_a_tail_and_can_be_repeated(self, way):
        sender, receiver, batch = way
        sent, received = [batch(number) for number in range(5)], []
        for one in sent:
            await sender.send(one)
        await sender.close()
        with contextlib.suppress(LinkClosed):
            while True:
                received.append(await receiver.receive())
        assert received == sent[: len(received)]
        for end in (sender, receiver, receiver):
            await end.close()

    async def test_a_stream_carries_a_burst_far_larger_than_any_one_batch(self, ends):
        dialled, served = ends
        stream = Stream(dialled, lambda queued: ExchangeRequest(requests=queued))
        for number in range(12):
            result_json = "1" * (MAX_VALUE_BYTES - number % 2 * 100)
            stream.put(Request(number=number, commit={"result_json": result_json}))
        running = asyncio.create_task(stream.run(lambda _: None))
        numbers = []
        while len(numbers) < 12:
            numbers += [request.number for request in (await served.receive()).requests]
        assert numbers == list(range(12))
        await served.close()
        await running
