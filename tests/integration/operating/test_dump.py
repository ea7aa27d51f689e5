"""`txcoord dump`, and docs/operate/dumps.md as it is written."""

import asyncio
import contextlib
import hashlib
import itertools
import json
import os
import re
import shutil
import signal
import stat
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from coordinator.cli.databases import pg_dump
from coordinator.log.postgres import PostgresLog
from participant_sdk import Call, Command, TransactionError, Wait
from tests.integration.operating.console import cli
from tests.support.paths import ROOT
from tests.support.programs import require_program
from tests.support.sql import Site
from tests.support.waiting import until

PAGE = (ROOT / "docs/operate/dumps.md").read_text()
DUMP, RESTORE, RESTORE_LOG, ACCEPT, RESUME = map(
    textwrap.dedent, re.findall(r"```sh\n(.*?) *```", PAGE, re.DOTALL)
)
# The daemon shares its loop with the test, on a machine that may be busy.
HOLD_S = 2
NAMES = ("orders", "billing")


class Deployment:
    def __init__(self, world, new_postgres):
        require_program("pg_dump", "postgresql-client")
        self.world, self.folder = world, world.folder / "monday"
        self.sites = {name: Site(world, "Postgres", new_postgres()) for name in NAMES}
        self.variables = {}

    @property
    def urls(self):
        return [site.database.url for site in self.sites.values()]

    async def start(self):
        for name, site in self.sites.items():
            await site.start(name)
        return self

    async def spawn(self, *command):
        variables = dict(zip(("ORDERS_URL", "BILLING_URL"), self.urls, strict=True))
        variables["PATH"] = (
            f"{self.world.folder}:{Path(sys.executable).parent}:{os.environ['PATH']}"
        )
        variables |= {"TXCOORD_ADDRESS": self.world.address, "PYTHONPATH": f"{ROOT}:{ROOT}/proto"}
        return await asyncio.create_subprocess_exec(
            *command,
            env=os.environ | variables | self.variables,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )

    async def follow(self, script):
        script = script.replace("/backups/monday", str(self.folder))
        script = script.replace("/var/lib/txcoord", str(self.world.folder / "log"))
        process = await self.spawn("sh", "-ec", script)
        output = (await process.communicate())[0].decode()
        assert process.returncode == 0, output
        return output

    async def dump(self, *urls):
        return await self.spawn(sys.executable, "-m", "coordinator", "dump", self.folder, *urls)

    async def refusal(self, process):
        output = (await process.communicate())[0].decode()
        assert process.returncode and "Traceback" not in output
        assert self.sites["orders"].database.server.password not in output
        assert not self.folder.exists() or not any(self.folder.iterdir())
        return output

    def stand_in(self, script):
        """In place of pg_dump, which the script can still run as $REAL."""
        path = self.world.folder / "pg_dump"
        path.write_text(f"#!/bin/sh\nREAL={shutil.which('pg_dump')}\n{script}\n")
        path.chmod(0o700)


def transfer(key):
    return [Call(name, "add", {"amount": 2 * i - 1, "key": key}) for i, name in enumerate(NAMES)]


@pytest.mark.parametrize("log", ["sqlite", pytest.param("postgresql", marks=pytest.mark.matrix)])
async def test_a_deployment_comes_back_from_a_dump_taken_under_load(new_postgres, world, log):
    log_url = new_postgres().url if log == "postgresql" else ""
    await world.start_daemon(PostgresLog(log_url) if log_url else None, snapshot_hold_s=HOLD_S)
    await until(world.daemon.engine.serving)
    deployment = await Deployment(world, new_postgres).start()
    client, sent = await world.client(), []
    steps = [Command(c.participant, c.method, c.arguments, compensate=None) for c in transfer("b")]
    saga = await client.start_saga([Wait("go"), *steps])

    async def keep_transferring():
        for number in itertools.count():
            sent.append(f"transfer-{number}")
            await client.transact(transfer("a"), operation_id=sent[-1])
            await asyncio.sleep(0.005)

    load = asyncio.create_task(keep_transferring())
    await until(lambda: len(sent) > 2)
    output = await deployment.follow(DUMP.replace('$BILLING_URL"', f'$BILLING_URL {log_url}"'))
    load.cancel()
    await saga.signal("go")
    await saga.result()
    assert "orders.dump: done" in output and "lacks" not in output
    manifest = json.loads((deployment.folder / "manifest.json").read_text())
    for name, facts in manifest["files"].items():
        assert (
            hashlib.sha256((deployment.folder / name).read_bytes()).hexdigest() == facts["sha256"]
        )
    assert [d["participants"][0]["name"] for d in manifest["databases"][:2]] == list(NAMES)
    for path in (deployment.folder, *deployment.folder.iterdir()):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077
    assert deployment.sites["orders"].database.server.password not in output + json.dumps(manifest)

    for site in deployment.sites.values():
        await world.stop(site.last)
        site.database = new_postgres()
    await world.stop_daemon()
    shutil.rmtree(world.folder / "log")
    if log_url:
        log_url = deployment.variables["TXCOORD_LOG"] = new_postgres().url
    await deployment.follow(
        re.sub("txcoord restore.*", RESTORE_LOG, RESTORE) if log_url else RESTORE
    )
    await world.start_daemon(PostgresLog(log_url) if log_url else None)
    for name, site in deployment.sites.items():
        await world.start(site.participant(name), attached=False)
    await until(lambda: world.daemon.engine.gauges().quarantined == 2)
    orders, billing = deployment.sites.values()
    assert 0 < billing.value() == -orders.value() < len(sent)
    assert (billing.value("b"), billing.markers()) == (0, 0)
    await deployment.follow(ACCEPT + RESUME)

    # The log has exactly those transfers that the databases have.
    count = billing.value()
    for operation_id in sent[count - 2 : count + 1]:
        await client.transact(transfer("a"), operation_id=operation_id)
    await saga.signal("go")
    await saga.result()
    await orders.audit(a=-count - 1, b=-1)
    await billing.audit(a=count + 1, b=1)


@pytest.fixture
async def deployment(new_postgres, world):
    await world.start_daemon(snapshot_hold_s=HOLD_S)
    return await Deployment(world, new_postgres).start()


async def test_an_interrupted_dump_leaves_nothing_and_its_children_show_no_password(deployment):
    deployment.stand_in('[ "$1" = --version ] && exec $REAL "$@"; while :; do sleep 0.1; done')
    process = await deployment.dump(*deployment.urls)
    command = psutil.Process(process.pid)

    async def both_running():
        assert process.returncode is None, await process.stdout.read()
        with contextlib.suppress(psutil.Error):
            children = [c for c in command.children() if "--format=custom" in c.cmdline()]
            return len(children) == 2 and children

    children = await until(both_running)
    shown = " ".join(word for each in children for word in each.cmdline())
    assert deployment.sites["orders"].database.server.password not in shown
    process.send_signal(signal.SIGTERM)
    await deployment.refusal(process)
    assert not any(child.is_running() for child in children)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo 'pg_dump: error: disk full' >&2; exit 1", "disk full"),
        pytest.param(
            'psql -q -c "truncate numbers" "$ORDERS_URL"; exec $REAL "$@"',
            "public.numbers was truncated",
            marks=pytest.mark.matrix,
        ),
    ],
)
async def test_a_dump_that_fails_says_why_and_leaves_nothing(
    deployment, monkeypatch, script, cause
):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setenv("PATH", f"{deployment.world.folder}:{os.environ['PATH']}")
    monkeypatch.setenv("ORDERS_URL", deployment.urls[0])
    deployment.stand_in(f'[ "$1" = --version ] && exec $REAL "$@"; {script}')
    result = await cli(deployment.world, "dump", deployment.folder, deployment.urls[0])
    assert result.exit_code and cause in result.output
    assert not any(deployment.folder.iterdir())


@pytest.mark.matrix
async def test_it_holds_all_participants_of_a_database_and_names_those_left_out(deployment):
    orders = deployment.sites["orders"]
    orders.database.query("create schema other")
    await orders.start("stock", url=f"{orders.database.url}?search_path=other")
    await deployment.world.stop(orders.last)
    output = await deployment.follow('txcoord dump /backups/monday "$ORDERS_URL?search_path=other"')
    [database] = json.loads((deployment.folder / "manifest.json").read_text())["databases"]
    assert {each["name"] for each in database["participants"]} == {"orders", "stock"}
    assert "lacks these participants: billing." in output


@pytest.mark.matrix
async def test_a_commit_that_a_stopped_participant_has_yet_to_apply_fails_it(deployment, client):
    billing = deployment.sites["billing"].last
    billing.resource.commit = lambda _: asyncio.sleep(0, {})
    with contextlib.suppress(TransactionError):
        await client.transact(transfer("a"))
    billing._runner._is_busy = lambda: False
    await deployment.world.stop(billing)
    assert "billing" in await deployment.refusal(await deployment.dump(*deployment.urls))


async def test_bad_input_is_refused_with_its_cause(
    deployment, new_postgres, pgbouncer, monkeypatch
):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    world, orders = deployment.world, deployment.sites["orders"].database
    copy = new_postgres()
    copy.query(
        "create table txcoord_stores (name text, version int, seed text, store_position int, "
        "log_id text, epoch_id text, log_position int)",
        "insert into txcoord_stores values ('orders', 1, 'seed', 0, 'log', '', 0)",
    )

    async def refusal(*urls, folder=deployment.folder):
        result = await cli(world, "dump", folder, *urls)
        assert result.exit_code and not deployment.folder.exists()
        return result.output

    assert "is not empty" in await refusal(orders.url, folder=world.folder)
    assert "Only PostgreSQL" in await refusal(orders.url, "mysql://ida@127.0.0.1:1/shop")
    assert "no participant has used" in await refusal(new_postgres().url)
    assert "the name belongs to store" in await refusal(copy.url)
    assert "one database" in await refusal(orders.url, orders.url)
    assert "pooler" in await refusal(pgbouncer(orders, "transaction"))
    monkeypatch.setenv("PATH", str(world.folder))
    assert "Install PostgreSQL's client" in await refusal(orders.url)
    deployment.stand_in("echo 'pg_dump (PostgreSQL) 12.1'")
    assert "pg_dump is 12" in await refusal(orders.url)


def test_pg_dump_gets_only_libpqs_options_and_no_password():
    url = "postgresql+asyncpg://ida:a%40b@db1:1,db2/shop?ssl=require&search_path=x"
    public = "postgresql://ida@db1:1,db2/shop?sslmode=require"
    assert pg_dump.login(url) == (public, {"PGPASSWORD": "a@b"})
    assert pg_dump.login("postgres:///shop?password=c") == (
        "postgresql:///shop",
        {"PGPASSWORD": "c"},
    )
