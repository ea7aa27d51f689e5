"""The two shapes of application, and what a branch costs its database."""

import asyncio
import contextlib
import contextvars
import functools
import json
import os

import pytest
from sqlalchemy import text

from participant_sdk import (
    AbortReason,
    Call,
    TransactionAborted,
    TransactionOption,
    TransactionRequired,
    sync,
)
from tests.support.sql import Site, add, both_servers, every_driver, execute, select, three_drivers
from tests.support.tasks import elsewhere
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
    for statement in (add(1), "select bump()"):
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


@pytest.mark.parametrize("driver", ["Postgres", "asyncpg", "psycopg"])
async def test_a_plan_that_a_migration_outdated_is_retried(site, client):
    db = await site.start(pool_size=6)
    # Often enough for psycopg to prepare it.
    read = functools.partial(execute, db, *["select * from numbers where k = 'a'"] * 7)
    everyone = asyncio.Barrier(6)

    async def read_on_each_connection():
        await read()
        await everyone.wait()

    await asyncio.gather(*(client.run(read_on_each_connection) for _ in range(6)))
    # It waits for the reader's table lock, which only the event loop can free.
    await asyncio.to_thread(site.database.query, "alter table numbers add column extra int")
    assert await client.run(read) == [("a", 0, None)]


@pytest.mark.parametrize("driver", ["Postgres"])
async def test_the_connection_has_asyncpgs_query_methods(site, client):
    async def use_json(connection):
        codec = {"encoder": json.dumps, "decoder": json.loads, "schema": "pg_catalog"}
        await connection.set_type_codec("json", **codec)

    db = await site.start(init=use_json)
    keys = "select k from numbers where n = $1 order by k"
    async with client.transaction(), db.connection() as connection:
        await connection.executemany("insert into numbers values ($1, 1)", [["d"], ["e"]])
        await connection.copy_records_to_table("numbers", records=[("f", 1)])
        assert [row["k"] async for row in connection.cursor(keys, 1)] == ["d", "e", "f"]
        assert len(await (await connection.cursor(keys, 1)).fetch(2)) == 2
        assert await (await connection.prepare(keys)).fetchval(0) == "a"
        assert await connection.fetchval("select $1::json", {"x": 1}) == {"x": 1}
        with pytest.raises(AttributeError, match="txcoord opens and ends it"):
            await connection.close()
    await site.audit(f=1)


@pytest.mark.parametrize("driver", ["Postgres"])
async def test_a_writing_branch_takes_as_many_round_trips_as_hand_written_2pc(site, client):
    logs = []

    async def log_queries(connection):
        logs.append(log := [])
        connection.add_query_logger(lambda query: log.append(query.query.split()[0][:5]))

    await site.start(init=log_queries)
    await client.call("db", "add", amount=1)
    logs[-1].clear()
    await client.call("db", "add", amount=1)
    assert logs[-1] == ["BEGIN", "updat", "SET", "COMMI"]


@pytest.mark.parametrize("driver", ["Postgres", "pymysql"])
async def test_blocking_code_commits_two_databases(site, world, new_database):
    other = Site(world, "psycopg" if site.is_postgres else "pymysql", new_database())
    first, second = site.participant("first"), other.participant("second")

    def program():
        with first, second, sync.Client(world.address) as client, client.transaction():
            with second.resource.session() as session:
                session.execute(text(add(5)))
            with first.resource.connection() as connection:
                if site.driver == "pymysql":
                    connection.execute(text(add(-5)))
                    return
                connection.execute(add(-5))
                with contextlib.suppress(KeyError), connection.transaction():
                    connection.execute(add(100))
                    raise KeyError

    await asyncio.to_thread(program)
    await site.audit(a=-5)
    await other.audit(a=5)


@pytest.mark.parametrize("driver", ["psycopg"])
async def test_plain_methods_that_wait_for_a_lock_leave_its_holder_a_thread(site, world, client):
    waiters = min(32, os.cpu_count() + 4)
    participant = site.participant(pool_size=waiters + 1, lock_acquire_timeout=600)

    @participant.method(TransactionOption.CREATE_OR_JOIN)
    def bump() -> None:
        with participant.resource.connection() as connection:
            connection.exec_driver_sql(add(1))

    await world.start(participant)
    async with client.transaction():
        await client.call("db", "bump")
        calls = [elsewhere(lambda: client.call("db", "bump")) for _ in range(waiters)]
        await site.lock_waiters(waiters)
        await client.call("db", "bump")
    await asyncio.gather(*calls)
    await site.audit(a=waiters + 2)


@pytest.mark.parametrize("driver", ["asyncmy"])
async def test_mariadbs_own_log_table_is_no_write_of_the_branch(site, client):
    await site.start()
    site.database.query("set global log_output = 'TABLE', global general_log = 1")
    try:
        assert await client.call("db", "get") == 0
    finally:
        site.database.query("set global general_log = 0, global log_output = 'FILE'")
