"""The two shapes of application, and what a branch costs its database."""

import asyncio
import contextvars

import pytest

from participant_sdk import AbortReason, Call, TransactionAborted, TransactionRequired
from tests.support.sql import Site, add, both_servers, every_driver, execute, select, three_drivers
from tests.support.waiting import until


@every_driver
async def test_one_process_commits_or_aborts_two_databases(site, world, client, new_postgres):
    other = Site(world, "Postgres", new_postgres())
    first, second = await site.start("first"), await other.start("second")
    async with client.transaction():
        await execute(first, add(-5))
        await execute(second, add(5))
        assert await execute(first, select()) == [(-5,)]
        assert site.value() == 0
    # The caller reads its own writes at once.
    assert (site.value(), other.value()) == (-5, 5)
    with pytest.raises(ZeroDivisionError):
        async with client.transaction():
            await execute(first, add(-1))
            await execute(second, add(1))
            raise ZeroDivisionError
    await site.audit(a=-5)
    await other.audit(a=5)
    await until(lambda: site.markers() == other.markers() == 0)
    await world.stop(other.last)


@three_drivers
async def test_sql_and_state_mix_in_one_transaction(site, world, client):
    await site.start()
    await world.start(world.counter("state"))
    await client.transact([Call("db", "add", {"amount": 3}), Call("state", "add", {"amount": 3})])
    failing = Call("state", "add", {"amount": 1, "then_raise": True})
    with pytest.raises(TransactionAborted, match="state refuses"):
        await client.transact([Call("db", "add", {"amount": 1}), failing])
    await site.audit(a=3)
    assert await client.call("state", "get") == await client.call("db", "get") == 3


@both_servers
async def test_a_service_joins_by_its_own_transport(site, client):
    db = await site.start()

    async def serve(header):
        async with site.last.join(header):
            await execute(db, add(2))

    async with client.transaction() as transaction:
        for _ in range(2):
            header = transaction.headers()["txcoord-context"]
            await asyncio.create_task(serve(header), context=contextvars.Context())
    await site.audit(a=4)


@both_servers
async def test_sql_outside_a_transaction_is_refused(site):
    participant = site.participant()
    with pytest.raises(TransactionRequired, match="while its participant runs"):
        await execute(participant.resource, add(1))
    with pytest.raises(TransactionRequired):
        await execute(await site.start(), add(1))


@three_drivers
async def test_only_a_branch_that_wrote_is_prepared(site, world, client):
    site.database.query(WRITING_FUNCTION[site.is_postgres])
    db = await site.start()
    votes, prepare = [], db.prepare

    async def recording(transaction_id):
        votes.append((await prepare(transaction_id), len(site.database.prepared())))
        return votes[-1][0]

    db.prepare = recording
    grouping = "select n, count(*) from numbers group by n"
    for statement in (select(), add(1), grouping, "select bump()", select()):
        async with client.transaction():
            await execute(db, statement)
    assert votes == [(False, 0), (True, 1), (False, 0), (True, 1), (False, 0)]
    await site.audit(a=2)


WRITING_FUNCTION = {
    True: f"create function bump() returns int language sql as $$ {add(1)} returning n $$",
    False: f"create function bump() returns int begin {add(1)}; return 1; end",
}


@three_drivers
async def test_read_only_work_cannot_write_even_through_a_function(site, client):
    site.database.query(WRITING_FUNCTION[site.is_postgres])
    db = await site.start()
    for statement in (add(1), "select bump()", "set transaction read write"):
        with pytest.raises(TransactionAborted) as raised:
            async with client.transaction(read_only=True):
                await execute(db, statement)
        assert raised.value.reason is AbortReason.READ_ONLY_VIOLATED
    await site.audit(a=0)


@three_drivers
async def test_read_only_and_writing_methods_share_a_branch(site, client):
    await site.start()
    async with client.transaction():
        for expected in (0, 1):
            assert await client.call("db", "get") == expected
            await client.call("db", "add", amount=1)
    await site.audit(a=2)
