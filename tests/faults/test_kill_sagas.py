"""One order at a time, with the coordinator or a service killed at one exact step of its saga."""

import asyncio
from itertools import count

import pytest

from examples.place_order.order import PRICE_CENTS, place_order
from examples.place_order.provider import Provider
from examples.place_order.services import NAMES, OPENING_STOCK
from participant_sdk import SagaCompensated
from tests.faults.cluster import COORDINATOR, Cluster
from tests.support.waiting import until
from txcoord.v1 import saga_pb2
from txcoord.wire.grpc_link import bind, open_channel

WRITES = ("after receive invoke", "after write prepare", "before write commit")


class Shop:
    def __init__(self, cluster, provider):
        self.cluster = cluster
        self.provider = provider
        self._numbers = count()
        self._sold = 0

    async def order(self, victim, step, number=1, *, user="ida", lose_replies=False):
        """Returns whether the order went through, after checking the books."""
        cluster, client, order = self.cluster, self.cluster.client, f"order-{next(self._numbers)}"
        print(f"{order}: kill {victim} {step} #{number}")
        self.provider.replies_to_drop = 1_000 if lose_replies else 0

        def charges():
            return [c for c in self.provider.charges.values() if c["order"] == order]

        async def buy():
            saga = await place_order(client, order, user, 1)
            if lose_replies:
                await until(charges)
                cluster.set_trap(victim, step, count=number)
                await self._cancel(saga)
            try:
                return bool(await saga.result())
            except SagaCompensated:
                return False

        cluster.traps[victim].sprung.unlink(missing_ok=True)
        if not lose_replies:
            cluster.set_trap(victim, step, count=number)
        async with asyncio.TaskGroup() as group:
            buying = group.create_task(buy())
            await cluster.sprung(victim)
            cluster.restart(victim)
        await cluster.settle()
        completed = buying.result()
        self._sold += completed
        assert len(charges()) <= 1
        assert self.provider.kept_cents(order) == PRICE_CENTS * completed
        status = await client.call("orders", "status", order=order)
        assert status == ("placed" if completed else "cancelled")
        assert await client.call("stock", "left", sku="tea") == OPENING_STOCK - self._sold
        await cluster.settle()
        return completed

    async def _cancel(self, saga):
        """Stands in for the deadline, which could come too early on a busy machine."""
        method = saga_pb2.DESCRIPTOR.services_by_name["SagaOperator"].methods_by_name["CancelSaga"]
        async with open_channel(f"127.0.0.1:{self.cluster.ports[COORDINATOR]}") as channel:
            await bind(channel, method)(saga_pb2.CancelSagaRequest(saga_id=saga.id))


@pytest.fixture
async def shop(tmp_path):
    provider = Provider()
    async with provider.serving() as url:
        locations = {name: (tmp_path / name, url) for name in NAMES}
        program = "tests.faults.shop:service"
        async with Cluster(tmp_path, NAMES, program=program, locations=locations) as cluster:
            yield Shop(cluster, provider)


async def test_the_coordinator_is_killed_at_each_step_of_an_order(shop):
    steps = [("after receive start_saga", 1), ("before send start_saga", 1)]
    steps += [(f"{when} write decision", n) for when in ("before", "after") for n in (1, 2, 3, 4)]
    # The card has been charged, and the log does not know the result.
    steps += [("after receive result", 1)]
    for step, number in steps:
        assert await shop.order(COORDINATOR, step, number)


async def test_a_service_is_killed_at_each_step_of_an_order(shop):
    steps = [("users", "before send vote")]
    steps += [(name, step) for name in ("orders", "stock") for step in WRITES]
    steps += [("payments", s) for s in (WRITES[0], "before send result", "before send vote")]
    for name, step in steps:
        assert await shop.order(name, step)


async def test_a_process_is_killed_at_each_compensation(shop):
    for name in ("stock", "orders"):
        assert not await shop.order(name, "after write prepare", 2, user="xiao")
    assert not await shop.order("payments", "before send vote", lose_replies=True)
    for when, number in (("before", 1), ("after", 1), ("before", 2), ("after", 2), ("before", 3)):
        assert not await shop.order(
            COORDINATOR, f"{when} write decision", number, lose_replies=True
        )
