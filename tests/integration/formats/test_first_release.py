"""What the first release stored opens whole, and its unfinished work gets finished."""

import asyncio
import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

from participant_sdk import Client, OperationIdConflict, Outcome, SagaStatus, Unauthenticated
from tests.integration.formats import application as app
from tests.integration.formats.daemons import serving, txcoord
from tests.support.waiting import until
from throwaway import Database

FIXTURES = Path(__file__).with_name("b0cefd5")
FACTS = json.loads((FIXTURES / "facts.json").read_text())


@pytest.fixture
def files(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "files")


def load(database, name):
    database.query(*(FIXTURES / name).read_text().split(";\n")[:-1])
    return database


@pytest.fixture
def shops(postgres_server, mariadb_server):
    with contextlib.ExitStack() as stack:
        shops = [Database(server, app.DATABASE) for server in (postgres_server, mariadb_server)]
        for shop in shops:
            app.create_shop_database(shop.server)
            stack.callback(shop.drop)
            load(shop, f"shop-{shop.server.scheme}.sql")
        gid, xid = FACTS["branches"]["postgresql"], FACTS["branches"]["mysql"]
        shops[0].query("begin", *work(gid), f"prepare transaction '{gid}'")
        qualifier = bytes.fromhex(xid.split("'")[3]).decode()
        steps = (f"xa start {xid}", *work(qualifier), f"xa end {xid}")
        shops[1].query(*steps, f"xa prepare {xid}")
        yield shops


def work(branch_name):
    store_id, transaction_id = branch_name.split(":")[2], FACTS["postgres"]["unconfirmed"]
    return app.SELL, f"insert into txcoord_applied values ('{store_id}', '{transaction_id}')"


async def check_whole(facts, address, place, shops=(), *, is_restored):
    def login(name):
        return {"address": address, "token": facts["tokens"][name]}

    async def ask(*words):
        done = await asyncio.to_thread(txcoord, *words, "--address", address)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    async def must_not_run():
        raise AssertionError("It ran again.")

    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv(
            "TXCOORD_TOKEN", facts["tokens"]["admin"]
        )
        assert await ask("list", "heuristic", "--ids") == [facts["heuristic"]]
        async with Client(address, token=facts["tokens"]["web"][:-4] + "AAAA") as stranger:
            with pytest.raises(Unauthenticated):
                await stranger.outcome(facts["confirmed"])
        client = await stack.enter_async_context(Client(**login("web")))
        for name in ("confirmed", "unconfirmed", "heuristic"):
            assert await client.outcome(facts[name]) is Outcome.COMMITTED
        unfinished = await client.saga(facts["saga"])
        report = await unfinished.report()
        assert (report.results, report.status is SagaStatus.PAUSED) == ([1], is_restored)

        bank = await stack.enter_async_context(app.make_bank("bank", place, **login("bank")))
        for shop in shops:
            await stack.enter_async_context(app.make_shop(shop, stack, **login(shop.server.scheme)))
        if is_restored:
            await ask("sagas", "resume", "--all", "--yes")
        assert await unfinished.result(timeout=30) == [1, 320, 3]
        for shop in shops:
            await until(lambda shop=shop: not shop.prepared())
            assert shop.value("select sold from items") == 2

        deposit = {"operation_id": "deposit-é", "request": {"amount": 100}}
        assert await client.run(must_not_run, **deposit) == {"balance": 100}
        assert await client.transact(app.TRANSFER, operation_id="transfer") == [90, 10]
        with pytest.raises(OperationIdConflict):
            await client.transact(app.TRANSFER[:1], operation_id="transfer")
        completed, compensated = [
            await (await client.start_saga(app.SAGAS[name], operation_id=name)).report()
            for name in ("completed", "compensated")
        ]
        assert (completed.status, completed.results) == (SagaStatus.COMPLETED, [1, 3])
        assert compensated.status is SagaStatus.COMPENSATED
        assert "no seat is left" in compensated.cause.message

        async def contents(state):
            return {key: await state[key].read() for key in await state.keys("")}

        balances = {"ida": 90, "xiao": 10, "held": 320}
        balances |= {"completed": 3, "compensated": 0, "unfinished": 3}
        async with bank.client.transaction():
            assert [await contents(state) for state in bank.states] == [
                {name: app.Account(balance) for name, balance in balances.items()},
                {"zoë": app.PROFILE},
                {"a/b": ["one", ""]},
            ]
        assert await ask("list", "heuristic", "--ids") == [facts["heuristic"]]


async def test_a_log_and_a_state_store_in_sqlite(files):
    with serving(files / "log") as daemon:
        await check_whole(FACTS["sqlite"], daemon.address, files / "bank", is_restored=False)


async def test_a_backup(files):
    assert txcoord("restore", files / "backup", files / "restored").returncode == 0
    with serving(files / "restored") as daemon:
        await check_whole(FACTS["sqlite"], daemon.address, files / "bank", is_restored=True)


async def test_a_log_that_is_moved_to_postgres(files, postgres):
    assert txcoord("move-log", files / "log", postgres.url).returncode == 0
    with serving(files / "log", "--dev", "--log", postgres.url) as daemon:
        await check_whole(FACTS["sqlite"], daemon.address, files / "bank", is_restored=False)


async def test_a_log_a_state_store_and_participants_tables_in_servers(
    shops, private_postgres, postgres, tmp_path
):
    # A server of its own, since the shared one needs --dev, which would accept any store.
    log, bank = load(private_postgres(), "log.sql"), load(postgres, "bank.sql")
    with serving(tmp_path, "--log", log.url) as daemon:
        await check_whole(FACTS["postgres"], daemon.address, bank.url, shops, is_restored=True)


async def test_old_files_end_up_with_the_tables_of_new_ones(files, tmp_path):
    def tables(path):
        with contextlib.closing(sqlite3.connect(path)) as file:
            return sorted(file.execute("select name, sql from sqlite_master"))

    token = FACTS["sqlite"]["tokens"]["bank"]
    for folder, login in ((files, {"token": token}), (tmp_path, {})):
        with serving(folder / "log") as daemon:
            async with app.make_bank("bank", folder / "bank", address=daemon.address, **login):
                pass
    for name in ("log/log.sqlite", "bank/state.sqlite"):
        assert tables(files / name) == tables(tmp_path / name)
