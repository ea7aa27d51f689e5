"""The application's code cannot break atomicity by accident."""

import asyncio
import contextlib
import contextvars
import itertools
import threading

import asyncpg
import pytest
from sqlalchemy.util import greenlet_spawn

from participant_sdk import (
    AbortReason,
    TransactionAborted,
    TransactionEnded,
    TransactionError,
    TransactionNotAllowed,
    TransactionOption,
)
from tests.support.sql import add, both_servers, every_driver, execute, in_block, three_drivers
from tests.support.waiting import until

DUPLICATE = "insert into numbers values ('a', 0)"
only_asyncpg = pytest.mark.parametrize("driver", ["Postgres"])
only_mariadb = pytest.mark.parametrize("driver", ["pymysql"])


def swallowing(*statements):
    def body(run):
        for statement in statements:
            with contextlib.suppress(Exception):
                run(statement)

    return body


@every_driver
async def test_a_swallowed_sql_error_aborts_everything(site, world, client):
    db = await site.start()
    await world.start(world.counter("state"))
    with pytest.raises(TransactionAborted, match=r"caught outside a savepoint.*uplicate") as raised:
        async with client.transaction():
            await client.call("state", "add", amount=1)
            with contextlib.suppress(Exception):
                await in_block(db, swallowing(add(1), DUPLICATE, add(1, "b")))
    assert not raised.value.retryable
    await site.audit(a=0, b=0)
    assert await client.call("state", "get") == 0


@three_drivers
async def test_an_error_inside_a_savepoint_can_be_survived(site, client):
    db = await site.start()
    steps = add(1), "savepoint s", add(9, "b"), DUPLICATE, "rollback to savepoint S", add(1, "c")
    async with client.transaction():
        await in_block(db, swallowing(*steps))
    await site.audit(a=1, b=0, c=1)


@three_drivers
async def test_statements_that_end_the_transaction_are_refused_before_they_run(site, client):
    db = await site.start()
    endings = ["commit", "/* done */ COMMIT and chain", "rollback", "begin"]
    # PyMySQL has the server refuse a string of several statements.
    if site.driver != "pymysql":
        endings += [f"{add(1)}; commit"]
    if site.is_postgres:
        endings += ["end", "prepare transaction 'mine'"]
    else:
        endings += ["create table t (i int)", "truncate numbers", "lock tables numbers write"]
        endings += ["execute immediate 'commit'", "xa end 'x'"]
    for ending in endings:
        with pytest.raises(TransactionNotAllowed):
            async with client.transaction():
                await in_block(db, swallowing(add(1), ending))
    await site.audit(a=0)


@only_mariadb
async def test_a_write_to_a_table_that_cannot_roll_back_is_refused(site, client):
    site.database.query("create table old (i int) engine=MyISAM", "insert into old values (1)")
    db = await site.start()
    qualified = f"delete from {site.database.name}.old"
    for statement in ("insert into old values (2)", "UPDATE `old` SET i = 2", qualified):
        with pytest.raises(TransactionNotAllowed, match="old uses the engine MyISAM"):
            async with client.transaction():
                await execute(db, statement)
    async with client.transaction():
        await execute(db, "insert into numbers select 'd', i from old")
    assert site.database.query("select i from old") == [(1,)]
    assert site.value("d") == 1


@three_drivers
async def test_a_connection_kept_after_its_block_is_dead_and_dooms_its_transaction(site, client):
    db = await site.start()
    with pytest.raises(TransactionAborted, match="after its block"):
        async with client.transaction():
            kept = await in_block(db, lambda run: (run(add(1)), run)[1])
            with pytest.raises(TransactionEnded):
                await greenlet_spawn(kept, add(1))
    async with client.transaction():
        await execute(db, add(1, "b"))
        # Its old connection now serves this transaction, which is not disturbed.
        with pytest.raises(TransactionEnded):
            await greenlet_spawn(kept, add(1))
    await site.audit(a=0, b=1)


@three_drivers
async def test_parallel_blocks_on_one_branch_take_turns(site, client):
    db = await site.start()
    undone = "savepoint s", add(100), "rollback to savepoint s"
    async with client.transaction():
        await asyncio.gather(
            *(execute(db, add(1), *undone, add(1)) for _ in range(4)),
            *(client.call("db", "add", amount=1) for _ in range(4)),
        )
    await site.audit(a=12)


@only_asyncpg
async def test_blocks_nest_and_their_tasks_take_turns(site, client):
    db = await site.start()
    async with client.transaction(), db.connection() as connection:
        await asyncio.gather(*(execute(db, add(1)) for _ in range(3)))
        with contextlib.suppress(KeyError):
            async with connection.transaction():
                await asyncio.gather(*(execute(db, add(100)) for _ in range(3)))
                raise KeyError
        async with client.transaction(read_only=True):
            assert await execute(db, "select n from numbers where k = 'a'") == [(3,)]
        await connection.execute(add(1))
    await site.audit(a=4)


@only_asyncpg
async def test_a_savepoint_takes_the_keywords_of_a_nested_asyncpg_transaction(site, client):
    db = await site.start(isolation="serializable")
    async with client.transaction(), db.connection() as connection:
        async with connection.transaction(isolation="serializable", readonly=False):
            await connection.execute(add(1))
            assert [n async for (n,) in connection.cursor("select sum(n) from numbers")] == [1]
        with pytest.raises(asyncpg.InterfaceError, match="different isolation level"):
            await connection.transaction(isolation="read_committed").start()
        with pytest.raises(ValueError, match="isolation must be"):
            connection.transaction(isolation="strict")
    await site.audit(a=1)


@only_asyncpg
async def test_a_connection_is_refused_to_a_task_outside_its_transaction(site, client):
    db = await site.start()
    with pytest.raises(TransactionNotAllowed, match="outside that transaction"):
        async with client.transaction(), db.connection() as connection:
            outside = asyncio.create_task(connection.execute(add(1)), context=contextvars.Context())
            await asyncio.gather(outside, return_exceptions=True)
    await site.audit(a=0)


@only_asyncpg
async def test_two_statements_at_once_on_one_connection_abort(site, client):
    db = await site.start()
    with pytest.raises(TransactionNotAllowed, match="at once"):
        async with client.transaction(), db.connection() as connection:
            both = connection.execute(add(1)), connection.execute(add(1, "b"))
            await asyncio.gather(*both, return_exceptions=True)
    await site.audit(a=0, b=0)


@only_asyncpg
async def test_a_savepoint_never_undoes_the_work_of_a_parallel_task(site, client):
    db = await site.start()
    is_inside = asyncio.Event()

    async def bystander(connection):
        await is_inside.wait()
        await connection.execute(add(1))

    with pytest.raises(TransactionAborted, match="parallel task"):
        async with client.transaction(), db.connection() as connection:
            task = asyncio.create_task(bystander(connection))
            with contextlib.suppress(Exception):
                async with connection.transaction():
                    is_inside.set()
                    await task
                    raise KeyError
    await site.audit(a=0)


@only_asyncpg
async def test_a_block_that_waits_for_a_call_to_its_own_participant_is_told_why(site, client):
    db = await site.start(lock_acquire_timeout=0.05)
    with pytest.raises(TransactionAborted, match="Another block of this transaction"):
        async with client.transaction(), db.connection():
            await client.call("db", "add", amount=1)


@only_asyncpg
async def test_a_statement_that_outlives_its_block_aborts(site, client):
    db = await site.start()
    with pytest.raises(TransactionAborted) as raised:
        async with client.transaction(), db.connection() as connection:
            await connection.execute(add(1))
            late = asyncio.create_task(connection.execute("select pg_sleep(600)"))
            await asyncio.sleep(0)
    assert raised.value.reason is AbortReason.ORPHAN_CALL
    await asyncio.gather(late, return_exceptions=True)
    await site.audit(a=0)


@pytest.mark.parametrize("driver", ["Postgres", "asyncmy"])
async def test_cancellation_at_any_await_commits_everywhere_or_nowhere(site, world, client):
    db = await site.start(pool_size=2)
    await world.start(world.counter("state"))

    async def transfer():
        async with client.transaction():
            await execute(db, add(1), add(1, "b"))
            await client.call("state", "add", amount=1)

    for awaits in itertools.count():
        stepped = CancelledAt(transfer(), awaits)
        await asyncio.wait([task := asyncio.ensure_future(stepped)])
        await world.settled()
        total = await client.call("state", "get")
        await site.audit(a=total, b=total)
        if not task.cancelled():
            task.result()
            break
    assert awaits >= 3 and total >= 1
    await until(lambda: not db._open.branches)


class CancelledAt:
    """Runs a coroutine, and cancels its task when it has suspended this many times."""

    def __init__(self, coroutine, awaits):
        self._coroutine, self._awaits = coroutine, awaits

    def __await__(self):
        step, value = self._coroutine.send, None
        for count in itertools.count():
            try:
                future = step(value)
            except StopIteration:
                return
            if count == self._awaits:
                asyncio.current_task().cancel()
            try:
                step, value = self._coroutine.send, (yield future)
            except BaseException as error:
                step, value = self._coroutine.throw, error


@only_asyncpg
async def test_a_swallowed_timeout_aborts(site, client):
    db = await site.start()
    with pytest.raises(TransactionAborted, match="caught outside a savepoint"):
        async with client.transaction(), db.connection() as connection:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(connection.execute(f"{add(1)}; select pg_sleep(600)"), 0.02)
    await site.audit(a=0)


@pytest.mark.parametrize("driver", ["Postgres", "psycopg", "pymysql"])
async def test_a_thread_that_outlives_its_branch_holds_no_lock_and_writes_nothing(
    site, world, client
):
    participant = site.participant(pool_size=2)
    db, has_written, may_go_on, errors = participant.resource, *events(2), []

    @participant.method
    def dawdle() -> None:
        with db.connection() as connection:
            run = connection.execute if site.driver == "Postgres" else connection.exec_driver_sql
            run(add(1))
            has_written.set()
            may_go_on.wait(60)
            try:
                run(add(1, "b"))
            except TransactionError as error:
                errors.append(error)

    await world.start(participant)
    try:
        with pytest.raises(KeyError):
            async with client.transaction():
                call = asyncio.ensure_future(client.call("db", "dawdle"))
                await until(has_written.is_set)
                raise KeyError
        await asyncio.gather(call, return_exceptions=True)
        await site.audit(a=0)
        await client.call("db", "add", amount=5)
    finally:
        may_go_on.set()
    await until(lambda: errors)
    await site.audit(a=5, b=0)
    # Its place in the pool has come back.
    async with client.transaction():
        await execute(db, add(1))
        async with client.transaction(option=TransactionOption.CREATE):
            await execute(db, add(1, "b"))


def events(count):
    return [threading.Event() for _ in range(count)]


@pytest.mark.parametrize("driver", ["Postgres", "psycopg"])
async def test_what_postgres_cannot_prepare_aborts_for_good_with_the_reason(site, client):
    site.database.query("create table late (i int unique deferrable initially deferred)")
    db = await site.start()
    for statement, reason in [
        ("insert into late values (1), (1)", "duplicate key"),
        ("notify news", "cannot use NOTIFY"),
        ("select pg_notify('news', '')", "cannot use NOTIFY"),
        ("create temporary table scratch (i int)", "temporary"),
    ]:
        with pytest.raises(TransactionAborted, match=reason) as raised:
            async with client.transaction():
                await execute(db, statement)
        assert not raised.value.retryable
    await site.audit(a=0)


@only_asyncpg
async def test_a_hidden_write_to_a_foreign_table_is_not_taken_for_a_read(site, client):
    server = site.database.server
    site.database.query(
        "create extension postgres_fdw",
        "create server near foreign data wrapper postgres_fdw options "
        f"(host '127.0.0.1', port '{server.port}', dbname '{site.database.name}')",
        f"create user mapping for current_user server near "
        f"options (user 'postgres', password '{server.password}')",
        "create foreign table far (k text, n int) server near options (table_name 'numbers')",
    )
    db = await site.start()
    with pytest.raises(TransactionAborted, match="foreign tables"):
        async with client.transaction():
            await execute(db, "with u as (update far set n = 1 returning n) select * from u")
    await site.audit(a=0)


@only_asyncpg
async def test_a_changed_role_or_search_path_reaches_neither_txcoord_nor_the_next_branch(
    site, client
):
    role = f"tenant_{site.database.name}"
    site.database.query(f"create role {role}", f"grant all on numbers to {role}")
    db = await site.start(pool_size=1)
    async with client.transaction():
        await execute(db, f"set role {role}", add(1), "set search_path = pg_catalog")
    async with client.transaction():
        assert await execute(db, add(1), "select current_user::text") == [("postgres",)]
    await site.audit(a=2)


@both_servers
async def test_sql_words_in_the_users_text_are_only_text(site, world, client):
    name = "db'; drop table numbers; -- 100% \\ é"
    db = await site.start(name)
    async with client.transaction():
        await execute(db, "insert into numbers values ('; commit', 7) -- ; commit")
    await world.stop(site.last)
    await site.start(name)
    assert site.value("; commit") == 7
