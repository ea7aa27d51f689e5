"""Partitions' names wherever names go, and what another count meets."""

import asyncio
from typing import Protocol

import aiohttp
import prometheus_client
import pytest

from participant_sdk import (
    Call,
    Command,
    InvalidRequest,
    Participant,
    Partitions,
    PermissionDenied,
    StateStore,
    TransactionOption,
    UnknownParticipant,
    sync,
)
from participant_sdk.sql import Postgres
from tests.integration.operating.console import cli
from tests.support.waiting import until

BANKS = Partitions("bank", 2)
HERE, THERE = (next(k for k in "abcdefgh" if BANKS.index(k) == n) for n in range(2))


class Counter(Protocol):
    async def add(self, amount: int, key: str) -> int: ...

    async def get(self, key: str) -> int: ...


@pytest.mark.parametrize("count", [0, -1, 1025, 2.0, True, "8"])
def test_a_count_is_a_small_whole_number(count):
    with pytest.raises(InvalidRequest, match="from 1 to 1,024"):
        Partitions("bank", count)


@pytest.mark.parametrize("key", [17, b"ida", None, "\ud800"])
def test_a_key_is_text(key):
    with pytest.raises(InvalidRequest, match="key"):
        BANKS.of(key)


def test_a_name_leaves_room_for_the_count():
    with pytest.raises(InvalidRequest, match="256 bytes"):
        Partitions("b" * 250, 8)


async def test_a_proxy_sends_each_form_of_call_to_its_keys_partition(world, client):
    await world.start(*map(world.counter, BANKS.names))
    banks = client.proxy(Counter, BANKS)
    adds = [Call.of(banks.of(key).add, 1, key) for key in (HERE, THERE)]
    assert await client.transact(adds) == [1, 1]
    async with client.transaction() as transaction:
        assert await banks.of(HERE).add(10, HERE) == 11
        transaction.enqueue(adds[1])

    async def has_arrived():
        return await banks.of(THERE).get(THERE) == 2

    await until(has_arrived)
    assert [await bank.get(HERE) for bank in banks.all] == [11, 0]

    def blocking():
        with sync.Client(world.address) as other:
            return other.proxy(Counter, BANKS).of(HERE).get(HERE)

    assert await asyncio.to_thread(blocking) == 11


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("bank/1-of-4", "has 2 partitions, not 4"), ("bank", "has 2 partitions, and is no single")],
)
async def test_another_count_is_refused_on_both_sides(world, client, name, complaint):
    await world.start(*map(world.counter, BANKS.names))

    async def expect_refusals():
        call = Call(name, "get")
        for attempt in (client.send, lambda c: client.transact([c]), in_a_block):
            with pytest.raises(UnknownParticipant, match=complaint):
                await attempt(call)

    async def in_a_block(call):
        async with client.transaction():
            await client.send(call)

    await expect_refusals()
    await world.start_daemon()
    stray = await world.start(world.counter(name, StateStore(world.folder / "new")), attached=False)
    await until(lambda: name in world.core.participants.records)
    assert not stray.is_attached
    await world.stop(stray)
    assert f'quarantined: "bank" {complaint}' in (await cli(world, "participants")).output
    await expect_refusals()


async def test_partitions_do_not_start_empty_beside_the_participant_of_their_name(world, client):
    await world.start(world.counter("bank", StateStore(world.folder / "old")))
    stray = await world.start(world.counter(BANKS.names[0]), attached=False)
    assert not stray.is_attached
    await world.stop(stray)
    with pytest.raises(UnknownParticipant, match="has no partitions, not 2"):
        await client.call(BANKS.names[0], "get")


async def test_operators_see_and_name_a_partition(world, client):
    first, _ = await world.start(*map(world.counter, BANKS.names))
    await client.call(first.name, "set", value=1)
    assert (world.folder / "bank/0-of-2/state.sqlite").exists()
    assert 'participant="bank/0-of-2"' in prometheus_client.generate_latest().decode()
    async with aiohttp.request("GET", f"http://{world.daemon.http_address}/overview.json") as page:
        assert '"bank/0-of-2"' in await page.text()
    await world.settled()
    await world.stop(first)
    await until(lambda: not world.core.participants.records[first.name].attachments)
    assert (await cli(world, "list", "--participant", first.name)).exit_code == 0
    assert (await cli(world, "participants", "retire", first.name, "--yes")).exit_code == 0


async def test_partitions_can_be_sql_resources_on_one_database(postgres, world, client):
    postgres.query("create table seen (name text)")
    databases = {name: Postgres(postgres.url) for name in BANKS.names}
    await world.start(*(world.participant(*each) for each in databases.items()))
    async with client.transaction():
        for name, database in databases.items():
            async with database.connection() as connection:
                await connection.execute("insert into seen values ($1)", name)
    assert postgres.query("select name from seen order by 1") == [(n,) for n in BANKS.names]


async def test_one_token_serves_and_reaches_all_partitions_of_its_name(secured):
    token = await secured.token("bank", "participant", ["audit"])
    secured.tokens |= dict.fromkeys(BANKS.names, token)
    first, second = map(secured.counter, BANKS.names)

    @first.method(TransactionOption.JOIN)
    async def pass_on() -> int:
        return await first.client.call(second.name, "add", amount=1)

    await secured.start(first, second, await secured.counter_of("banker"))
    web = await secured.client_of("web", ["bank"])
    async with web.transaction():
        assert await web.call(first.name, "pass_on") == 1
    async with web.transaction() as transaction, second.join(*transaction.headers().values()):
        await second.numbers["k"].delete()
    async with first.client.transaction():
        await first.numbers["k"].delete()
        await second.numbers["k"].delete()
    step = Command(second.name, "add", {"amount": 1}, compensate=None)
    assert await (await web.start_saga([step])).result() == [1]
    with pytest.raises(PermissionDenied):
        await web.call("banker", "get")


async def test_a_partitions_own_token_serves_and_reaches_no_other(secured):
    await secured.start(await secured.counter_of(BANKS.names[0]))
    for name in (BANKS.names[1], "bank"):
        other = Participant(name, address=secured.address, token=secured.tokens[BANKS.names[0]])
        with pytest.raises(PermissionDenied):
            await secured.start(other)
    web = await secured.client_of("web", [BANKS.names[0]])
    assert await web.call(BANKS.names[0], "get") == 0
    with pytest.raises(PermissionDenied):
        await web.call(BANKS.names[1], "get")
