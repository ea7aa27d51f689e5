"""A database is the store that it claims to be, and its log is the one that it remembers."""

import asyncio
import dataclasses
import shutil

import pytest

from coordinator.log.sqlite import SqliteLog
from tests.support.sql import Site, both_servers, hold_back, reply_promptly
from tests.support.waiting import until

only_postgres = pytest.mark.parametrize("driver", ["Postgres"])


async def quarantine_of(world, participant):
    await world.start(participant, attached=False)
    return await until(lambda: participant._host.standing.quarantine)


async def commit_and_report(site, client):
    """Returns once the coordinator knows of a position after a new commit."""
    db = site.last.resource
    before = db.position
    await client.call("db", "add", amount=1)
    await until(lambda: db.position > before)
    await client.call("db", "get")


@both_servers
async def test_a_name_on_a_second_database_is_quarantined_even_if_that_is_a_copy(
    site, world, client, new_database
):
    await site.start()
    other = Site(world, site.driver, new_database())
    stranger = other.participant()
    assert "belongs to store" in await quarantine_of(world, stranger)
    await world.stop(stranger)
    [(seed,)] = site.database.query("select seed from txcoord_stores")
    seed = seed if site.is_postgres else seed.decode()
    other.database.query(f"update txcoord_stores set seed = '{seed}'")
    assert "belongs to store" in await quarantine_of(world, other.participant())
    await client.call("db", "add", amount=1)
    assert (site.value(), other.value()) == (1, 0)


@both_servers
async def test_a_database_restored_under_a_running_participant_is_quarantined(site, world, client):
    await site.start()
    await commit_and_report(site, client)
    site.database.query("update txcoord_stores set store_position = 0")
    assert "older copy" in await until(lambda: site.last._host.standing.quarantine)
    world.daemon.engine.epoch.step(world.core.operator.accept, "db", lambda _: None)
    await until(lambda: site.last.is_attached)
    await client.call("db", "add", amount=1)


@only_postgres
async def test_a_wiped_database_is_quarantined_and_its_lost_branch_is_heuristic(
    site, world, client, monkeypatch
):
    reply_promptly(monkeypatch)
    hold_back(await site.start(), "commit")
    await client.call("db", "add", amount=1)
    del site.last.resource.commit
    site.database.drop()
    site.database.server.create_database(site.database.name)
    assert "belongs to store" in await until(lambda: site.last._host.standing.quarantine)
    world.daemon.engine.epoch.step(world.core.operator.accept, "db", lambda _: None)
    [heuristic] = await until(lambda: world.core.confirmations.heuristics)
    assert heuristic.participant == "db"


@only_postgres
async def test_an_older_copy_of_the_log_is_noticed(site, world, client):
    await site.start()
    await world.stop_daemon()
    shutil.copytree(world.folder / "log", world.folder / "copy")
    await world.start_daemon()
    await commit_and_report(site, client)
    await world.stop(site.last)
    await world.start_daemon(SqliteLog(world.folder / "copy"))
    assert "log is an older copy" in await quarantine_of(world, site.participant())


@only_postgres
async def test_a_replica_that_a_sibling_overtakes_before_its_hello_is_not_quarantined(
    site, world, client, caplog
):
    await site.start()
    late = site.participant()
    scan, scans = late.resource.scan, []

    async def overtaken_scan():
        inventory = await scan()
        if not scans:
            del late.resource.scan
            go_on = hold_back(late.resource, "scan")
            await commit_and_report(site, client)
            go_on()
        scans.append(inventory)
        return inventory

    late.resource.scan = overtaken_scan
    await world.start(late)
    assert scans and "quarantined" not in caplog.text


@both_servers
async def test_replicas_that_start_at_once_on_a_new_database_agree(site, world, client):
    replicas = [site.participant() for _ in range(3)]
    await asyncio.gather(*map(world.start, replicas))
    await asyncio.gather(*(client.call("db", "add", amount=1) for _ in range(30)))
    await site.audit(a=30)
    await until(lambda: site.markers() == 0)
    assert site.database.value("select count(*) from txcoord_stores") == 1


@only_postgres
async def test_a_replica_whose_hello_crosses_the_operators_accept_gets_in(site, world):
    await site.start()
    first, late = site.last, site.participant()
    await world.start_daemon(SqliteLog(world.folder / "empty"))
    await until(lambda: first._host.standing.quarantine)
    scan, scans = late.resource.scan, []

    async def overtaken_scan():
        scans.append(inventory := await scan())
        if len(scans) == 1:
            world.daemon.engine.epoch.step(world.core.operator.accept, "db", lambda _: None)
            await until(lambda: first.is_attached)
            # Read a little before the mark that the operator accepted.
            return dataclasses.replace(inventory, log=inventory.log._replace(epoch_id="0" * 16))
        return inventory

    late.resource.scan = overtaken_scan
    await world.start(late)
    assert late.is_attached and (await scan()).log.log_id != scans[0].log.log_id


@both_servers
async def test_a_late_bind_does_not_put_back_an_older_epoch(site):
    db = await site.start()
    await until(lambda: site.database.value("select length(epoch_id) from txcoord_stores"))
    hold_back(db, "scan")
    older = (await db._open.scan()).log
    site.database.query("update txcoord_stores set epoch_id = 'accepted'")
    with pytest.raises(Exception, match="another replica"):
        await db.bind(older)
    assert (await db._open.scan()).log.epoch_id == "accepted"
