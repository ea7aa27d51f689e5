"""`txcoord recover`, on branches that a real participant left behind."""

import asyncio
import json
import shutil
import subprocess
import sys

import pytest
import structlog

from coordinator.cli.databases import recovery
from participant_sdk.sql._base.gids import Gid
from tests.support.sql import ON_POSTGRES, Site, add, both_servers, execute, reply_promptly
from tests.support.waiting import until
from tests.unit.coordinator.cli.test_ways_out import cli, replace, status


@pytest.fixture
def site(request, driver, world):
    database = request.getfixturevalue("postgres" if driver in ON_POSTGRES else "mariadb")
    return Site(world, driver, database)


on_postgres = pytest.mark.parametrize("driver", ["Postgres"])


async def recover(site, *options):
    result = await cli(site.world, "recover", site.database.url, "--json", *options)
    assert result.exit_code in (0, 3), result.output
    report = json.loads(result.stdout)
    assert report["needs_attention"] == (result.exit_code == 3)
    return report | {each["name"]: each for each in report["participants"]}


async def strand(site, client, name="db", committed="a", aborted="", also=None):
    """Leaves a prepared branch on each key, and no application. Returns their ids, by key."""
    world, ids = site.world, {}
    resource = await site.start(name)
    participant, prepare = site.last, resource.prepare
    resource.commit = resource.rollback = lambda _: asyncio.sleep(0, {})

    async def prepare_and_vote_no(transaction_id):
        await prepare(transaction_id)
        raise OSError("The vote is lost.")

    async def change(key):
        async with client.transaction() as transaction:
            ids[key] = transaction.id
            await client.call(name, "add", amount=1, key=key)
            if also:
                await client.call(also, "add", amount=1)

    await asyncio.gather(*map(change, committed))
    resource.prepare = prepare_and_vote_no
    await asyncio.gather(*map(change, aborted), return_exceptions=True)
    await world.stop_daemon()
    await world.stop(participant)
    await world.start_daemon()
    return ids


@pytest.fixture(autouse=True)
def prompt_replies(monkeypatch):
    reply_promptly(monkeypatch, 0)


@pytest.fixture(autouse=True)
def quiet_daemon():
    """It would log into the command's output."""
    with structlog.testing.capture_logs():
        yield


def finish_by_hand(site, verb):
    if site.is_postgres:
        site.database.query(f"{verb} prepared '{site.database.prepared()[0]}'")
    else:
        [(*_, xid)] = site.database.query("xa recover format='SQL'")
        site.database.query(f"xa {verb} {xid.decode() if isinstance(xid, bytes) else xid}")


def everything(site):
    tables = [site.database.query(f"select * from {t}") for t in ("txcoord_stores", "numbers")]
    return site.database.prepared(), site.markers(), tables


@both_servers
async def test_branches_follow_the_log_and_a_dry_run_only_says_so(site, client, monkeypatch):
    monkeypatch.setattr(recovery, "PAGE_IDS", 2)
    ids = await strand(site, client, committed="ab", aborted="c")
    before = everything(site)
    planned = await recover(site, "--dry-run")
    assert everything(site) == before
    assert (await status(site.world, "db"))["unconfirmed"] == 2
    for report in (planned, await recover(site)):
        assert sorted(report["db"]["committed"]) == sorted([ids["a"], ids["b"]])
        assert report["db"]["rolled_back"] == [ids["c"]]
        assert not report["needs_attention"]
    await site.audit(a=1, b=1, c=0)
    assert site.markers() == 0
    assert "nothing prepared" in (await cli(site.world, "recover", site.database.url)).stdout
    await site.world.start_daemon()
    await site.start()
    assert await client.call("db", "get") == 1
    listed = await status(site.world, "db")
    assert (listed["unconfirmed"], listed["heuristic"]) == (0, [])


@on_postgres
async def test_a_marker_stays_until_every_participant_has_acknowledged(site, client, new_postgres):
    other = Site(site.world, "Postgres", new_postgres())
    (await other.start("other")).commit = lambda _: asyncio.sleep(0, {})
    await strand(site, client, also="other")
    assert (await recover(site))["db"]["markers_kept"] == site.markers() == 1
    # The next epoch asks both again, and takes a missing marker for a lost branch.
    await site.world.stop_daemon()
    await site.world.stop(other.last)
    await site.world.start_daemon()
    assert (await recover(other))["other"]["markers_kept"] == 1
    assert (await recover(site))["db"]["markers_deleted"] == 1
    assert (await recover(other))["other"]["markers_deleted"] == 1
    assert not site.world.core.confirmations.heuristics
    assert site.value() == other.value() == 1


@both_servers
async def test_what_is_not_this_databases_is_never_touched(site, client, request):
    fresh = request.getfixturevalue("new_postgres" if site.is_postgres else "new_mariadb")
    neighbour = Site(site.world, site.driver, fresh())
    await strand(neighbour, client, "neighbour", committed="", aborted="a")
    await strand(site, client, committed="", aborted="a")
    prepare = ["xa start 'x'", add(1, "b"), "xa end 'x'", "xa prepare 'x'"]
    if site.is_postgres:
        prepare = ["begin", add(1, "b"), "prepare transaction 'x'"]
    site.database.query(*prepare)
    report = await recover(site)
    assert [len(each["rolled_back"]) for each in report["participants"]] == [1]
    assert len({*site.database.prepared(), *neighbour.database.prepared()}) == 2


@both_servers
async def test_a_branch_of_a_participant_in_another_language_is_left_and_reported(site, client):
    def prepare(name, key):
        xa = [f"xa start '{name}'", add(1, key), f"xa end '{name}'", f"xa prepare '{name}'"]
        postgres = ["begin", add(1, key), f"prepare transaction '{name}'"]
        site.database.query(*(postgres if site.is_postgres else xa))

    transaction_id = f"{'1' * 16}-{'2' * 12}-{'3' * 20}"
    prepare(f"bank:{transaction_id}", "a")
    prepare("encoded", "b")
    result = await cli(site.world, "recover", site.database.url)
    assert result.exit_code == 3
    assert f"txcoord show {transaction_id}" in result.stdout
    assert "encoded" in result.stdout and "has used" not in result.stdout
    # Beside a Python participant, only a transaction id marks a branch as txcoord's.
    await site.start()
    [name] = (await recover(site))["foreign"]
    assert f"bank:{transaction_id}" in name
    assert len(site.database.prepared()) == 2


@on_postgres
async def test_a_branch_of_no_known_store_is_left_and_reported(site, client):
    await strand(site, client)
    site.database.query("delete from txcoord_stores")
    report = await recover(site)
    assert report["unclaimed"] == site.database.prepared() != []
    assert report["needs_attention"]


@on_postgres
async def test_a_database_of_another_log_is_left_as_it_is(site, client):
    await strand(site, client, aborted="b")
    await site.world.stop_daemon()
    shutil.rmtree(site.world.folder / "log")
    await site.world.start_daemon(dev=True)
    before = everything(site)
    result = await cli(site.world, "recover", site.database.url)
    assert result.exit_code == 3
    assert "belongs to log" in result.stdout
    assert everything(site) == before
    assert await status(site.world, "db") == {}


@on_postgres
async def test_a_log_that_is_an_older_copy_decides_nothing(site, client):
    world = site.world
    await world.stop_daemon()
    shutil.copytree(world.folder / "log", world.folder / "copy")
    await world.start_daemon()
    await strand(site, client)
    await world.stop_daemon()
    replace(world.folder / "log", world.folder / "copy")
    await world.start_daemon()
    assert "log is an older copy" in (await recover(site))["db"]["objection"]
    assert len(site.database.prepared()) == 1


@on_postgres
async def test_a_copy_of_the_database_from_before_the_recovery_is_noticed(site, client):
    await strand(site, client)
    position = site.database.value("select store_position from txcoord_stores")
    await recover(site)
    site.database.query(f"update txcoord_stores set store_position = {position}")
    assert "store is an older copy" in (await recover(site))["db"]["objection"]


@on_postgres
async def test_missing_history_is_not_abort(site, client):
    await strand(site, client)
    [gid] = map(Gid.parse, site.database.prepared())
    lost = Gid(gid.store_id, "0" * 16 + gid.transaction_id[16:])
    site.database.query(
        "begin",
        add(5, "b"),
        f"insert into txcoord_applied values {tuple(lost)}",
        f"prepare transaction '{lost}'",
    )
    report = await recover(site)
    assert (report["db"]["in_doubt"], report["needs_attention"]) == ([lost.transaction_id], True)
    assert site.database.prepared() == [str(lost)]
    assert (await cli(site.world, "resolve", lost.transaction_id, "commit", "-y")).exit_code == 0
    assert (await recover(site))["db"]["committed"] == [lost.transaction_id]
    assert [r.action for r in site.world.core.audit.records] == ["recover", "resolve", "recover"]
    await site.audit(a=1, b=5)


@pytest.mark.parametrize(
    ("driver", "keys", "verb"),
    [("pymysql", {}, "rollback"), ("Postgres", {"committed": "", "aborted": "a"}, "commit")],
)
async def test_a_branch_finished_the_other_way_becomes_heuristic(site, client, keys, verb):
    ids = await strand(site, client, **keys)
    finish_by_hand(site, verb)
    assert (await recover(site, "--dry-run"))["db"]["heuristic"] == [ids["a"]]
    assert (await status(site.world, "db"))["heuristic"] == []
    assert (await recover(site))["db"]["heuristic"] == [ids["a"]]
    await site.world.start_daemon()
    assert (await status(site.world, "db"))["heuristic"] == [ids["a"]]
    assert "heuristic: 1" in site.world.core.audit.records[-1].detail


@on_postgres
async def test_a_branch_whose_transaction_is_undecided_stays_prepared(site, client):
    resource, slow = await site.start(), await site.world.start(site.world.counter("slow"))
    may_vote, prepare = asyncio.Event(), slow.resource.prepare
    slow.resource.prepare = lambda t: asyncio.ensure_future(_after(may_vote, prepare(t)))

    async def transfer():
        await execute(resource, add(1))
        await client.call("slow", "add", amount=1)

    running = asyncio.create_task(client.run(transfer))
    await until(site.database.prepared)
    report = await recover(site)
    assert len(report["db"]["undecided"]) == len(site.database.prepared()) == 1
    may_vote.set()
    await running
    await site.audit(a=1)


@pytest.mark.parametrize("driver", ["pymysql"])
async def test_a_branch_that_a_live_connection_holds_is_reported_and_finished_later(site, client):
    ids = await strand(site, client, committed="", aborted="a")
    xid = Gid.parse_xid(1, len(ids["a"]), site.database.prepared()[0]).xid
    finish_by_hand(site, "rollback")
    with site.database.server.connect(site.database.name) as holder:
        for statement in (f"xa start {xid}", add(1), f"xa end {xid}", f"xa prepare {xid}"):
            holder.query(statement)
        assert (await recover(site))["db"]["held"] == [ids["a"]]
    connections = "select count(*) from information_schema.processlist where db = database()"
    await until(lambda: site.database.value(connections) == 1)
    assert (await recover(site))["db"]["rolled_back"] == [ids["a"]]
    await site.audit(a=0)


async def _after(event, coroutine):
    await event.wait()
    return await coroutine


@on_postgres
async def test_nothing_is_touched_without_a_coordinator(site, client):
    await strand(site, client)
    await site.world.stop_daemon()
    result = await cli(site.world, "recover", site.database.url)
    assert (result.exit_code, len(site.database.prepared())) == (1, 1)
    assert "No coordinator" in result.output


def test_the_command_line_loads_no_sdk_and_no_driver_until_they_are_needed():
    script = "import sys, coordinator.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"participant_sdk", "asyncpg", "sqlalchemy", "pymysql"}.intersection(loaded)


@on_postgres
async def test_status_offers_recover_for_a_branch_that_blocks_alter_table(site, client):
    await strand(site, client, committed="", aborted="a")
    await site.world.stop(await site.world.start(site.world.counter("state")))
    alter = ("set lock_timeout = 50", "alter table numbers add note text")
    with pytest.raises(Exception, match="lock timeout"):
        site.database.query(*alter)
    await until(lambda: not site.world.core.participants.records["state"].attachments)
    concerns = json.loads((await cli(site.world, "status", "--json")).stdout)["concerns"]
    commands = [concern["command"] for concern in concerns]
    assert commands == ["txcoord recover URL", "txcoord participants retire state"]
    await recover(site)
    site.database.query(*alter)
