"""One way to drive every SQL resource, on a table of integers by key."""

import asyncio
import contextlib

import pytest
from sqlalchemy import Engine, create_engine
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.util import await_only, greenlet_spawn

from participant_sdk import TransactionOption
from participant_sdk.sql import Postgres, SQLAlchemy
from tests.support.databases import is_pooled_by_transaction
from tests.support.waiting import until

ON_POSTGRES = ["Postgres", "asyncpg", "psycopg", "psycopg_async", "psycopg2"]
ON_MARIADB = ["asyncmy", "pymysql"]
# PgBouncer in transaction mode needs these.
_UNPREPARED = {
    "Postgres": {"statement_cache_size": 0},
    "asyncpg": {
        "statement_cache_size": 0,
        "prepared_statement_cache_size": 0,
        "prepared_statement_name_func": lambda: "",
    },
    "psycopg": {"prepare_threshold": None},
    "psycopg_async": {"prepare_threshold": None},
}
# PgBouncer 1.18 can crash when a client hangs up just after it has asked for a cancellation.
CANCELLING_ASYNCPG = pytest.param("asyncpg", marks=pytest.mark.direct)


def drivers(*usual):
    """Runs a test on these, and with `--matrix` on all the others too."""
    return pytest.mark.parametrize(
        "driver",
        [
            pytest.param(driver, marks=() if driver in usual else pytest.mark.matrix)
            for driver in (*ON_POSTGRES, *ON_MARIADB)
        ],
    )


every_driver = drivers("Postgres", "asyncpg", "psycopg", "psycopg2", *ON_MARIADB)
# Both resources, both servers, and both threads and tasks.
three_drivers = drivers("Postgres", "psycopg", "asyncmy")
both_servers = drivers("Postgres", "pymysql")


def make_resource(driver, url, pool_size=5, **options):
    arguments = dict(_UNPREPARED.get(driver, {})) if is_pooled_by_transaction(url) else {}
    if driver == "Postgres":
        return Postgres(url, pool_size=pool_size, **arguments | options)
    create = create_engine if driver in ("psycopg", "psycopg2", "pymysql") else create_async_engine
    url = url.replace("://", f"+{driver}://", 1)
    if driver == "pymysql":
        # Without TLS, whose set-up is most of the cost of connecting.
        arguments["ssl_disabled"] = True
    engine = create(url, pool_size=pool_size, max_overflow=0, connect_args=arguments)
    return SQLAlchemy(engine, **options)


async def in_block(resource, body):
    """Calls `body(run)` in one block. `run(sql)` blocks, and returns the rows of a SELECT."""
    if isinstance(resource, Postgres):
        async with resource.connection() as connection:

            def run(sql):
                if not sql.startswith("select"):
                    return await_only(connection.execute(sql))
                return [tuple(row) for row in await_only(connection.fetch(sql))]

            return await greenlet_spawn(body, run)

    def with_connection(connection):
        def run(sql):
            result = connection.exec_driver_sql(sql)
            return [tuple(row) for row in result] if result.returns_rows else None

        return body(run)

    def in_thread():
        with resource.connection() as connection:
            return with_connection(connection)

    if isinstance(resource.engine, Engine):
        return await asyncio.to_thread(in_thread)
    async with resource.connection() as connection:
        return await connection.run_sync(with_connection)


async def execute(resource, *statements):
    """Runs them in one block, and returns the last one's rows."""
    return await in_block(resource, lambda run: [run(sql) for sql in statements][-1])


def add(amount, key="a"):
    return f"update numbers set n = n + {amount} where k = '{key}'"


def select(key="a"):
    return f"select n from numbers where k = '{key}'"


class Site:
    """A database with the table, and participants on it."""

    def __init__(self, world, driver, database):
        self.world, self.driver, self.database = world, driver, database
        self.is_postgres = driver in ON_POSTGRES
        create_numbers(database)

    def participant(self, name="db", url=None, **options):
        """Not yet started. It has the methods `add` and `get`."""
        resource = make_resource(self.driver, url or self.database.url, **options)
        participant = self.world.participant(name, resource)

        @participant.method(TransactionOption.CREATE_OR_JOIN, name="add")
        async def add_(amount: int, key: str = "a") -> None:
            await execute(resource, add(amount, key))

        @participant.method(read_only=True)
        async def get(key: str = "a") -> int:
            return (await execute(resource, select(key)))[0][0]

        return participant

    async def start(self, name="db", **options):
        """Starts a participant, and returns its resource."""
        self.last = await self.world.start(self.participant(name, **options))
        return self.last.resource

    def value(self, key="a"):
        return self.database.value(select(key))

    def markers(self):
        return self.database.value("select count(*) from txcoord_applied")

    async def lock_waiters(self, count=1):
        query = (
            "select count(*) from pg_stat_activity "
            "where datname = current_database() and wait_event_type = 'Lock'"
            if self.is_postgres
            else "select count(*) from information_schema.processlist "
            "where db = database() and info like 'update numbers%'"
        )
        await until(lambda: self.database.value(query) == count)

    async def audit(self, **values):
        """Nothing is prepared, nothing is locked, and the keys have these values."""

        def is_free():
            with contextlib.suppress(Exception):
                return self.database.query("select k from numbers for update nowait")

        await until(lambda: not self.database.prepared() and is_free())
        assert {key: self.value(key) for key in values} == values


def create_numbers(database):
    database.query(
        "create table numbers (k varchar(20) primary key, n integer not null)",
        "insert into numbers values ('a', 0), ('b', 0), ('c', 0)",
    )


def reply_promptly(monkeypatch, wait_s=0.05):
    """A commit waits only this long for branches that a test holds back, local or not."""
    for module in ("coordinator.core.transactions.confirmations", "participant_sdk._context.root"):
        monkeypatch.setattr(f"{module}.CONFIRMATION_WAIT_S", wait_s)


def hold_back(resource, method):
    """Makes calls of the resource's method wait. Returns the function that lets them go on."""
    original, is_open = getattr(resource, method), asyncio.Event()

    async def waiting(*arguments):
        await is_open.wait()
        return await original(*arguments)

    setattr(resource, method, waiting)
    return is_open.set
