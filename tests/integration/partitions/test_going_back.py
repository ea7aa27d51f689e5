"""Work that was left for the old partitions waits, and is done once the stores are dealt back."""

import shutil

from participant_sdk import Call, Command, Partitions
from participant_sdk.state.moving import repartition
from tests.integration.operating.console import cli
from tests.support.waiting import until

OLD, NEW = Partitions("bank", 1), Partitions("bank", 2)


async def test_a_saga_and_an_enqueued_call_outlast_a_repartition_and_its_reversal(world, client):
    [name] = OLD.names

    def location(name):
        return world.folder / name

    async def move(participants, old, new):
        await world.settled()
        for participant in participants:
            await world.stop(participant)
        await repartition(old, new, location)
        for each in old.names:
            assert (await cli(world, "participants", "retire", each, "--yes")).exit_code == 0
            shutil.rmtree(location(each))

    old = await world.start(world.counter(name))
    await client.call(name, "set", value=1)
    await world.settled()
    await world.stop(old)
    saga = await client.start_saga([Command(name, "add", {"amount": 10}, compensate=None)])
    async with client.transaction() as transaction:
        transaction.enqueue(Call(name, "add", {"amount": 100}))
    await move([], OLD, NEW)
    new = await world.start(*map(world.counter, NEW.names))
    assert await client.transact([Call(NEW.of("k"), "add", {"amount": 1000})]) == [1001]

    await move(new, NEW, OLD)
    back = await world.start(world.counter(name), attached=False)
    assert (await cli(world, "participants", "accept", name, "--yes")).exit_code == 0
    await until(lambda: back.is_attached)
    await saga.result()

    async def has_all():
        return await client.call(name, "get") == 1111

    await until(has_all)
