import asyncio
import subprocess
import sys

import pytest

from participant_sdk import Call, ResourceUnusable, StateStore, TransactionAborted
from participant_sdk.state import _postgres
from participant_sdk.state._postgres import FORMAT, PostgresStorage
from participant_sdk.state.storage import Changes
from participant_sdk.testing.contracts import RESOURCE_CHECKS, STORAGE_CHECKS
from tests.support.waiting import until
from tests.unit.participant_sdk.testing.test_contracts import subject

CUT_OFF = """
select pg_terminate_backend(pid, 10000) from pg_stat_activity
where datname = current_database() and application_name = 'txcoord state store'
"""


@pytest.fixture
async def storage_at():
    made = []

    def make(url, name="bank"):
        made.append(PostgresStorage(url, name))
        return made[-1]

    yield make
    for storage in made:
        await storage.close()


@pytest.mark.parametrize("check", STORAGE_CHECKS)
async def test_postgres_is_a_state_storage(check, postgres):
    await check(lambda: PostgresStorage(postgres.url, "bank"))


@pytest.mark.parametrize("check", RESOURCE_CHECKS)
async def test_a_store_in_postgres_is_a_resource(check, postgres):
    await check(subject(lambda: StateStore(postgres.url)))


async def test_stores_that_start_together_in_one_database_keep_apart(postgres, world, client):
    counters = [world.counter(name, StateStore(postgres.url)) for name in "abcd"]
    await asyncio.gather(*map(world.start, counters))
    await client.transact([Call(name, "add", {"amount": n}) for n, name in enumerate("abcd")])
    await world.stop(counters[2])
    await world.start(world.counter("c", StateStore(f" POSTGRES{postgres.url[10:]}\n")))
    assert [await client.call(name, "get") for name in "abcd"] == [0, 1, 2, 3]


async def test_a_second_process_takes_over_and_the_first_stops(postgres, world, client):
    first = await world.counter("a", StateStore(postgres.url)).__aenter__()
    await client.call("a", "set", value=5)
    await world.start(world.counter("a", StateStore(postgres.url)))
    with pytest.raises(ResourceUnusable, match="no longer belongs"):
        await first.wait()
    with pytest.raises(ResourceUnusable):
        await first.__aexit__()
    assert await client.transact([Call("a", "add", {"amount": 1})], attempts=20) == [6]


async def test_a_write_that_waited_behind_a_takeover_does_not_land(postgres, storage_at):
    storage = storage_at(postgres.url)
    await storage.open("id")
    with postgres.server.connect(postgres.name) as rival, rival.transaction():
        rival.execute("update txcoord_state_stores set owner = 'rival'")
        write = asyncio.create_task(storage.write(Changes(1, values={"k": "late"})))
        await until(lambda: postgres.query("select pid from pg_locks where not granted"))
    with pytest.raises(ResourceUnusable):
        await write
    assert postgres.query("table txcoord_state_entries") == []


async def test_an_owner_that_was_cut_off_does_not_depose_its_successor(postgres, storage_at):
    first, second = storage_at(postgres.url), storage_at(postgres.url)
    await first.open("id")
    postgres.query(CUT_OFF)
    with pytest.raises(ConnectionError):
        await first.write(Changes(1))
    await first.close()
    await second.open("other")
    with pytest.raises(ResourceUnusable, match="no longer belongs"):
        await first.open("id")
    await second.write(Changes(1, values={"k": "v"}))
    assert await second.read(["k"]) == {"k": "v"}


@pytest.mark.parametrize("is_late", [False, True], ids=["landed", "fenced"])
async def test_a_last_write_does_not_let_an_owner_that_was_cut_off_back(
    postgres, storage_at, is_late
):
    first, second = storage_at(postgres.url), storage_at(postgres.url)
    await first.open("id")
    postgres.query(f"{CUT_OFF} and query like '%txcoord_state_branches where%'")
    with pytest.raises(ConnectionError):
        await first.read(["k"])
    if not is_late:
        await first.write(Changes(1))
    await second.open("id")
    if is_late:
        with pytest.raises(ResourceUnusable):
            await first.write(Changes(1))
    await first.close()
    with pytest.raises(ResourceUnusable, match="no longer belongs"):
        await first.open("id")
    await second.write(Changes(2))


async def test_a_database_that_lost_an_acknowledged_write_is_noticed(postgres, storage_at):
    storage = storage_at(postgres.url)
    await storage.open("id")
    await storage.write(Changes(1))
    postgres.query("update txcoord_state_stores set position = 0")
    with pytest.raises(ResourceUnusable, match="older copy"):
        await storage.read([])


async def test_a_write_survives_a_kill_of_a_server_that_commits_lazily(
    private_postgres, storage_at
):
    database = private_postgres(synchronous_commit="off", wal_writer_delay="10s")
    storage = storage_at(f"{database.url}?synchronous_commit=off")
    await storage.open("id")
    await storage.write(Changes(1, values={"k": "v"}))
    database.server.restart()
    await storage.close()
    assert (await storage.open("other")).store_id == "id"
    assert await storage.read(["k"]) == {"k": "v"}


async def test_a_participant_waits_out_a_database_restart(private_postgres, world, client):
    database = private_postgres()
    database.server.kill()
    starting = asyncio.create_task(world.start(world.counter("a", StateStore(database.url))))
    await asyncio.to_thread(database.server.start)
    await starting
    await client.call("a", "set", value=5)
    database.server.kill()
    with pytest.raises(TransactionAborted) as caught:
        await client.transact([Call("a", "add", {"amount": 100})], attempts=1)
    assert database.server.password not in str(caught.value)
    await asyncio.to_thread(database.server.start)
    assert await client.transact([Call("a", "add", {"amount": 1})], attempts=20) == [6]


async def test_the_databases_encoding_and_collation_do_not_matter(postgres, storage_at):
    name = f"{postgres.name}_latin"
    options = "template template0 encoding latin1 locale_provider icu icu_locale 'en'"
    postgres.query(f"create database {name} {options}")
    storage = storage_at(postgres.server.url(name), "銀行")
    await storage.open("id")
    keys = ["B", "a", "a b", "ab", "é", "\uffff", "😀"]
    await storage.write(Changes(1, values={key: key for key in reversed(keys)}))
    assert await storage.keys("", 5) == keys[:5]
    assert await storage.read(keys) == {key: key for key in keys}


async def test_another_format_version_is_refused(postgres, storage_at):
    postgres.query(FORMAT.ddl, "update txcoord_state_format set version = 99")
    with pytest.raises(ResourceUnusable, match="format version 99"):
        await storage_at(postgres.url).open("id")


async def test_a_role_that_may_not_create_tables_is_given_the_ddl(postgres, storage_at):
    role, server = f"clerk_{postgres.name}", postgres.server
    postgres.query(
        f"create role {role} login password '{server.password}'",
        "revoke create on schema public from public",
    )
    storage = storage_at(postgres.url.replace("//postgres:", f"//{role}:"))
    with pytest.raises(ResourceUnusable, match="Grant the role") as caught:
        await storage.open("id")
    postgres.query(
        str(caught.value).partition("missing:")[2],
        f"grant select, insert, update, delete on all tables in schema public to {role}",
    )
    assert (await storage.open("id")).store_id == "id"


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("127.0.0.1:{port}/{name}", "password authentication failed"),
        ("127.0.0.1:port/{name}", "Check the URL"),
        ("127.0.0.1:{port}/{name}?sslmode=nonsense", "sslmode"),
    ],
)
async def test_a_wrong_url_is_explained_without_its_password(postgres, storage_at, rest, cause):
    url = "postgresql://postgres:Xyzzy@" + rest.format(
        port=postgres.server.port, name=postgres.name
    )
    with pytest.raises(ResourceUnusable, match=cause) as caught:
        await storage_at(url).open("id")
    assert "Xyzzy" not in str(caught.value)


async def test_a_start_gives_up_on_a_database_that_stays_down(
    private_postgres, storage_at, monkeypatch
):
    monkeypatch.setattr(_postgres, "START_WAIT_S", 0)
    database = private_postgres()
    database.server.stop()
    with pytest.raises(ResourceUnusable, match=f"{database.server.port}.*is running"):
        await storage_at(database.url).open("id")


def test_another_kind_of_url_is_refused_without_its_password():
    with pytest.raises(ValueError, match=r"postgresql://.*ida:\*\*\*@"):
        StateStore("mysql://ida:Xyzzy@127.0.0.1/shop")


def test_a_missing_driver_names_its_install_command():
    script = "import sys; sys.modules['asyncpg'] = None; import participant_sdk as sdk; "
    script += "sdk.StateStore('postgresql:///shop')"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install ".[postgres]"' in result.stderr
