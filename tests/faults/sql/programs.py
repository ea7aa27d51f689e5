"""What the SQL cluster's processes run. A URL with a driver means SQLAlchemy, on that driver."""

import asyncio
import contextlib
import logging
import os
import secrets
import signal
import socket
import tempfile

import msgspec
import sqlalchemy
import uvloop
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from participant_sdk import (
    Participant,
    ResourceUnusable,
    TransactionAborted,
    TransactionError,
)
from participant_sdk.sql import Postgres, SQLAlchemy
from participant_sdk.state import _postgres
from tests.faults import traps
from tests.faults.programs import offer_leftovers
from tests.support.waiting import PATIENCE_S
from tests.support.workloads import install_on
from tests.support.workloads.history import Row

TABLES = (
    "create table lists (name varchar(64) primary key, body text not null)",
    "create table receipts (id varchar(64) primary key)",
    "create table outsider (n integer)",
)
# MariaDB shows no waits, so each deadlock across it costs this long.
_LOCK_TIMEOUT_S = 1
_EMPTY = msgspec.json.encode(Row()).decode()


class SqlLists:
    """Each operation is a generator of statements, so that one serves every driver."""

    def __init__(self, url):
        scheme = url.partition(":")[0]
        if scheme == "postgresql":
            self.resource = Postgres(url, lock_acquire_timeout=_LOCK_TIMEOUT_S)
        else:
            create = create_async_engine if "async" in scheme else sqlalchemy.create_engine
            engine = create(url, pool_size=20)
            self.resource = SQLAlchemy(engine, lock_acquire_timeout=_LOCK_TIMEOUT_S)
        is_mysql = scheme.startswith("mysql")
        self._if_there = "duplicate key update name = name" if is_mysql else "conflict do nothing"

    async def read(self, key):
        def script():
            body = yield "select body from lists where name = $1", key
            return msgspec.json.decode(body or _EMPTY, type=Row)

        return await self._run(script())

    async def update(self, key, change):
        def script():
            yield f"insert into lists values ($1, $2) on {self._if_there}", key, _EMPTY
            body = yield "select body from lists where name = $1 for update", key
            change(row := msgspec.json.decode(body, type=Row))
            yield (
                "update lists set body = $2 where name = $1",
                key,
                msgspec.json.encode(row).decode(),
            )

        await self._run(script())

    async def add_receipt(self, receipt):
        def script():
            yield "insert into receipts values ($1)", receipt

        await self._run(script())

    async def _run(self, script):
        value = None
        if isinstance(self.resource, Postgres):
            async with self.resource.connection() as connection:
                while isinstance(step := _next(script, value), tuple):
                    value = await connection.fetchval(*step)
                return step
        if isinstance(self.resource.engine, AsyncEngine):
            async with self.resource.connection() as connection:
                return await connection.run_sync(_run_on, script)

        def in_thread():
            with self.resource.connection() as connection:
                return _run_on(connection, script)

        return await asyncio.to_thread(in_thread)


def _next(script, value):
    try:
        return script.send(value)
    except StopIteration as end:
        return end.value


def _run_on(connection, script):
    value = None
    while isinstance(step := _next(script, value), tuple):
        sql, *values = step
        named = {f"p{number}": each for number, each in enumerate(values, start=1)}
        result = connection.execute(sqlalchemy.text(sql.replace("$", ":p")), named)
        value = result.scalar() if result.returns_rows else None
    return step


def _replica(name, url, address):
    lists = SqlLists(url)
    for method, step in (("prepare", "prepare"), ("commit", "commit"), ("forget", "end")):
        traps.watch(lists.resource, method, lambda _, step=step: [step])
    participant = Participant(name, lists.resource, address=address)
    install_on(participant, lists)
    offer_leftovers(participant)
    return participant, lists


def _become_a_newcomer(folder):
    """Each start has another host name and an empty disk."""
    os.chdir(tempfile.mkdtemp(dir=folder))
    host = secrets.token_hex(4)
    os.environ.update(HOME=os.getcwd(), TMPDIR=os.getcwd(), HOSTNAME=host)
    socket.gethostname = lambda: host
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")


def process(_, location, address):
    """Serves one database, or both. With both, it also runs transactions of its own."""
    folder, urls = location
    _become_a_newcomer(folder)
    replicas = [_replica(name, url, address) for name, url in urls.items()]
    uvloop.run(_serve(replicas, f"{folder}/receipts"))


async def _serve(replicas, path):
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    async with contextlib.AsyncExitStack() as stack:
        for participant, _ in replicas:
            await _start(participant, stack)
        if len(replicas) > 1:
            await _write_receipts(replicas, path, stop)
        await stop.wait()


async def _start(participant, stack):
    """A start fails while the database is down. A supervisor would repeat it, as this does."""
    while True:
        try:
            return await stack.enter_async_context(participant)
        except ResourceUnusable as error:
            logging.warning("%s", error)
            await asyncio.sleep(0.2)


def wait_long_for_a_database():
    """A hook for state stores, since an outage on a loaded machine may last."""
    _postgres.START_WAIT_S = PATIENCE_S


async def _write_receipts(replicas, path, stop):
    """Notes each definite answer in the file, and rests while there is no such file."""
    client = replicas[0][0].client
    while not stop.is_set():
        await asyncio.sleep(0.005)
        if not os.path.exists(path):
            continue
        receipt, answer = secrets.token_hex(8), "committed"
        try:
            async with client.transaction(timeout=2):
                for _, lists in replicas:
                    await lists.add_receipt(receipt)
        except TransactionAborted:
            answer = "aborted"
        except TransactionError:
            continue
        with contextlib.suppress(FileNotFoundError):
            file = os.open(path, os.O_WRONLY | os.O_APPEND)
            os.write(file, f"{receipt} {answer}\n".encode())
            os.close(file)
