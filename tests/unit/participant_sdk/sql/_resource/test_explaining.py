"""Each error names the database and the way out, and none shows a password."""

import re
import socket
import subprocess
import sys
import traceback

import pytest
import sqlalchemy as sa

from participant_sdk import ResourceUnusable, TransactionAborted
from participant_sdk.sql import Postgres, SQLAlchemy, ddl
from tests.support.sql import add, both_servers, every_driver, execute, make_resource
from tests.support.waiting import until

only_mariadb = pytest.mark.parametrize("driver", ["pymysql"])
only_postgres = pytest.mark.parametrize("driver", ["Postgres"])


async def refusal(world, resource, password):
    with pytest.raises(ResourceUnusable) as raised:
        await world.start(world.participant("stock", resource))
    assert password not in "".join(traceback.format_exception(raised.value)) + repr(resource)
    assert str(raised.value).startswith('Participant "stock" cannot use ')
    return str(raised.value)


@every_driver
@pytest.mark.direct
async def test_a_database_that_cannot_be_reached_is_named_with_the_fix(driver, database, world):
    password, port = database.server.password, str(database.server.port)
    wrong = password[::-1]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for url, secret, fix in [
            (database.url.replace(password, wrong), wrong, "user and password"),
            (database.url + "x", password, "Create the database"),
            (database.url.replace(f":{port}/", f":{closed.getsockname()[1]}/"), password, "runs"),
        ]:
            message = await refusal(world, make_resource(driver, url), secret)
            assert fix in message and ":***@127.0.0.1:" in message


@only_postgres
async def test_a_url_with_an_unescaped_password_does_not_show_it(database, world):
    password = database.server.password
    url = database.url.replace(f"postgres:{password}", f"127.0.0.1:{password}/x")
    assert "URL" in await refusal(world, Postgres(url), password)


@only_postgres
async def test_a_url_as_people_type_it_works(site, client):
    await site.start(url=f" {site.database.url.replace('postgresql', 'Postgres+asyncpg', 1)}\r\n")
    await client.call("db", "add", amount=1)


@only_postgres
async def test_postgres_without_prepared_transactions_says_what_to_set(private_postgres, world):
    database = private_postgres(max_prepared_transactions=0)
    message = await refusal(world, Postgres(database.url), database.server.password)
    assert "max_prepared_transactions = 0" in message and "restart" in message


@pytest.mark.parametrize("driver", ["pymysql"])
async def test_mariadb_that_may_lose_a_prepare_is_refused(driver, database, world):
    database.query("set global innodb_flush_log_at_trx_commit = 2")
    try:
        resource = make_resource(driver, database.url)
        assert "Set it to 1" in await refusal(world, resource, database.server.password)
    finally:
        database.query("set global innodb_flush_log_at_trx_commit = 1")


@both_servers
async def test_a_role_that_may_not_create_tables_works_from_the_printed_ddl(site, world, client):
    server, user = site.database.server, f"app_{site.database.name}"
    role = user if site.is_postgres else f"'{user}'@'127.0.0.1'"
    way = "password" if site.is_postgres else "identified by"
    site.database.query(
        f"create user {role} {way} '{server.password}'",
        f"grant select, update on numbers to {role}",
        *(["revoke create on schema public from public"] if site.is_postgres else []),
    )
    url = site.database.url.replace(f"//{server.user}:", f"//{user}:")
    message = await refusal(world, make_resource(site.driver, url), server.password)
    printed = message[message.index("CREATE TABLE") :]
    assert printed.strip() == ddl(server.scheme).strip()
    site.database.query(*re.findall(r"[^;]+(?=;)", printed.replace("your_role", role)))
    await site.start(url=url)
    await client.call("db", "add", amount=1)
    await until(lambda: site.markers() == 0)


@both_servers
async def test_tables_of_another_version_are_left_alone(site, world):
    await site.start("stock")
    await world.stop(site.last)
    site.database.query("update txcoord_stores set version = 2")
    resource = make_resource(site.driver, site.database.url)
    assert "format version 2" in await refusal(world, resource, site.database.server.password)


@only_postgres
async def test_one_resource_serves_one_participant(site, world, client):
    db = await site.start()
    with pytest.raises(ResourceUnusable, match='"db" already runs on the resource'):
        await world.start(world.participant("other", db))
    await client.call("db", "add", amount=1)


def engine(**options):
    return sa.create_engine("postgresql+psycopg://ida:hunter2@127.0.0.1/x", **options)


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: Postgres("mysql://ida:hunter2@127.0.0.1/x"), "postgresql:// URL"),
        (lambda: Postgres(None), "not NoneType"),
        (lambda: Postgres("postgresql://", pool_size=0), "pool_size"),
        (lambda: Postgres("postgresql://", isolation="snapshot"), "repeatable read"),
        (lambda: Postgres("postgresql://", lock_acquire_timeout="5s"), "in seconds"),
        (lambda: SQLAlchemy("postgresql://ida:hunter2@127.0.0.1/x"), "create_engine"),
        (lambda: SQLAlchemy(sa.create_engine("sqlite://")), "not sqlite"),
        (lambda: SQLAlchemy(engine(poolclass=sa.StaticPool)), "poolclass"),
        (lambda: SQLAlchemy(engine(), session_options={"twophase": True}), "twophase"),
        (
            lambda: SQLAlchemy(engine().execution_options(isolation_level="AUTOCOMMIT")),
            "isolation=",
        ),
        (lambda: ddl("oracle"), "postgresql, mariadb or mysql"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(make, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint) as raised:
        make()
    assert "hunter2" not in str(raised.value)


def test_a_missing_driver_names_its_install_command():
    program = """
import sys
sys.modules["asyncpg"] = sys.modules["sqlalchemy"] = None
import participant_sdk.sql as sql
for name in ("Postgres", "SQLAlchemy"):
    try:
        getattr(sql, name)
    except ImportError as error:
        print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert 'pip install ".[postgres]"' in output and 'pip install ".[sqlalchemy]"' in output


@only_mariadb
async def test_markers_are_deleted_under_sql_safe_updates(site, client):
    site.database.query("set global sql_safe_updates = 1, global sql_select_limit = 1")
    try:
        await site.start()
        await client.call("db", "add", amount=1)
        count = "select count(*) from txcoord_applied limit 1"
        await until(lambda: site.database.value(count) == 0)
    finally:
        site.database.query("set global sql_safe_updates = 0, global sql_select_limit = default")
    await site.audit(a=1)


@pytest.mark.parametrize("driver", ["Postgres"])
async def test_housekeeping_that_keeps_failing_is_reported(site, client, caplog):
    await site.start()
    site.database.query(
        "create function refuse() returns trigger language plpgsql "
        "as $$ begin raise 'no deleting'; end $$",
        "create trigger refuse before delete on txcoord_applied "
        "for each row when (old.store_id <> '') execute function refuse()",
    )
    await client.call("db", "add", amount=1)
    await until(lambda: "to delete the rows of finished commits" in caplog.text)
    assert "no deleting" in caplog.text


@only_mariadb
async def test_a_mariadb_that_is_or_becomes_read_only_gets_no_work(site, client):
    user, server = f"app_{site.database.name}", site.database.server
    site.database.query(
        f"create user {user} identified by '{server.password}'",
        f"grant all on {site.database.name}.* to {user}",
    )
    url = site.database.url.replace(f"//{server.user}:", f"//{user}:")
    db = await site.start(url=url, pool_size=1)

    def connection_id():
        return client.run(lambda: execute(db, add(1), "select connection_id()"))

    before = await connection_id()
    site.database.query("set global read_only = 1")
    try:
        with pytest.raises(TransactionAborted, match="has read_only on") as raised:
            await connection_id()
        assert raised.value.retryable
        with pytest.raises(ResourceUnusable, match="has read_only on"):
            await site.start("other")
    finally:
        site.database.query("set global read_only = 0")
    assert await connection_id() != before
    await site.audit(a=2)
