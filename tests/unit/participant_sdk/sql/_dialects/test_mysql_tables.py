"""A write that MariaDB cannot roll back is never reported as "nothing changed"."""

import asyncio
import contextlib

import pytest
import sqlalchemy as sa

from participant_sdk import Call, TransactionAborted, TransactionOption
from tests.support.sql import ON_MARIADB, add, execute, in_block
from tests.support.waiting import until

pytestmark = pytest.mark.parametrize("driver", ON_MARIADB)


@pytest.fixture(autouse=True)
def old_table(site):
    site.database.query(
        "create table old (i int) engine=MyISAM",
        "create table watched (i int)",
        "create trigger audit after insert on watched for each row insert into old values (1)",
        "create view disguised as select * from old",
        "create procedure note() insert into old values (1)",
    )


def heuristics(world):
    return {heuristic.transaction_id for heuristic in world.core.confirmations.heuristics}


async def test_a_hidden_write_is_known_by_the_end_of_its_block(site, world, client):
    db = await site.start()
    for statement in (
        "insert into watched values (1)",
        "insert into disguised values (1)",
        "call note()",
        "execute immediate 'insert into old values (1)'",
        "update numbers join old set i = i + 1",
    ):
        with pytest.raises(TransactionAborted, match="Look at old") as raised:
            async with client.transaction() as transaction:
                await execute(db, add(1), statement)
        assert raised.value.external and not raised.value.retryable
        await until(lambda: transaction.id in heuristics(world))
    await site.audit(a=0)


async def test_a_remote_caller_is_told_even_if_the_block_fails_by_itself(site, world, client):
    participant = site.participant()

    @participant.method(TransactionOption.CREATE_OR_JOIN)
    async def fail() -> None:
        await execute(participant.resource, "call note()", "insert into numbers values ('a', 0)")

    await world.start(participant)
    with pytest.raises(TransactionAborted, match="cannot roll back") as raised:
        await client.transact([Call("db", "fail")])
    assert raised.value.external
    await until(lambda: heuristics(world))


async def test_a_deadlocks_victim_is_not_run_again_after_a_hidden_write(site, world, client):
    db = await site.start()
    rival = site.database.server.connect(site.database.name)
    with contextlib.closing(rival):
        # The server sacrifices the transaction that has done less, if neither can roll back.
        for statement in ("begin", "call note()", *[add(1, "b"), add(1, "c")] * 9):
            rival.query(statement)

        def body(run):
            run("savepoint s")
            run("call note()")
            run(add(1))
            try:
                run(add(1, "b"))
            finally:
                run("rollback to savepoint s")

        running = asyncio.ensure_future(client.run(lambda: in_block(db, body)))
        waiting = "select 1 from information_schema.processlist where info like '%k = _b_'"
        await until(lambda: site.database.query(waiting))
        await asyncio.to_thread(rival.query, add(1))
    with pytest.raises(TransactionAborted, match="cannot roll back"):
        await running
    assert site.database.value("select count(*) from old") == 2


async def test_beside_a_temporary_table_it_shows_at_the_abort(site, world, client):
    db = await site.start()
    statements = "create temporary table scratch (i int)", "call note()"
    async with client.transaction():
        await execute(db, *statements)
    async with client.transaction() as aborted:
        await execute(db, *statements)
        aborted.abort()
    await until(lambda: heuristics(world) == {aborted.id})


@pytest.mark.parametrize("ending", ["commit", "rollback"])
async def test_the_applications_own_connection_is_looked_at_when_it_ends(site, client, ending):
    engine = (await site.start()).engine

    def work(connection):
        connection.exec_driver_sql("update numbers set n = 1")
        connection.exec_driver_sql("insert into watched values (row_count())")
        assert connection.exec_driver_sql("select i from watched").scalar() == 3
        getattr(connection, ending)()

    def in_thread():
        with engine.connect() as connection:
            work(connection)

    with pytest.raises(TransactionAborted, match="cannot roll back"):
        async with client.transaction():
            if isinstance(engine, sa.Engine):
                await asyncio.to_thread(in_thread)
            else:
                async with engine.connect() as connection:
                    await connection.run_sync(work)
    await site.audit(a=0)


@pytest.mark.parametrize("mode", ["", "ORACLE"])
async def test_looking_for_a_hidden_write_takes_one_round_trip(site, client, mode):
    db = await site.start()
    asked = "show session status like 'Questions'"
    with pytest.raises(TransactionAborted, match="Look at old"):
        async with client.transaction() as transaction:
            [(_, before)] = await execute(db, f"set sql_mode = '{mode}'", add(1), asked)
            # Not in a block, whose own savepoint would be counted too.
            [(_, after)] = await db._open.branches[transaction.id].connection.rows(asked)
            await execute(db, "execute immediate 'insert into old values (1)'")
    assert int(after) - int(before) == 2
