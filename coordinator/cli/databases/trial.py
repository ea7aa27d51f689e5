"""Starts a real resource under a name of its own, and runs branches to each of their ends."""

import asyncio
import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from random import SystemRandom
from typing import TYPE_CHECKING

from coordinator.cli.databases import trial_stores
from coordinator.cli.databases.connection import Database, DatabaseFailed
from coordinator.cli.databases.findings import Finding
from participant_sdk._context.scope import ambient
from participant_sdk._participant.stand_in import StandIn
from participant_sdk.resource import LogMark
from participant_sdk.sql._base import tables
from txcoord.wire import ids

if TYPE_CHECKING:
    from participant_sdk.sql import Postgres, SQLAlchemy

_STEP_S = 30.0
_POLL_S = 0.02
_SUBJECT = re.compile(r'^(Participant "[^"]*" cannot use \S+|The database of "[^"]*"): ')


def try_out(database: Database) -> list[Finding]:
    had_tables, name = database.dialect.has_tables, trial_stores.new_name()
    findings: list[Finding] = []
    try:
        findings += _run(database, name)
    finally:
        # A failed trial may have outlasted the server's patience with an idle connection.
        database.hang_up()
        try:
            database.do(database.dialect.survey)
            trial_stores.remove(database, name)
            if not had_tables:
                trial_stores.drop_unused_tables(database)
        except DatabaseFailed as error:
            detail = f"The trial's rows or tables were left, and need no action: {error.cause}"
            findings.append(Finding("clean-up", "warn", detail))
    return findings


def _run(database: Database, name: str) -> Iterator[Finding]:
    trial = Trial(database, name)
    steps = {
        "start": (trial.start, "A participant can start."),
        "commit": (trial.commit, "A branch wrote, prepared and committed."),
        "rollback": (trial.roll_back, "Branches rolled back, before and after a prepare."),
        "read": (trial.read, "Branches that only read needed no prepare."),
        "recovery": (trial.recover, "A prepared branch was committed after a restart."),
        "housekeeping": (trial.forget, "The commits' markers were deleted."),
    }
    try:
        for check, (step, success) in steps.items():
            try:
                database.wait(asyncio.wait_for(step(), _STEP_S))
            except DatabaseFailed as error:
                yield _failure(database, check, error)
                return
            yield Finding(check, "ok", success)
    finally:
        database.wait(trial.close())


def _failure(database: Database, check: str, error: DatabaseFailed) -> Finding:
    detail, fix = _SUBJECT.sub("", error.cause), error.advice
    detail, needs_tables, _ = detail.partition(" Have an administrator run:")
    if needs_tables or ("txcoord_" in detail and "Grant the" in str(error)):
        fix = tables.ddl(database.dialect.name, database.role())
    return Finding(check, "fail", detail, fix)


@dataclass(eq=False, repr=False)
class Trial:
    """Its branches write only to txcoord's own table, under the trial's own store id."""

    _database: Database
    _name: str
    resource: "Postgres | SQLAlchemy" = field(init=False)

    async def start(self) -> None:
        self.resource = self._database.new_resource()
        self._stand_in = StandIn(self._name, self.resource)
        random = SystemRandom()
        self._stand_in.log = log = LogMark(ids.new_identity(random), ids.new_identity(random), 1)
        await self.resource.open(self._stand_in)
        self._store_id = (await self.resource.scan()).store_id
        await self.resource.bind(log)

    async def close(self) -> None:
        if hasattr(self, "resource"):
            await self.resource.close()

    async def commit(self) -> None:
        await self._commit(*await self._prepare())

    async def roll_back(self) -> None:
        for run in (self._write, self._prepare):
            transaction_id, row = await run()
            await self.resource.rollback(transaction_id)
            found = await self.resource.scan()
            _expect(not found.prepared and row not in found.applied, "A rollback did not undo it.")

    async def read(self) -> None:
        for read_only in (True, False):
            with self._transaction(read_only=read_only) as transaction_id:
                await self._execute(f"SELECT 1 FROM {tables.APPLIED} WHERE store_id = 'none'")
            _expect(not await self.resource.prepare(transaction_id), "A read passed for a write.")
            await self.resource.rollback(transaction_id)

    async def recover(self) -> None:
        transaction_id, row = await self._prepare()
        await self.resource.close()
        await self.resource.open(self._stand_in)
        prepared = (await self.resource.scan()).prepared
        _expect(transaction_id in prepared, "A prepared branch did not outlast its connection.")
        await self._commit(transaction_id, row)

    async def forget(self) -> None:
        first, *rest = (await self.resource.scan()).applied
        # The resource only logs why it failed, so send its statement once from here.
        async with self._database.connection() as connection:
            await self._database.dialect.survey(connection)
            await self._database.ledger.forget(connection, self._store_id, [first])
        await self.resource.forget(rest)
        while (await self.resource.scan()).applied:
            await asyncio.sleep(_POLL_S)

    @contextlib.contextmanager
    def _transaction(self, *, read_only: bool = False) -> Iterator[str]:
        """A new one is ambient inside. The caller then has the resource end its branch."""
        transaction_id = self._stand_in.begin()
        with ambient(self._stand_in.scope(transaction_id, read_only)):
            yield transaction_id
        self._stand_in.end_work(transaction_id)

    async def _write(self) -> tuple[str, str]:
        """Returns the ids of the transaction, and of the row that it wrote."""
        row = self._stand_in.new_transaction_id()
        insert = f"INSERT INTO {tables.APPLIED} VALUES ('{self._store_id}', '{row}')"
        with self._transaction() as transaction_id:
            await self._execute(insert)
        return transaction_id, row

    async def _prepare(self) -> tuple[str, str]:
        transaction_id, row = await self._write()
        _expect(await self.resource.prepare(transaction_id), "A write passed for a read.")
        return transaction_id, row

    async def _commit(self, transaction_id: str, row: str) -> None:
        while not (answers := await self.resource.commit([transaction_id])):
            await asyncio.sleep(_POLL_S)
        found = await self.resource.scan()
        _expect(answers[transaction_id] and row in found.applied, "A commit lost its write.")

    async def _execute(self, sql: str) -> None:
        resource = self.resource
        if not hasattr(resource, "engine"):
            async with resource.connection() as driver:
                await driver.execute(sql)
        elif resource.engine.dialect.is_async:
            async with resource.connection() as connection:
                await connection.exec_driver_sql(sql)
        else:

            def in_thread() -> None:
                with resource.connection() as connection:
                    connection.exec_driver_sql(sql)

            await asyncio.to_thread(in_thread)


def _expect(is_true: bool, otherwise: str) -> None:
    if not is_true:
        raise RuntimeError(otherwise)
