"""What a database holds for txcoord: its stores, their prepared branches, and the evidence."""

import asyncio
import hashlib
import secrets
from collections.abc import Collection, Sequence
from typing import NamedTuple

from participant_sdk.resource import LogMark
from participant_sdk.sql import tables
from participant_sdk.sql._base.connection import SqlConnection as Line
from participant_sdk.sql._dialects.dialect import Dialect, Unfit
from participant_sdk.sql.gids import Gid
from txcoord.storage.formats import Unusable

# MariaDB lists a branch as free a moment before its closing connection has let go of it. A commit
# in that moment is answered with OK, and does nothing.
_LET_GO_S = 0.1
_MARKERS_PER_DELETE = 500


class Store(NamedTuple):
    """One participant name on one database. All of its replicas share it."""

    name: str
    store_id: str
    position: int
    log: LogMark


class Ledger:
    """Every method takes an idle line. Call `dialect.survey` or `enrol` first."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect

    # Stores

    async def enrol(self, line: Line, name: str) -> Store:
        """Creates or migrates the tables, and adds the name's row. Replicas may race to do so."""
        dialect, version = self._dialect, tables.FORMAT.version
        await dialect.survey(line)
        await dialect.check(line)
        await self._migrate(line)
        if store := await self.store(line, name):
            return store
        try:
            await dialect.write(
                line,
                f"INSERT INTO {dialect.stores} (name, version, seed) "
                f"VALUES ({dialect.literal(name)}, {version}, '{secrets.token_hex(16)}')",
            )
        except Exception:
            if not await self.store(line, name):
                raise
        return await self.enrol(line, name)

    async def _migrate(self, line: Line) -> None:
        dialect = self._dialect
        if not (statements := await self._pending(line)):
            return
        try:
            await dialect.write(line, *statements)
        except Exception as error:
            await dialect.survey(line)
            if await self._pending(line):
                advice = f"{dialect.advice(error)} ".lstrip()
                cause = str(error).partition("\n")[0]
                problem, script = "missing, and could not be created", tables.ddl(dialect.name)
                if dialect.has_tables:
                    problem, script = "old, and could not be migrated", ";\n".join(statements) + ";"
                raise Unfit(
                    f"its tables are {problem} ({cause}). {advice}"
                    f"Have an administrator run:\n\n{script}"
                ) from None
        await dialect.survey(line)

    async def _pending(self, line: Line) -> list[str]:
        """The tables are shared, so the newest row of any name gives their version."""
        dialect = self._dialect
        if not dialect.has_tables:
            return tables.migration(dialect.name)
        rows = await dialect.read(line, f"SELECT version, name FROM {dialect.stores}")
        return self._migration(max(row[0] for row in rows)) if rows else []

    def _migration(self, found: int) -> list[str]:
        try:
            return tables.migration(self._dialect.name, found)
        except Unusable as error:
            raise Unfit(str(error)) from None

    async def is_same_database(self, line: Line) -> bool:
        """For a new connection. Raises Unfit if the server's settings no longer do."""
        now = type(self._dialect)()
        await now.survey(line)
        await now.check(line)
        return now.has_tables and now.location == self._dialect.location

    async def refresh(self, line: Line) -> None:
        await self._dialect.refresh(line)

    async def await_standby(self, line: Line) -> None:
        await self._dialect.await_standby(line)

    async def store(self, line: Line, name: str) -> Store | None:
        return next(iter(await self._stores(line, self._named(name))), None)

    async def stores(self, line: Line) -> list[Store]:
        return await self._stores(line, "") if self._dialect.has_tables else []

    def _named(self, name: str) -> str:
        return f"WHERE name = {self._dialect.literal(name)}"

    async def _stores(self, line: Line, where: str) -> list[Store]:
        dialect = self._dialect
        stores = []
        for row in await dialect.read(
            line,
            "SELECT version, name, seed, store_position, log_id, epoch_id, log_position "
            f"FROM {dialect.stores} {where}",
        ):
            version, name, seed, position, log_id, epoch_id, log_position = row
            self._migration(version)  # refuses a newer format
            # A copy of the database beside the original must not pass for a replica of it.
            digest = hashlib.sha256(f"{_text(seed)}/{dialect.location}".encode()).hexdigest()
            log = LogMark(_text(log_id), _text(epoch_id), log_position)
            stores.append(Store(_text(name), digest[:16], position, log))
        return stores

    async def bind(self, line: Line, name: str, log: LogMark, seen: LogMark) -> None:
        """Does nothing if the store has since been bound to an epoch other than these two."""
        literal = self._dialect.literal
        await self._update(
            line,
            name,
            f"log_id = {literal(log.log_id)}, epoch_id = {literal(log.epoch_id)}, "
            f"log_position = {log.position:d}",
            f" AND epoch_id IN ({literal(seen.epoch_id)}, {literal(log.epoch_id)})",
        )

    async def advance(self, line: Line, name: str, log: LogMark, steps: int) -> None:
        """Moves the store's position and, within the bound epoch, its mark. Always flushes."""
        await self._update(
            line,
            name,
            f"store_position = store_position + {steps:d}, log_position = CASE WHEN epoch_id = "
            f"{self._dialect.literal(log.epoch_id)} THEN greatest(log_position, {log.position:d}) "
            "ELSE log_position END",
        )

    async def _update(self, line: Line, name: str, changes: str, condition: str = "") -> None:
        dialect, where = self._dialect, self._named(name) + condition
        await dialect.write(
            line, f"UPDATE {dialect.stores} SET flushes = flushes + 1, {changes} {where}"
        )

    # Branches

    async def prepared(self, line: Line, store_id: str) -> list[str]:
        gids = await self._dialect.prepared(line)
        return [gid.transaction_id for gid in gids if gid.store_id == store_id]

    async def applied(self, line: Line, store_id: str) -> list[str]:
        query = f"SELECT transaction_id FROM {self._dialect.applied} WHERE store_id = '{store_id}'"
        rows = await self._dialect.read(line, query)
        return [_text(transaction_id) for (transaction_id,) in rows]

    async def commit(
        self, line: Line, store_id: str, transaction_ids: Collection[str]
    ) -> dict[str, bool]:
        """Answers as `Resource.commit` does, and goes by the marker alone (rule 13)."""
        held = await self._finish(line, store_id, transaction_ids, commit=True)
        answers = {}
        for transaction_id in transaction_ids:
            if transaction_id not in held:
                answer = await self._dialect.is_applied(line, Gid(store_id, transaction_id))
                if answer is not None:
                    answers[transaction_id] = answer
        if any(answers.values()):
            # A marker shows as soon as its commit stops waiting, whether or not it was replicated.
            await self._dialect.await_standby(line)
        return answers

    async def rollback(
        self, line: Line, store_id: str, transaction_ids: Collection[str]
    ) -> set[str]:
        """Returns the branches that are still prepared, since another connection holds them."""
        return await self._finish(line, store_id, transaction_ids, commit=False)

    async def _finish(
        self, line: Line, store_id: str, transaction_ids: Collection[str], *, commit: bool
    ) -> set[str]:
        dialect = self._dialect
        wanted = set(transaction_ids)
        listed = [t for t in await self.prepared(line, store_id) if t in wanted]
        if listed and dialect.pins_prepared:
            await asyncio.sleep(_LET_GO_S)
        refused = set()
        for transaction_id in listed:
            try:
                await dialect.finish_orphan(line, Gid(store_id, transaction_id), commit=commit)
            except Exception as error:
                if not dialect.is_not_ours_to_finish(error):
                    raise
                refused.add(transaction_id)
        return refused.intersection(await self.prepared(line, store_id)) if refused else refused

    async def forget(self, line: Line, store_id: str, transaction_ids: Sequence[str]) -> None:
        for start in range(0, len(transaction_ids), _MARKERS_PER_DELETE):
            some = transaction_ids[start : start + _MARKERS_PER_DELETE]
            await self._dialect.write(line, self._dialect.delete_markers(store_id, some))


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else bytes(value).decode()
