import contextlib
import dataclasses
import sqlite3
from dataclasses import dataclass, field

import pytest

from participant_sdk import (
    Call,
    InvalidRequest,
    ResourceUnusable,
    StateMismatch,
    StateStore,
    TransactionAborted,
    TransactionRequired,
)
from tests.support.waiting import until


@dataclass
class Account:
    balance: int = 0
    tags: list[str] = field(default_factory=list)


def deposit(account):
    account.balance += 10


@pytest.fixture
def open_state(world):
    """Starts the participant "bank" anew, with `kind` as its state."""
    running = []

    async def open_state(kind=Account, **settings):
        if running:
            await world.settled()
            await world.stop(running.pop())
        store = StateStore(world.folder / "bank", **settings)
        running.append(await world.start(world.participant("bank", store)))
        return store.state("accounts", kind)

    return open_state


async def test_state_is_durable_and_a_deleted_key_reads_as_new(client, open_state):
    accounts = await open_state()
    async with client.transaction():
        await accounts["ida"].update(deposit)
        await accounts["x\"/'é😀"].update(deposit)
    accounts = await open_state()
    async with client.transaction():
        assert await accounts["x\"/'é😀"].read() == Account(10)
        await accounts["ida"].delete()
        assert await accounts["ida"].read() == Account()
    accounts = await open_state()
    assert await accounts.keys() == ["x\"/'é😀"]


async def test_changes_outside_update_never_reach_the_store(client, open_state):
    accounts = await open_state()
    async with client.transaction():
        leaked = await accounts["ida"].update(lambda account: account)
        leaked.tags.append("leaked")
        await accounts["ida"].read(deposit)
    async with client.transaction():
        assert await accounts["ida"].read() == Account()


async def wrong_kind_of_function(account):
    deposit(account)


def half_done(account):
    deposit(account)
    raise KeyError("halfway")


@pytest.mark.parametrize(
    ("function", "kind", "text"),
    [
        (wrong_kind_of_function, InvalidRequest, "async def"),
        (half_done, KeyError, "halfway"),
        (lambda a: setattr(a, "balance", "ten"), StateMismatch, "Expected `int`"),
        (lambda a: dataclasses.replace(a, balance=10), InvalidRequest, "in place"),
        (lambda a: a.tags.append("x" * (1 << 20)), InvalidRequest, "1 MiB"),
    ],
)
async def test_a_bad_update_dooms_the_transaction(client, open_state, function, kind, text):
    accounts = await open_state()
    with pytest.raises(TransactionAborted):
        async with client.transaction():
            await accounts["other"].update(deposit)
            with pytest.raises(kind, match=text):
                await accounts["ida"].update(function)
    assert await accounts.keys() == []


async def test_an_update_that_is_never_awaited_stops_the_commit(client, open_state):
    accounts = await open_state()
    with pytest.raises(TransactionAborted, match="never awaited"):
        async with client.transaction():
            await accounts["ida"].update(deposit)
            accounts["xiao"].update(deposit).close()
    assert await accounts.keys() == []


async def test_state_needs_a_transaction(open_state):
    accounts = await open_state()
    with pytest.raises(TransactionRequired):
        await accounts["ida"].read()


def test_classes_that_cannot_be_state_are_refused(tmp_path):
    store = StateStore(tmp_path)
    frozen = dataclasses.make_dataclass("Frozen", [("n", int, 0)], frozen=True)
    required = dataclasses.make_dataclass("Required", [("n", int)])
    for kind, text in ((frozen, "frozen"), (required, "no arguments"), (int, "not int")):
        with pytest.raises(TypeError, match=text):
            store.state("s", kind)


async def test_a_field_added_with_a_default_reads_old_values(client, open_state):
    accounts = await open_state()
    async with client.transaction():
        await accounts["ida"].update(deposit)
    newer = dataclasses.make_dataclass("Newer", [("currency", str, "EUR")], bases=(Account,))
    accounts = await open_state(newer)
    async with client.transaction():
        assert await accounts["ida"].read() == newer(10, [], "EUR")


@pytest.mark.parametrize(
    ("changed", "text"), [(("cents", int, 0), "field `balance`"), (("balance", str, ""), "`str`")]
)
async def test_a_value_that_no_longer_fits_is_an_error_not_a_reset(
    client, open_state, changed, text
):
    accounts = await open_state()
    async with client.transaction():
        await accounts["ida"].update(deposit)
    tags = ("tags", list[str], field(default_factory=list))
    accounts = await open_state(dataclasses.make_dataclass("Account", [changed, tags]))
    with pytest.raises(StateMismatch, match=f"accounts/ida.*{text}"):
        async with client.transaction():
            await accounts["ida"].update(lambda account: None)
    accounts = await open_state()
    async with client.transaction():
        assert await accounts["ida"].read() == Account(10)


async def test_committed_keys_are_listed_by_prefix_in_pages(client, open_state):
    accounts = await open_state()
    neighbour = accounts._opened.__self__.state("accounts2", Account)
    async with client.transaction():
        for key in ("a", "a b", "a%", "a1", "aé", "b"):
            await accounts[key].update(deposit)
        await neighbour["a2"].update(deposit)
    assert await accounts.keys("a", limit=2) == ["a", "a b"]
    assert await accounts.keys("a", after="a", limit=2) == ["a b", "a%"]
    assert await accounts.keys("a", after="a%") == ["a1", "aé"]
    assert await accounts.keys("a%") == ["a%"]
    assert await accounts.keys(after="aé") == ["b"]


async def test_a_store_can_be_larger_than_its_cache(client, open_state):
    accounts = await open_state(cache_bytes=2000)
    for _ in range(3):
        async with client.transaction():
            for key in range(100):
                await accounts[str(key)].update(deposit)
    async with client.transaction():
        assert {(await accounts[str(key)].read()).balance for key in range(100)} == {30}
    cache = accounts._opened().cache
    assert len(cache._young) + len(cache._old) < 20


async def test_a_read_only_transaction_writes_nothing_anywhere(world, client):
    counters = await world.start(world.counter("a"), world.counter("b"))
    await client.transact([Call(name, "set", {"value": 1}) for name in "ab"])
    await world.settled()
    for counter in counters:
        store = counter.resource._open
        await until(lambda store=store: not store.applied)
        await store.journal.settled()
    databases = [
        world.daemon.engine.log._database,
        *(c.resource._storage._database for c in counters),
    ]
    before = [database.total_changes for database in databases]
    for read_only in (True, False):
        async with client.transaction(read_only=read_only):
            assert [await client.call(name, "get") for name in "ab"] == [1, 1]
        await client.transact([Call(name, "get") for name in "ab"], read_only=read_only)
    await world.settled()
    assert [database.total_changes for database in databases] == before
    await client.transact([Call(name, "set", {"value": 2}) for name in "ab"])
    assert all(d.total_changes > count for d, count in zip(databases, before, strict=True))


async def test_a_second_owner_is_refused_and_the_first_goes_on(world, client):
    await world.start(world.counter("a"))
    with pytest.raises(ResourceUnusable, match="already in use"):
        await world.start(world.counter("a"))
    await client.call("a", "set", value=1)
    assert await client.call("a", "get") == 1


async def test_a_newer_format_is_refused_untouched(world):
    await world.stop(await world.start(world.counter("a")))
    path = world.folder / "a" / "state.sqlite"
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("pragma user_version = 99")
    before = path.read_bytes()
    with pytest.raises(ResourceUnusable, match="format 99"):
        await world.start(world.counter("a"))
    assert path.read_bytes() == before
