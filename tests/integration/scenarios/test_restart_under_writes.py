import asyncio

from participant_sdk import Call
from tests.support.waiting import until


async def test_a_prepared_participant_restarts_with_its_locks_before_any_write(world, client, pair):
    decided = asyncio.Event()

    async def never_commit(transaction_ids):
        decided.set()
        return {}

    pair.b.resource.commit = never_commit
    await client.transact(pair.adds())
    await decided.wait()
    await world.stop_daemon()
    # With no coordinator, this is as abrupt as a kill: the branch stays prepared on disk.
    await world.stop(pair.b)
    pair.b = world.counter("b")
    commit, may_commit = pair.b.resource.commit, asyncio.Event()

    async def commit_late(transaction_ids):
        await may_commit.wait()
        return await commit(transaction_ids)

    pair.b.resource.commit = commit_late
    add = Call("b", "add", {"amount": 0})
    writes = [asyncio.create_task(client.transact([add], timeout=60)) for _ in range(5)]
    await world.start(pair.b, attached=False)
    await world.start_daemon()
    try:
        await until(lambda: len(pair.b._host.branches.table) == 6 and world.core.deadlocks.reports)
        assert not any(write.done() for write in writes)
    finally:
        may_commit.set()
    assert await asyncio.gather(*writes) == [[1]] * 5
    await pair.audit(1)
