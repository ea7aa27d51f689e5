import shutil

import pytest

from participant_sdk import Participant
from participant_sdk.sql import Postgres
from tests.integration.operating.console import cli, report
from tests.support.sql import Site, reply_promptly
from tests.support.waiting import until
from tests.unit.coordinator.cli.databases.test_recover import strand


@pytest.mark.parametrize("also", ["a", None], ids=["applied elsewhere", "applied nowhere"])
async def test_a_bare_participant_ends_sql_branches_after_the_log_is_lost(
    postgres, world, client, monkeypatch, also
):
    reply_promptly(monkeypatch)
    site = Site(world, "Postgres", postgres)
    a = await world.start(world.counter("a"))
    [transaction_id] = (await strand(site, client, also=also)).values()
    await until(lambda: a.is_attached and not a._host.branches.table)
    await world.stop_daemon()
    shutil.rmtree(world.folder / "log")
    await world.start_daemon()
    assert (await cli(world, "recover", postgres.url)).exit_code == 3

    bare = Participant("db", Postgres(postgres.url), address=world.address)
    await world.start(bare, attached=False)
    await until(lambda: world.daemon.engine.gauges().quarantined == 2)
    for name in ("a", "db"):
        assert (await cli(world, "participants", "accept", name, "-y")).exit_code == 0
    members = world.core.participants.records
    await until(
        lambda: members["db"].all_in_doubt() and (members["a"].applied_unlogged or not also)
    )
    assert len(postgres.prepared()) == 1
    command = (await report(world, "show", transaction_id))["commands"][0].split()
    assert command[-1] == ("commit" if also else "abort")
    assert (await cli(world, *command[1:], "-y")).exit_code == 0
    await site.audit(a=1 if also else 0)
