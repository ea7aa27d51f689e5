"""Waits, deadlocks and full pools."""

import asyncio
import contextlib
import re
from functools import partial

import psutil
import pytest

from participant_sdk import AbortReason, Call, TransactionAborted, TransactionOption
from tests.support.sql import (
    CANCELLING_ASYNCPG,
    Site,
    add,
    both_servers,
    drivers,
    execute,
    in_block,
    select,
    three_drivers,
)
from tests.support.tasks import elsewhere
from tests.support.waiting import until

LONG_S = 600


async def cross(client, first, second):
    """Two transactions that each take one step, and then the other's. Returns their aborts."""
    barrier = asyncio.Barrier(2)

    async def run(one, two):
        async with client.transaction(timeout=60):
            await one()
            await barrier.wait()
            await two()

    results = await asyncio.gather(run(first, second), run(second, first), return_exceptions=True)
    return [result for result in results if result is not None]


@pytest.mark.parametrize("driver", ["Postgres", "psycopg", "asyncmy"])
async def test_a_deadlock_across_databases_is_found(site, world, client, new_database):
    other = Site(world, site.driver, new_database())
    one = await site.start("one", lock_acquire_timeout=LONG_S)
    two = await other.start("two", lock_acquire_timeout=LONG_S)
    [abort] = await cross(client, lambda: execute(one, add(1)), lambda: execute(two, add(1)))
    assert (abort.reason, abort.retryable) == (AbortReason.DEADLOCK, True)
    assert re.search("numbers`?' at one", abort.message)
    await site.audit(a=1)
    await other.audit(a=1)


def is_locked(site):
    dirty = "set transaction isolation level read uncommitted"
    return site.database.query(dirty, select()) == [(1,)]


@pytest.mark.parametrize("driver", ["Postgres", "pymysql"])
async def test_a_deadlock_through_a_prepared_branch_and_state_is_found(site, world, client):
    db = await site.start(lock_acquire_timeout=LONG_S)
    await world.start(world.counter("state", lock_timeout=LONG_S, lock_acquire_timeout=LONG_S))
    both = [Call("db", "add", {"amount": 1}), Call("state", "add", {"amount": 1})]
    async with client.transaction(timeout=60):
        await client.call("state", "add", amount=10)
        one_shot = elsewhere(lambda: client.transact(both, attempts=1, timeout=60))
        # On MariaDB it locks the row, and waits for its sibling before it prepares.
        await until(site.database.prepared if site.is_postgres else lambda: is_locked(site))
        await execute(db, add(10))
    with pytest.raises(TransactionAborted, match="DEADLOCK"):
        await one_shot
    await site.audit(a=10)


@pytest.mark.parametrize("driver", ["Postgres"])
async def test_a_deadlock_between_two_names_on_one_database_is_found(site, world, client):
    one = await site.start("one", lock_acquire_timeout=LONG_S)
    two = await site.start("two", lock_acquire_timeout=LONG_S)
    await world.start(world.counter("state", lock_timeout=LONG_S, lock_acquire_timeout=LONG_S))
    databases = iter([one, two])
    [abort] = await cross(
        client,
        lambda: execute(next(databases), add(1)),
        lambda: client.call("state", "add", amount=1),
    )
    assert abort.reason is AbortReason.DEADLOCK
    await site.audit(a=1)


@pytest.mark.parametrize("driver", ["asyncmy"])
async def test_a_deadlock_that_mariadb_does_not_show_ends_by_a_retryable_timeout(
    site, world, client, new_database
):
    other = Site(world, site.driver, new_database())
    server, user = site.database.server, f"blind_{site.database.name}"
    grant = f"grant all on {site.database.name}.* to {user}@'127.0.0.1'"
    server.query(f"{grant} identified by '{server.password}'")
    url = site.database.url.replace(f"//{server.user}:", f"//{user}:")
    one = await site.start("one", url=url, lock_acquire_timeout=1)
    two = await other.start("two", lock_acquire_timeout=LONG_S)
    [abort] = await cross(client, lambda: execute(one, add(1)), lambda: execute(two, add(1)))
    assert (abort.reason, abort.retryable) == (AbortReason.LOCK_ACQUIRE_TIMEOUT, True)
    await site.audit(a=1)


@pytest.mark.parametrize("driver", ["Postgres", "pymysql", "asyncmy"])
async def test_a_deadlock_inside_one_database_is_retried_even_from_a_savepoint(site, client):
    db = await site.start()
    barrier, attempts = asyncio.Barrier(2), []

    def undoing(run, key):
        run("savepoint s")
        try:
            run(add(1, key))
        except Exception:
            run("rollback to savepoint s")
            raise

    async def transfer(one, two):
        attempts.append(one)
        await execute(db, add(1, one))
        if len(attempts) <= 2:
            await barrier.wait()
        await in_block(db, lambda run: undoing(run, two))

    await asyncio.gather(*(client.run(partial(transfer, *keys)) for keys in ("ab", "ba")))
    assert len(attempts) >= 3
    await site.audit(a=2, b=2)


@pytest.mark.parametrize("driver", ["Postgres", "psycopg"])
async def test_a_serialization_failure_is_a_retryable_abort(site, client):
    db = await site.start(isolation="Serializable")
    barrier = asyncio.Barrier(2)

    async def skew(key):
        async with client.transaction():
            await execute(db, "select sum(n) from numbers", add(1, key))
            await barrier.wait()

    # At prepare, and then at a statement.
    results = await asyncio.gather(skew("a"), skew("b"), return_exceptions=True)
    with pytest.raises(TransactionAborted) as raised:
        async with client.transaction():
            await execute(db, select("c"))
            site.database.query(add(1, "c"))
            await execute(db, add(1, "c"))
    aborts = [raised.value, *filter(None, results)]
    assert len(aborts) >= 2
    assert all(abort.retryable and "could not serialize" in abort.message for abort in aborts)


@three_drivers
async def test_a_pool_full_of_waiters_does_not_starve_the_commit_they_wait_for(site, client):
    db = await site.start(pool_size=2, lock_acquire_timeout=LONG_S)
    async with client.transaction():
        await execute(db, add(1))
        waiters = [elsewhere(lambda: client.call("db", "add", amount=1)) for _ in range(8)]
        await site.lock_waiters(1)
    await asyncio.gather(*waiters)
    await site.audit(a=9)


@both_servers
async def test_a_deadlock_between_two_full_pools_is_found(site, world, client, new_database):
    other = Site(world, site.driver, new_database())
    one = await site.start("one", pool_size=1, lock_acquire_timeout=LONG_S)
    two = await other.start("two", pool_size=1, lock_acquire_timeout=LONG_S)
    [abort] = await cross(client, lambda: execute(one, select()), lambda: execute(two, select()))
    assert abort.reason is AbortReason.DEADLOCK
    assert "full pool" in abort.message


@drivers("Postgres", "asyncpg")
@pytest.mark.parametrize("where", ["in this process", "behind calls"])
async def test_a_crowd_in_both_directions_drains_through_two_small_pools(
    site, world, client, new_database, where, monkeypatch
):
    monkeypatch.setattr("participant_sdk.sql._resource.waits._POOL_STALL_S", LONG_S)
    sites = {"one": site, "two": Site(world, site.driver, new_database())}
    resources = {name: await each.start(name, pool_size=3) for name, each in sites.items()}

    async def visit(names):
        async with client.transaction(timeout=60):
            for name in names:
                local = where == "in this process"
                await (execute(resources[name], select()) if local else client.call(name, "get"))

    orders = [("one", "two"), ("two", "one")]
    for names in orders:
        await visit(names)
    await asyncio.gather(*map(visit, orders * 16))
    assert world.daemon.engine.stats.aborts.total() == 0


@drivers("Postgres", "psycopg")
async def test_parents_leave_a_connection_for_the_transactions_that_they_create(site, client):
    db = await site.start(pool_size=3)

    async def parent():
        async with client.transaction(timeout=60):
            await execute(db, select())
            async with client.transaction(TransactionOption.CREATE, timeout=60):
                await execute(db, select())

    await parent()
    endings = await asyncio.gather(*(parent() for _ in range(8)), return_exceptions=True)
    assert endings == [None] * 8


@pytest.mark.parametrize(
    "driver", ["Postgres", "psycopg", CANCELLING_ASYNCPG, "asyncmy", "pymysql"]
)
async def test_an_abort_frees_the_locks_of_a_branch_that_waits_in_the_database(site, client):
    await site.start(lock_acquire_timeout=LONG_S)
    with contextlib.closing(site.database.server.connect(site.database.name)) as stranger:
        for statement in ("begin", add(1, "b")):
            stranger.cursor().execute(statement)
        with pytest.raises(KeyError):
            async with client.transaction():
                await client.call("db", "add", amount=1)
                call = asyncio.ensure_future(client.call("db", "add", amount=1, key="b"))
                await site.lock_waiters(1)
                raise KeyError
        await asyncio.gather(call, return_exceptions=True)
        await client.call("db", "add", amount=5)
    await site.audit(a=5, b=0)


@pytest.mark.parametrize("driver", ["Postgres"])
async def test_a_statement_that_the_server_never_answers_ends_with_its_transaction(site, client):
    db = await site.start()
    with contextlib.ExitStack() as stack, pytest.raises(TransactionAborted) as raised:
        async with client.transaction(timeout=60) as transaction, db.connection() as connection:
            backend = psutil.Process(await connection.fetchval("select pg_backend_pid()"))
            backend.suspend()
            stack.callback(backend.resume)
            error = TransactionAborted(AbortReason.TRANSACTION_TIMEOUT, "Too slow.")
            asyncio.get_running_loop().call_soon(site.last._host.abort, transaction.id, error)
            await connection.execute(add(1))
    assert raised.value.reason is AbortReason.TRANSACTION_TIMEOUT
    await site.audit(a=0)
