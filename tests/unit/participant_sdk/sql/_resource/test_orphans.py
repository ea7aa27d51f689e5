"""Replicas, lost connections, restarts, and branches that someone else has touched."""

import asyncio
import contextlib
import dataclasses

import pytest

from coordinator.log.sqlite import SqliteLog
from participant_sdk import Call, TransactionAborted, TransactionError
from participant_sdk.sql._base.gids import Gid
from tests.support.sql import (
    ON_POSTGRES,
    Site,
    add,
    both_servers,
    execute,
    hold_back,
    reply_promptly,
    three_drivers,
)
from tests.support.waiting import until


@pytest.fixture(autouse=True)
def short_wait_for_confirmation(monkeypatch):
    reply_promptly(monkeypatch)


async def decided_but_not_told(site, client):
    """A commit that the newest participant sits on. Returns its gid, and what lets it go on."""
    db = site.last.resource
    go_on = hold_back(db, "commit")
    async with client.transaction() as transaction:
        await execute(db, add(1))
    return Gid(db._open.store.id, transaction.id), go_on


async def crash(world, participant):
    host, serving = participant._host, participant._runner.serving
    for task in (serving, *host.branches.chores):
        task.cancel()
    await asyncio.wait([serving])
    await world.stop(participant)


def end_connections(site):
    site.database.query(
        "select pg_terminate_backend(pid, 10000) from pg_stat_activity "
        "where datname = current_database() and pid <> pg_backend_pid()"
        if site.is_postgres
        else "begin not atomic for c in (select id from information_schema.processlist "
        "where db = database() and id <> connection_id()) "
        "do execute immediate concat('kill ', c.id); end for; end"
    )


async def by_hand(site, gid, verb):
    def has_worked():
        with contextlib.suppress(Exception):
            sql = f"{verb} prepared '{gid}'" if site.is_postgres else f"xa {verb} {gid.xid}"
            return site.database.query(sql) == []

    end_connections(site)
    if not site.is_postgres:
        others = "information_schema.processlist where db = database() and id <> connection_id()"
        await until(lambda: not site.database.value(f"select count(*) from {others}"))
    await until(has_worked)


def heuristics(world):
    return [(h.participant, h.committed) for h in world.core.confirmations.heuristics]


@three_drivers
async def test_a_replica_finishes_what_a_dead_one_prepared(site, world, client):
    await site.start()
    dying = site.last
    await decided_but_not_told(site, client)
    await site.start()
    await crash(world, dying)
    await site.audit(a=1)
    await until(lambda: site.markers() == 0)
    assert heuristics(world) == []


@both_servers
async def test_a_replacement_undoes_what_a_dead_one_left_undecided(site, world, client):
    await site.start()
    slow = await world.start(world.counter("slow"))
    go_on = hold_back(slow.resource, "prepare")
    calls = [Call(name, "add", {"amount": 1}) for name in ("db", "slow")]
    transfer = asyncio.create_task(client.transact(calls, attempts=1))
    await until(lambda: any(b.ballot for t in open_ones(world) for b in t.branches.values()))
    await crash(world, site.last)
    with pytest.raises(TransactionAborted):
        await transfer
    go_on()
    assert len(site.database.prepared()) == 1
    await site.start()
    await site.audit(a=0)


def open_ones(world):
    return world.core.transactions.open.values()


@both_servers
async def test_a_scan_leaves_a_siblings_undecided_branch_alone(site, world, client):
    await site.start()
    slow = await world.start(world.counter("slow"))
    go_on = hold_back(slow.resource, "prepare")
    calls = [Call(name, "add", {"amount": 1}) for name in ("db", "slow")]
    transfer = asyncio.create_task(client.transact(calls, attempts=1))
    await until(site.database.prepared)
    await site.start()
    await until(lambda: site.last._host.metrics.in_doubt._value.get())
    assert site.last._host.branches.table and site.database.prepared()
    go_on()
    await transfer
    await site.audit(a=1)
    await world.settled()
    assert heuristics(world) == []


@pytest.mark.parametrize("driver", ["Postgres"])
async def test_a_siblings_passing_branch_is_not_taken_to_be_in_doubt(site, world):
    db = await site.start()
    scan, passing = db.scan, []

    async def scan_with_another_branch_each_time():
        passing.append(f"{'1' * 16}-{'0' * 12}-{len(passing):020x}")
        assert not site.last._host.branches.table
        return dataclasses.replace(await scan(), prepared=passing[-1:])

    db.scan = scan_with_another_branch_each_time
    await until(lambda: len(passing) > 4)
    assert not site.last._host.branches.table


@pytest.mark.parametrize("driver", ["pymysql"])
async def test_phase_two_waits_while_the_connection_that_prepared_lives(
    site, world, client, monkeypatch
):
    monkeypatch.setattr("participant_sdk.sql._resource.open_database._HOLD_S", 600)
    await site.start()
    frozen = site.last
    gid, _ = await decided_but_not_told(site, client)
    sibling = await site.start()
    assert await sibling.commit([gid.transaction_id]) == {}
    assert gid.transaction_id in world.core.confirmations.pending
    # The replica lives on, and lets go of a branch that it cannot get a decision on.
    monkeypatch.setattr("participant_sdk.sql._resource.open_database._HOLD_S", 0)
    await site.audit(a=1)
    await until(lambda: not world.core.confirmations.pending)
    assert heuristics(world) == []
    await crash(world, frozen)


@three_drivers
async def test_phase_two_survives_the_end_of_every_connection(site, world, client):
    await site.start()
    _, go_on = await decided_but_not_told(site, client)
    end_connections(site)
    go_on()
    await site.audit(a=1)
    await world.settled()
    assert heuristics(world) == []


@pytest.mark.parametrize("driver", ["Postgres", "asyncpg", "psycopg", "asyncmy", "pymysql"])
async def test_a_lost_connection_is_a_retryable_abort_and_idle_ones_are_replaced(site, client):
    db = await site.start()
    for last_step in (lambda: execute(db, add(1)), lambda: asyncio.sleep(0)):
        with pytest.raises(TransactionAborted) as raised:
            async with client.transaction():
                await execute(db, add(1))
                end_connections(site)
                await last_step()
        assert raised.value.retryable
    await asyncio.gather(*(client.call("db", "get") for _ in range(3)))
    end_connections(site)
    async with client.transaction():
        await execute(db, add(1))
    await site.audit(a=1)


@both_servers
async def test_a_branch_rolled_back_by_hand_is_heuristic_and_names_its_participant(
    site, world, client
):
    db = await site.start("stock")
    hold_back(db, "scan")
    gid, go_on = await decided_but_not_told(site, client)
    await by_hand(site, gid, "rollback")
    go_on()
    await until(lambda: heuristics(world) == [("stock", True)])
    [status] = world.core.operator.participants().participants
    assert (status.name, status.heuristic) == ("stock", [gid.transaction_id])


@both_servers
async def test_a_branch_committed_by_hand_against_the_decision_is_heuristic(site, world, client):
    db = await site.start("stock")
    async with client.transaction() as transaction:
        transaction.abort()
    gid = Gid(db._open.store.id, transaction.id)
    site.database.query(*prepare_statements(site, gid))
    await world.stop(site.last)
    site.database.query(f"commit prepared '{gid}'" if site.is_postgres else f"xa commit {gid.xid}")
    await site.start("stock")
    await until(lambda: heuristics(world) == [("stock", False)])


def prepare_statements(site, gid, key="a"):
    work = [add(1, key), f"insert into txcoord_applied values {tuple(gid)}"]
    if site.is_postgres:
        return ["begin", *work, f"prepare transaction '{gid}'"]
    return [f"xa start {gid.xid}", *work, f"xa end {gid.xid}", f"xa prepare {gid.xid}"]


@both_servers
async def test_a_prepare_that_lands_after_the_abort_is_undone_and_strangers_are_left(
    site, world, client
):
    db = await site.start()
    async with client.transaction() as transaction:
        await execute(db, add(1))
        transaction.abort()
    await world.settled()
    await site.audit(a=0)
    site.database.query(*prepare_statements(site, Gid("0" * 16, transaction.id), "b"))
    site.database.query(*prepare_statements(site, Gid("someone else", "their id"), "c"))
    strangers = site.database.prepared()
    site.database.query(*prepare_statements(site, Gid(db._open.store.id, transaction.id)))
    await until(lambda: site.database.prepared() == strangers)
    assert (len(strangers), site.value()) == (2, 0)


@pytest.mark.parametrize("driver", ["Postgres"])
async def test_a_replica_frees_the_locks_of_one_that_vanished_without_closing(site, world, client):
    db = await site.start()
    hold_back(db, "rollback")
    vanishing = site.last
    with pytest.raises(TransactionAborted):
        async with client.transaction():
            await execute(db, add(1))
            await site.start()
            await until(lambda: world.core.participants.records["db"].load)
            vanishing._runner.attacher.attachment.end("its host is gone")
            await site.audit(a=0)
    await crash(world, vanishing)


@both_servers
async def test_two_names_on_one_database_keep_to_their_own_branches(site, world, client):
    await site.start("one")
    await decided_but_not_told(site, client)
    await crash(world, site.last)
    two = await site.start("two")
    assert not (await two.scan()).prepared
    await site.start("one")
    await site.audit(a=1)
    await client.transact([Call(n, "add", {"amount": 1, "key": k}) for n, k in ONE_EACH])
    await site.audit(a=2, b=1)
    await until(lambda: site.markers() == 0)


ONE_EACH = [("one", "a"), ("two", "b")]


@pytest.mark.parametrize("driver", ["Postgres"])
async def test_a_request_that_reaches_a_second_replica_aborts_and_says_why(site, client):
    first, second = await site.start(), await site.start()
    with pytest.raises(TransactionAborted, match="another replica"):
        async with client.transaction():
            await execute(first, add(1))
            await execute(second, add(1, "b"))
    await site.audit(a=0, b=0)


@pytest.mark.parametrize("driver", ["Postgres"])
async def test_a_block_never_reads_past_its_own_write_on_another_replica(site, client):
    await site.start()
    has_run = False
    with pytest.raises(TransactionError, match="another replica"):
        async with client.transaction():
            await client.call("db", "add", amount=1)
            await execute(await site.start(), add(1, "b"))
            has_run = True
    assert not has_run
    await site.audit(a=0, b=0)


@pytest.mark.parametrize("driver", ["Postgres"])
async def test_a_branch_stays_in_doubt_when_the_coordinator_has_lost_its_log(site, world, client):
    await site.start()
    await decided_but_not_told(site, client)
    await crash(world, site.last)
    await world.start_daemon(SqliteLog(world.folder / "empty"))
    await world.start(site.participant(), attached=False)
    await until(lambda: world.core.gauges().quarantined)
    assert world.core.gauges().in_doubt == len(site.database.prepared()) == 1


@both_servers
async def test_a_killed_server_loses_nothing_and_quarantines_nobody(
    driver, private_postgres, private_mariadb, world, client
):
    database = (private_postgres if driver in ON_POSTGRES else private_mariadb)()
    site = Site(world, driver, database)
    db = await site.start()
    await client.call("db", "add", amount=1, key="b")
    await until(lambda: db.position)
    _, go_on = await decided_but_not_told(site, client)
    database.server.kill()
    go_on()
    with pytest.raises(TransactionAborted, match="server runs") as raised:
        async with client.transaction():
            await client.call("db", "add", amount=1, key="c")
    assert raised.value.retryable
    assert database.server.password not in repr(raised.value)
    await asyncio.to_thread(database.server.start)
    await site.audit(a=1, b=1, c=0)
    await world.start_daemon()
    await client.call("db", "add", amount=1)
    await world.settled()
    assert heuristics(world) == []
    await world.stop(site.last)


@both_servers
async def test_markers_are_cleaned_up_around_a_branch_that_stays_in_doubt(site, client):
    db = await site.start()
    foreign = Gid(db._open.store.id, f"{'0' * 16}-{'0' * 12}-{'0' * 20}")
    site.database.query(*prepare_statements(site, foreign, "b"))
    for _ in range(10):
        await client.call("db", "add", amount=1)
    await until(lambda: site.markers() == 0)
    assert len(site.database.prepared()) == 1
