"""`keys` in a transaction is part of it."""

import asyncio
import contextvars
from collections import Counter
from functools import partial
from random import Random
from unittest.mock import AsyncMock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from participant_sdk import AbortReason, Call, TransactionAborted
from participant_sdk.state._listings import Listings
from tests.integration.properties.test_early_release import Run, Script
from tests.support.waiting import until


class Bank:
    def __init__(self, participant, client):
        self.participant, self.client, self.numbers = participant, client, participant.numbers

    def create(self, key):
        return self.numbers[key].update(lambda _: None)

    def delete(self, key):
        return self.numbers[key].delete()

    def aside(self, function, *arguments, **options):
        """Runs it in a transaction of its own."""

        async def run():
            return await self.client.run(partial(function, *arguments), attempts=1, **options)

        return asyncio.create_task(run(), context=contextvars.Context())

    async def has_waiters(self, count=1):
        await until(lambda: len(self.participant.resource._open.locks.waits) == count)


@pytest.fixture
async def bank(world, client):
    bank = Bank(await world.start(world.counter("a")), client)
    await client.transact([Call("a", "add", {"amount": 250, "key": key}) for key in "bdfh"])
    # A lister that has to wait for a key's creator reads that key, and so locks it.
    await until(lambda: not bank.participant.resource._open.prepared)
    return bank


async def test_a_listing_has_its_transactions_own_writes_in_every_page(bank, client):
    async with client.transaction():
        for key in "bd":
            await bank.delete(key)
        for key in "agz":
            await bank.create(key)
        await bank.delete("z")
        assert await bank.numbers.keys() == ["a", "f", "g", "h"]
        assert await bank.numbers.keys(limit=2) == ["a", "f"]
        assert await bank.numbers.keys(after="f", limit=2) == ["g", "h"]
        assert await bank.numbers.keys(after="h", limit=2) == []
        assert await bank.numbers.keys("g") == ["g"]
        assert await bank.numbers.keys("g", after="h") == []


async def test_a_sum_over_a_listing_is_whole_while_a_transfer_creates_a_key(bank, client):
    async def total():
        return sum([(await bank.numbers[key].read()).value for key in await bank.numbers.keys()])

    async with client.transaction():
        await client.call("a", "add", key="b", amount=-1)
        await client.call("a", "add", key="new", amount=1)
        summing = bank.aside(total)
        await bank.has_waiters()
    assert await summing == 1000


@pytest.mark.parametrize(("change", "key"), [("create", "c"), ("create", "z"), ("delete", "d")])
async def test_no_key_comes_or_goes_until_the_lister_ends(bank, client, change, key):
    async with client.transaction():
        listed = await bank.numbers.keys()
        changing = bank.aside(getattr(bank, change), key)
        await bank.has_waiters()
        assert await bank.numbers.keys() == listed
    await changing
    assert set(await bank.numbers.keys()) ^ set(listed) == {key}


async def test_a_listing_holds_up_only_what_would_change_it(bank, client):
    async with client.transaction():
        assert await bank.numbers.keys(limit=2) == ["b", "d"]
        assert await bank.numbers.keys("x") == []
        await bank.aside(bank.create, "b")
        await bank.aside(bank.delete, "c")
        await bank.aside(bank.create, "e")
        await bank.aside(bank.create, "y")
        assert await bank.aside(bank.numbers.keys) == list("bdefhy")


async def test_neither_a_creator_nor_an_update_holds_up_other_work(bank, client):
    async with client.transaction():
        await bank.create("x")
        await bank.create("b")
        await bank.aside(bank.create, "y")
        assert await bank.aside(bank.numbers.keys, "b") == ["b"]


async def test_a_later_lister_waits_behind_a_writer_that_is_held_up(bank, client):
    async with client.transaction():
        await bank.numbers.keys()
        creating = bank.aside(bank.create, "c")
        await bank.has_waiters()
        listing = bank.aside(bank.numbers.keys)
        await bank.has_waiters(2)
    await creating
    assert await listing == list("bcdfh")


async def test_parallel_updates_that_wait_for_a_lister_all_count(bank, client):
    calls = [partial(client.call, "a", "add", key="new", amount=1)] * 3
    async with client.transaction():
        await bank.numbers.keys()
        adding = bank.aside(lambda: asyncio.gather(*(call() for call in calls)))
        await until(lambda: len(bank.participant.resource._open._held_up) == 3)
    assert sorted(await adding) == [1, 2, 3]


async def test_two_that_list_and_then_create_cannot_both_commit(bank):
    both_listed = asyncio.Barrier(2)

    async def take_the_last_seat(key):
        assert len(await bank.numbers.keys()) == 4
        await both_listed.wait()
        await bank.create(key)

    tasks = [bank.aside(take_the_last_seat, key) for key in "xy"]
    [error] = filter(None, await asyncio.gather(*tasks, return_exceptions=True))
    assert isinstance(error, TransactionAborted) and error.reason is AbortReason.DEADLOCK
    assert len(await bank.numbers.keys()) == 5


async def test_exclusive_listers_take_turns(bank):
    async def add_next():
        await bank.create(f"n{len(await bank.numbers.keys('n'))}")

    await asyncio.gather(*(bank.aside(add_next, exclusive=True) for _ in range(5)))
    assert await bank.numbers.keys("n") == [f"n{number}" for number in range(5)]


async def test_a_prepared_lister_keeps_its_range_through_a_restart():
    script = Script(0, Counter())
    script.storage.keys = AsyncMock(return_value=[])
    lister, creator = Run(1, Random(0)), Run(2, Random(0))
    lister.exclusive = False
    await script.store.keys(lister, "s/a", "s/b", 10)
    script.store.peek(lister, "s/other", True)
    script.store.write("t1", "s/other", "1")
    await script.store.prepare("t1")
    await script.restart()
    store = script.store
    await store.pass_listers(creator, "s/c", "", deletes=False)
    creating = asyncio.create_task(store.pass_listers(creator, "s/a1", "", deletes=False))
    await until(lambda: store.locks.waits)
    assert store.locks._describe("t2", *store.locks.waits["t2"]).blockers == ["t1"]
    await store.commit(["t1"])
    await creating
    await store.close()


@pytest.mark.parametrize(
    ("stored", "written", "page"),
    [("", {"b": "1", "d": "1", "f": "1"}, "bd"), ("bdfh", {"b": ""}, "df")],
)
@pytest.mark.parametrize("is_own", [False, True])
async def test_a_full_page_ends_its_range_before_its_keys_are_stored(stored, written, page, is_own):
    script = Script(0, Counter())
    store, writer = script.store, Run(1, Random(0))
    lister = writer if is_own else Run(2, Random(0))
    lister.exclusive = lister.may_follow = False
    script.storage.keys = AsyncMock(
        side_effect=lambda _, limit: [f"s/{key}" for key in stored][:limit]
    )
    for key, value in written.items():
        store.peek(writer, f"s/{key}", True)
        store.write("t1", f"s/{key}", value)
    if not is_own:
        await store.prepare("t1")
    listing = asyncio.create_task(store.keys(lister, "s/", "s0", 2))
    if not is_own:
        await until(lambda: store.locks.waits)
        await store.commit(["t1"])
    assert await listing == [f"s/{key}" for key in page]
    assert store.listings.other_lister("t3", "s/c") == lister.transaction_id
    assert not store.listings.other_lister("t3", f"s/{page[-1]}1")
    await store.close()


@given(st.lists(st.lists(st.sampled_from("abcdefg"), min_size=2, max_size=2, unique=True)))
def test_merged_ranges_cover_exactly_what_was_listed(pairs):
    listings, ranges = Listings(), [sorted(pair) for pair in pairs]
    for start, end in ranges:
        listings.add("lister", start, end)
    for key in "abcdefg":
        is_listed = any(start <= key < end for start, end in ranges)
        assert (listings.other_lister("writer", key) == "lister") == is_listed


def test_ranges_are_bounded_and_still_cover_all():
    listings = Listings()
    for number in range(3000):
        listings.add("lister", f"{number:04}a", f"{number:04}b")
    assert len(listings.bounds["lister"]) <= 2048
    assert all(listings.other_lister("writer", f"{number:04}a") for number in range(3000))
