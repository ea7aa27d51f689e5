"""What `exclusive=True` promises, and which locks a prepare keeps."""

import asyncio

import pytest

from participant_sdk import (
    AbortReason,
    Call,
    TransactionAborted,
    TransactionNotAllowed,
    TransactionOption,
)
from tests.support.sql import Site, add, both_servers, execute, in_block, select, three_drivers
from tests.support.waiting import until
from tests.unit.participant_sdk.sql._resource.test_waits import cross


@three_drivers
async def test_exclusive_increments_lose_no_update_and_all_commit(site, client):
    db, attempts = await site.start(pool_size=10), []

    def read_then_write(run):
        attempts.append(run)
        [(n,)] = run(select())
        run(f"update numbers set n = {n + 1} where k = 'a'")

    def increment():
        return in_block(db, read_then_write)

    await asyncio.gather(*(client.run(increment, exclusive=True, timeout=30) for _ in range(200)))
    await site.audit(a=200)
    assert len(attempts) < 300


@both_servers
async def test_exclusive_branches_that_do_not_conflict_run_side_by_side(site, client):
    db = await site.start()
    both = asyncio.Barrier(2)

    async def read():
        await execute(db, select())
        await both.wait()

    await asyncio.gather(*(client.run(read, exclusive=True, attempts=1) for _ in range(2)))


@both_servers
async def test_exclusive_work_in_a_weaker_branch_is_refused(site, client):
    async def read_then_lock(db):
        async with client.transaction():
            await execute(db, select())
            async with client.transaction(exclusive=True):
                await execute(db, add(1))

    with pytest.raises(TransactionNotAllowed, match="exclusive=True to the whole transaction"):
        await read_then_lock(await site.start())
    await read_then_lock(await site.start("strict", isolation="serializable"))
    await site.audit(a=1)


@pytest.mark.parametrize("driver", ["asyncmy"])
@pytest.mark.parametrize("lock", ["for update", "lock in share mode"])
async def test_a_one_shot_keeps_its_mariadb_gap_lock_until_its_siblings_have_locked(
    site, world, client, new_database, lock
):
    """Each takes the name in one database, if it is free in the other."""
    sites = {"left": site, "right": Site(world, "asyncmy", new_database())}
    checks, may_insert = [], asyncio.Event()

    async def serve(name):
        participant = sites[name].participant(name, lock_acquire_timeout=1)
        db = participant.resource
        sites[name].database.query("create table audit (i int)")

        @participant.method(TransactionOption.JOIN)
        async def check() -> None:
            if await execute(db, f"{select('x')} {lock}"):
                raise ValueError("taken")
            await execute(db, "insert into audit values (1)")
            checks.append(name)

        @participant.method(TransactionOption.JOIN)
        async def take() -> None:
            await may_insert.wait()
            await execute(db, "insert into numbers values ('x', 1)")

        return await world.start(participant)

    _, right = [await serve(name) for name in sites]
    both = asyncio.gather(
        client.transact([Call("left", "check"), Call("right", "take")]),
        client.transact([Call("right", "check"), Call("left", "take")]),
        return_exceptions=True,
    )
    await until(lambda: len(checks) == 2)
    # A later transaction's round trip gives an early prepare the time to land.
    await client.transact([Call(name, "add", {"amount": 1}) for name in sites])
    may_insert.set()
    [loser] = [result for result in await both if isinstance(result, TransactionAborted)]
    assert "taken" in str(loser)
    assert sum(len(each.database.query(select("x"))) for each in sites.values()) == 1
    await world.stop(right)


def test_a_postgres_prepare_keeps_shared_table_and_advisory_locks(postgres):
    postgres.query("create table t (i int)", "create table u (i int)", "insert into t values (1)")
    locks = "select * from t for share", "lock u in share mode", "select pg_advisory_xact_lock(1)"
    postgres.query("begin", *locks, "prepare transaction 'x'")
    for statement in ("delete from t", "delete from u", "select pg_advisory_lock(1)"):
        with pytest.raises(Exception, match="lock timeout"):
            postgres.query("set lock_timeout = 5", statement)


@pytest.mark.parametrize("driver", ["Postgres"])
async def test_a_deadlock_through_the_turns_of_exclusive_branches_is_found(site, client):
    one, two = await site.start("one"), await site.start("two")
    for db in (one, two):
        db._open._pool.turns.note_conflict()

    def reading(db):
        async def read():
            async with client.transaction(exclusive=True):
                await execute(db, select())

        return read

    [abort] = await cross(client, reading(one), reading(two))
    assert abort.reason is AbortReason.DEADLOCK and "turn" in abort.message


@pytest.mark.parametrize("driver", ["Postgres"])
async def test_read_only_work_cannot_write_a_large_object(site, client):
    db = await site.start()
    with pytest.raises(TransactionAborted) as raised:
        async with client.transaction(read_only=True):
            await execute(db, "select lo_from_bytea(0, 'x')")
    assert raised.value.reason is AbortReason.READ_ONLY_VIOLATED
