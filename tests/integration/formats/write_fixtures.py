"""Has the txcoord on the path write fixtures into a new folder. See README.md."""

import asyncio
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import application as app
from daemons import serving, txcoord

import coordinator
import participant_sdk
from participant_sdk import Client, SagaCompensated
from throwaway import Database, MariadbServer, PostgresServer


def ask(*words):
    done = txcoord(*words)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def withhold(participant, held):
    """Leaves these branches prepared."""
    commit = participant.resource.commit
    participant.resource.commit = lambda ids: commit([t for t in ids if t not in held])


async def vanish(transaction_ids):
    return dict.fromkeys(transaction_ids, False)


async def tell_story(folder, place, databases, *options):
    log, facts, held = folder / "log", {}, set()
    tokens = facts["tokens"] = {"admin": ask("token", "bootstrap", "--data-dir", log)}
    os.environ["TXCOORD_TOKEN"] = tokens["admin"]
    shops = [database.server.scheme for database in databases]

    @contextlib.asynccontextmanager
    async def epoch():
        async with contextlib.AsyncExitStack() as stack:
            address = stack.enter_context(serving(log, "--grace-period", "1s", *options)).address
            for name in sorted({"web", "bank", "lost", *shops} - set(tokens)):
                role = "client" if name == "web" else "participant"
                tokens[name] = ask("token", "create", name, "--role", role, "--address", address)

            def login(name):
                return {"address": address, "token": tokens[name]}

            bank = app.make_bank("bank", place, **login("bank"))
            lost = app.make_bank("lost", folder / "lost", **login("lost"))
            lost.resource.commit = vanish
            others = [app.make_shop(d, stack, **login(d.server.scheme)) for d in databases]
            for participant in (bank, lost, *others):
                withhold(participant, held)
                await stack.enter_async_context(participant)
            yield await stack.enter_async_context(Client(**login("web"))), bank, address
            # Lets the acknowledgements reach the log.
            await asyncio.sleep(2)

    async with epoch() as (client, bank, _):
        _, profiles, notes = bank.states
        async with bank.client.transaction():
            await profiles["zoë"].update(lambda profile: vars(profile).update(vars(app.PROFILE)))
            await notes["a/b"].update(lambda notes: notes.extend(["one", ""]))

        async def deposit():
            facts["confirmed"] = participant_sdk.current_transaction().id
            for shop in shops:
                await client.call(shop, "sell")
            return {"balance": await client.call("bank", "add", **app.add("ida", 100))}

        await client.run(deposit, operation_id="deposit-é", request={"amount": 100})
        await client.transact(app.TRANSFER, operation_id="transfer")
    async with epoch() as (client, _, _):
        for name in ("completed", "compensated"):
            with contextlib.suppress(SagaCompensated):
                await (await client.start_saga(app.SAGAS[name], operation_id=name)).result()
    async with epoch() as (client, _, address):
        async with client.transaction() as transaction:
            facts["heuristic"] = transaction.id
            await client.call("lost", "add", **app.add("ida", 1))
        async with client.transaction() as transaction:
            held.add(facts.setdefault("unconfirmed", transaction.id))
            await client.call("bank", "add", **app.add("held", 300))
            for shop in shops:
                await client.call(shop, "sell")
        saga = await client.start_saga(app.SAGAS["unfinished"], operation_id="unfinished")
        facts["saga"] = saga.id
        while not (await saga.report()).results:
            await asyncio.sleep(0.05)
        if not options:
            await asyncio.sleep(2)
            await asyncio.to_thread(ask, "backup", folder / "backup", "--address", address)
    return facts


def dump(database, path):
    server = database.server
    command = ["pg_dump", "--inserts", "--no-owner", database.url]
    if server.scheme == "mysql":
        command = ["mariadb-dump", "--no-defaults", "--compact", "--hex-blob", "-h127.0.0.1"]
        command += [f"-P{server.port}", f"-u{server.user}", f"-p{server.password}"]
        command += ["--single-transaction", database.name]
    lines = subprocess.check_output(command, text=True).splitlines(keepends=True)
    # Comments, and commands that are meant for the servers' own clients.
    path.write_text("".join(t for t in lines if not t.startswith(("--", "\\", "/*", "\n"))))


async def main(target, scratch):
    print("Writing with", coordinator.__file__, participant_sdk.__file__)
    facts = {"sqlite": await tell_story(scratch, scratch / "bank", [])}
    for name in ("log", "backup", "bank"):
        [file] = (scratch / name).glob("*.sqlite*")
        (target / name).mkdir(parents=True)
        shutil.copy(file, target / name)
    with PostgresServer() as postgres, MariadbServer() as mariadb:
        log, state = postgres.create_database(), postgres.create_database()
        shops = [Database(server, app.DATABASE) for server in (postgres, mariadb)]
        for shop in shops:
            app.create_shop_database(shop.server)
            shop.query("create table items (sold integer)", "insert into items values (0)")
        facts["postgres"] = await tell_story(scratch / "pg", state.url, shops, "--log", log.url)
        [gid], [xid] = shops[0].prepared(), mariadb.query("xa recover format='SQL'")
        facts["branches"] = {"postgresql": gid, "mysql": xid[3]}
        for shop in shops:
            dump(shop, target / f"shop-{shop.server.scheme}.sql")
        dump(log, target / "log.sql")
        dump(state, target / "bank.sql")
    (target / "facts.json").write_text(json.dumps(facts, indent=2) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(sys.argv[1]), Path(scratch)))
