"""One participant fails for a long time, and nothing grows with that time."""

import asyncio
import logging

import aiohttp
import pytest
from structlog.testing import capture_logs

from coordinator.runtime import epoch
from participant_sdk import Call, Overloaded
from tests.support.waiting import until


def fail_commits(participant):
    """Returns the list of its attempts. Clearing `is_failing` on the resource repairs it."""
    resource, commit, attempts = participant.resource, participant.resource.commit, []
    resource.is_failing = True

    async def failing(transaction_ids):
        if not resource.is_failing:
            return await commit(transaction_ids)
        attempts.append(transaction_ids)
        raise OSError("the store is down")

    resource.commit = failing
    return attempts


async def test_a_thousand_commits_wait_on_one_participant_and_others_proceed(
    world, client, pair, caplog
):
    caplog.set_level(logging.INFO, "participant_sdk")
    with capture_logs() as lines:
        await world.start_daemon(max_open_per_participant=1000, confirmation_retry_limit=1)
        attempts, engine = fail_commits(pair.b), world.daemon.engine
        for start in range(0, 1000, 250):
            keys = map(str, range(start, start + 250))
            await asyncio.gather(*(client.transact(pair.adds(key), timeout=60) for key in keys))
        await until(lambda: engine.gauges().stuck == 1000)
        with pytest.raises(Overloaded):
            await client.transact(pair.adds())
        assert await client.transact([Call("a", "add", {"amount": 1, "key": "other"})]) == [1]
        assert len(asyncio.all_tasks()) < 100
    # Far fewer than one for each transaction.
    assert len(attempts) < 250
    assert len(lines) + len(caplog.records) < 100
    pair.b.resource.is_failing = False
    await pair.audit(1, "999")


async def test_long_load_levels_off_while_one_transaction_is_stuck(
    world, client, pair, monkeypatch
):
    monkeypatch.setattr(epoch, "PRUNE_INTERVAL_S", 0.02)
    await world.start_daemon(retention_s=0.001, confirmation_retry_delay_s=0.2)
    stuck = await world.start(world.counter("stuck"))
    fail_commits(stuck)
    await client.transact([*pair.adds("stuck"), Call("stuck", "add", {"amount": 1})])
    log, stores = world.daemon.engine.log, [p.resource._storage for p in (pair.a, pair.b)]

    async def count(database, rows):
        return (await database._run(f"select count(*) from {rows}"))[0][0]

    async def has_only_the_stuck_one():
        tables = [(log, "decisions"), *((store, "branches") for store in stores)]
        return [await count(*table) for table in tables] == [1, 1, 1]

    async def load(rounds):
        """Returns the pages that the log uses, and the number of series."""
        for _ in range(rounds):
            await asyncio.gather(*(client.transact(pair.adds(key)) for key in "0123456789"))
        await until(has_only_the_stuck_one)
        [(pages,)], [(free,)] = [await log._run(f"pragma {p}_count") for p in ("page", "freelist")]
        url = f"http://{world.daemon.http_address}/metrics"
        async with aiohttp.request("GET", url) as response:
            series = len((await response.text()).splitlines())
        return pages - free, series

    assert await load(50) == await load(150)
    # SQLite starts a WAL over at 1,000 pages, unless something holds it back.
    for wal in world.folder.glob("*/*-wal"):
        assert wal.stat().st_size < 1100 * 4096
    stuck.resource.is_failing = False
    await pair.audit(200, "0")
