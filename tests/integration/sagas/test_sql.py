import asyncio

import pytest

from participant_sdk import Command, SagaCompensated, TransactionOption
from participant_sdk.sql import Postgres
from tests.support.waiting import until


@pytest.fixture
async def orders(postgres, world, client):
    db = Postgres(postgres.url)
    orders = world.participant("orders", db)

    @orders.method(TransactionOption.CREATE_OR_JOIN)
    async def run(sql: str) -> int | None:
        async with db.connection() as connection:
            return await connection.fetchval(sql)

    @orders.method
    async def undo(sql: str) -> None:
        await run("delete from orders")

    await world.start(orders)
    await client.call("orders", "run", sql="create table orders (id int check (id > 0))")
    return orders


def step(sql):
    return Command("orders", "run", {"sql": sql}, compensate="undo")


async def test_steps_on_postgresql_commit_and_are_compensated(orders, client):
    steps = [step("insert into orders values (1)"), step("insert into orders values (-1)")]
    with pytest.raises(SagaCompensated, match="CheckViolation"):
        await (await client.start_saga(steps)).result()
    assert await client.call("orders", "run", sql="select count(*) from orders") == 0


async def test_a_step_waits_until_the_last_ones_rows_are_visible(world, orders, client):
    commit, held, release = orders.resource.commit, asyncio.Event(), asyncio.Event()

    async def commit_late(transaction_ids):
        held.set()
        await release.wait()
        return await commit(transaction_ids)

    orders.resource.commit = commit_late
    steps = [step("insert into orders values (1)"), step("select count(*) from orders")]
    saga = await client.start_saga(steps)
    await held.wait()
    await world.start_daemon()
    await until(lambda: world.core.participants.attachments)
    # A whole transaction later, the second step has still not run.
    await client.call("orders", "run", sql="select 1")
    assert (await saga.report()).results == [None]
    release.set()
    assert await saga.result() == [None, 1]
