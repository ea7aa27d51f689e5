"""What a database holds for txcoord: its stores, their prepared branches, and the evidence."""

import asyncio
import hashlib
import secrets
from collections.abc import Collection, Sequence
from typing import NamedTuple

from participant_sdk.resource import LogMark
from participant_sdk.sql._base import tables
from participant_sdk.sql._base.connection import SqlConnection
from participant_sdk.sql._base.gids import Gid
from participant_sdk.sql._dialects.dialect import Dialect, Unfit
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
    """Every method takes an idle connection. Call `dialect.survey` or `enrol` first."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect

    # Stores

    async def enrol(self, connection: SqlConnection, name: str) -> Store:
        """Creates or migrates the tables, and adds the name's row. Replicas may race to do so."""
        dialect, version = self.dialect, tables.FORMAT.version
        await dialect.survey(connection)
        await dialect.check(connection)
        await self._migrate(connection)
        if store := await self.store(connection, name):
            return store
        try:
            await dialect.write(
                connection,
                f"INSERT INTO {dialect.stores} (name, version, seed) "
                f"VALUES ({dialect.literal(name)}, {version}, '{secrets.token_hex(16)}')",
            )
        except Exception:
            if not await self.store(connection, name):
                raise
        return await self.enrol(connection, name)

    async def _migrate(self, connection: SqlConnection) -> None:
        dialect = self.dialect
        if not (statements := await self._pending(connection)):
            return
        try:
            await dialect.write(connection, *statements)
        except Exception as error:
            await dialect.survey(connection)
            if await self._pending(connection):
                advice = f"{dialect.advice(error)} ".lstrip()
                cause = str(error).partition("\n")[0]
                problem, script = "missing, and could not be created", tables.ddl(dialect.name)
                if dialect.has_tables:
                    problem, script = "old, and could not be migrated", ";\n".join(statements) + ";"
                raise Unfit(
                    f"its tables are {problem} ({cause}). {advice}"
                    f"Have an administrator run:\n\n{script}"
                ) from None
        await dialect.survey(connection)

    async def _pending(self, connection: SqlConnection) -> list[str]:
        """The tables are shared, so the newest row of any name gives their version."""
        dialect = self.dialect
        if not dialect.has_tables:
            return tables.migration(dialect.name)
        rows = await dialect.read(connection, f"SELECT version, name FROM {dialect.stores}")
        return self._migration(max((row[0] for row in rows), default=1))

    def _migration(self, found: int) -> list[str]:
        try:
            return tables.migration(self.dialect.name, found)
        except Unusable as error:
            raise Unfit(str(error)) from None

    async def is_same_database(self, connection: SqlConnection) -> bool:
        """For a new connection. Raises Unfit if the server's settings no longer do."""
        now = type(self.dialect)()
        await now.survey(connection)
        await now.check(connection)
        return now.has_tables and now.location == self.dialect.location

    async def store(self, connection: SqlConnection, name: str) -> Store | None:
        return next(iter(await self._stores(connection, self._named(name))), None)

    async def reread(self, connection: SqlConnection, store: Store) -> Store | None:
        """None if another store has taken its name."""
        now = await self.store(connection, store.name)
        return now if now and now.store_id == store.store_id else None

    async def stores(self, connection: SqlConnection) -> list[Store]:
        rows = await self._stores(connection, "") if self.dialect.has_tables else []
        return [store for store in rows if store.name]

    def _named(self, name: str) -> str:
        return f"WHERE name = {self.dialect.literal(name)}"

    async def _stores(self, connection: SqlConnection, where: str) -> list[Store]:
        dialect = self.dialect
        stores = []
        for row in await dialect.read(
            connection,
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

    async def bind(self, connection: SqlConnection, name: str, log: LogMark, seen: LogMark) -> None:
        """Does nothing if the store has since been bound to an epoch other than these two."""
        log_id, epoch_id, seen_id = map(self.dialect.literal, (*log[:2], seen.epoch_id))
        changes = f"log_id = {log_id}, epoch_id = {epoch_id}, log_position = {log.position:d}"
        condition = f" AND epoch_id IN ({seen_id}, {epoch_id})"
        await self.dialect.write(connection, self._update(name, changes) + condition)

    async def advance(self, connection: SqlConnection, name: str, log: LogMark, steps: int) -> None:
        """Moves the store's position and, within the bound epoch, its mark. Always flushes."""
        changes = (
            f"store_position = store_position + {steps:d}, log_position = CASE WHEN epoch_id = "
            f"{self.dialect.literal(log.epoch_id)} THEN greatest(log_position, {log.position:d}) "
            "ELSE log_position END"
        )
        await self.dialect.write(connection, self._update(name, changes))

    def _update(self, name: str, changes: str) -> str:
        where = self._named(name)
        return f"UPDATE {self.dialect.stores} SET flushes = flushes + 1, {changes} {where}"

    # Branches

    async def prepared(self, connection: SqlConnection, store_id: str) -> list[str]:
        gids = await self.dialect.prepared(connection)
        return [gid.transaction_id for gid in gids if gid.store_id == store_id]

    async def applied(self, connection: SqlConnection, store_id: str) -> list[str]:
        query = f"SELECT transaction_id FROM {self.dialect.applied} WHERE store_id = '{store_id}'"
        rows = await self.dialect.read(connection, query)
        return [_text(transaction_id) for (transaction_id,) in rows]

    async def settle(
        self,
        connection: SqlConnection,
        store_id: str,
        commits: Collection[str] = (),
        rollbacks: Collection[str] = (),
        *,
        dry_run: bool = False,
    ) -> dict[str, bool]:
        """Carries out decisions, for a participant or for `txcoord recover`.

        Answers whether each branch has followed its decision, which for a commit goes by the marker
        alone (rule 13). A branch that another connection holds gets no answer.
        """
        decisions = dict.fromkeys(rollbacks, False) | dict.fromkeys(commits, True)
        prepared = await self.prepared(connection, store_id)
        listed = {t: decisions[t] for t in prepared if t in decisions}
        held = set() if dry_run else await self._finish(connection, store_id, listed)
        answers = {}
        for transaction_id in (t for t in decisions if t not in held):
            if not decisions[transaction_id] or (dry_run and transaction_id in listed):
                answers[transaction_id] = True
                continue
            answer = await self.dialect.is_applied(connection, Gid(store_id, transaction_id))
            if answer is not None:
                answers[transaction_id] = answer
        if any(map(answers.get, commits)) and not dry_run:
            # A marker shows as soon as its commit stops waiting, whether or not it was replicated.
            await self.dialect.await_standby(connection)
        return answers

    async def _finish(
        self, connection: SqlConnection, store_id: str, decisions: dict[str, bool]
    ) -> set[str]:
        """Returns the branches that are still prepared, since another connection holds them."""
        dialect = self.dialect
        if decisions and dialect.pins_prepared:
            await asyncio.sleep(_LET_GO_S)
        refused = set()
        # Rollbacks go first, since a commit may wait for a standby.
        for transaction_id in sorted(decisions, key=decisions.__getitem__):
            gid = Gid(store_id, transaction_id)
            try:
                await dialect.finish_orphan(connection, gid, commit=decisions[transaction_id])
            except Exception as error:
                if not dialect.is_not_ours_to_finish(error):
                    raise
                refused.add(transaction_id)
        return refused and refused.intersection(await self.prepared(connection, store_id))

    async def forget(
        self, connection: SqlConnection, store_id: str, transaction_ids: Sequence[str]
    ) -> None:
        for start in range(0, len(transaction_ids), _MARKERS_PER_DELETE):
            some = transaction_ids[start : start + _MARKERS_PER_DELETE]
            await self.dialect.write(connection, self.dialect.delete_markers(store_id, some))


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else bytes(value).decode()
