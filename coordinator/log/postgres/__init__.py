"""The decision log in PostgreSQL, which any number of daemons can share."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import asyncpg
import msgspec

from coordinator.core import (
    Decision,
    Entry,
    EpochRecord,
    Findings,
    Heuristic,
    Listing,
    LogWrite,
    Recovered,
    Registration,
    Space,
)
from coordinator.log import LogUnusable
from coordinator.log.packing import pack_body, unpack_body
from coordinator.log.postgres import schema, statements
from coordinator.log.shared import Deposed, Lease
from coordinator.log.whereabouts import Elsewhere
from txcoord.storage.database_url import without_password
from txcoord.storage.postgres import Database, to_bytes
from txcoord.wire import ids

T = TypeVar("T")

_SETTINGS = {
    "application_name": statements.APPLICATION_NAME,
    # A takeover that was given up must not queue for good behind a write that awaits a standby.
    "lock_timeout": "5s",
    # Planning the write costs more than running it.
    "plan_cache_mode": "force_generic_plan",
    # Only a plain index scan marks dead rows, so that the next one can skip them.
    "enable_bitmapscan": "off",
}

# No epoch has this id, so a statement that is fenced by it changes and locks no row.
_NO_EPOCH = "none"

TURN_FSYNC_ON = "ALTER SYSTEM SET fsync = on; SELECT pg_reload_conf();"

_encode = msgspec.json.encode


class PostgresLog:
    def __init__(
        self, url: str, expected: Elsewhere | None = None, *, needs_fsync: bool = False
    ) -> None:
        self._expected = expected
        self._needs_fsync = needs_fsync
        self._title = without_password(url)
        self._database = Database(url, _SETTINGS, schema.FORMAT.version)
        self.log_id = ""
        self._epoch_id = ""
        self._digest: str | None = None
        self._watched: list[Entry] = []
        self.is_synchronous = False

    def __str__(self) -> str:
        return self._title

    # Leading

    async def watch(self, kind: str) -> Lease:
        if not self._database.is_connected:
            await self._prepare()
        [head] = await self._database.fetch(statements.WATCH, kind)
        if head["move_id"]:
            raise LogUnusable(
                f"A move into the decision log {self} is unfinished. Run `txcoord move-log` again."
            )
        if not self.log_id and (expected := self._expected) and expected.log_id != head["log_id"]:
            raise LogUnusable(
                f"{self} does not hold log {expected.log_id}, which this daemon kept in "
                f"{expected.title}. Correct --log, or give another deployment its own --data-dir. "
                f"To give that log up, delete {expected.witness}."
            )
        if not self.log_id and self._needs_fsync and not head["has_fsync"]:
            raise LogUnusable(
                f"Cannot keep a decision log in {self}: it has fsync = off, so a power cut could "
                f"undo commits. On a server for tests, pass --dev. Otherwise run: {TURN_FSYNC_ON}"
            )
        if self.log_id not in ("", head["log_id"]):
            self._database.close()
            raise ConnectionError(
                f"{self} no longer holds log {self.log_id}. Check that the URL's hosts are one "
                "cluster, or restart the daemon to use what is there now."
            )
        self.log_id = head["log_id"]
        if head["digest"] != self._digest:
            self._watched = _entries(await self._database.fetch(statements.ENTRIES_OF_KIND, kind))
            self._digest = head["digest"]
        self.is_synchronous = head["synchronous"]
        return Lease(
            head["epoch_id"],
            head["position"],
            head["holder"].decode(),
            head["lease_ms"] / 1000,
            head["is_held"],
            head["false_starts"],
            head["has_moved"],
            self._watched,
        )

    async def rehearse(self) -> Lease:
        """A daemon's start, short of taking the lead. It is undone, and the log closed."""
        try:
            await self._database.fetch("begin")
            await self._prepare()
            return await self.watch("")
        finally:
            await self.close()

    async def _prepare(self) -> None:
        """Tries each statement, so that a daemon that could not lead learns it as it starts."""
        self._epoch_id, self._digest, self._watched = "", None, []
        await schema.prepare(self._database, self._title)
        trials: tuple[tuple[Any, ...], ...] = (
            (statements.TAKE_OVER, 0, "", "", b"", 0, False),
            (statements.RECOVER,),
            (statements.WRITE, *_as_values(LogWrite())),
            (statements.PRUNE, 0, 0),
        )
        try:
            for statement, *values in trials:
                await self._database.fetch(statement, _NO_EPOCH, *values)
        except asyncpg.InsufficientPrivilegeError as error:
            raise schema.lacks_rights(self._title, error) from None

    async def take_over(
        self,
        seen: Lease,
        epoch_id: str,
        new_log_id: str,
        *,
        holder: str,
        duration_s: float,
        restored: bool = False,
    ) -> Recovered:
        try:
            self.log_id, elapsed_ms, self.is_synchronous = await self._fetch_fenced(
                statements.TAKE_OVER,
                seen.epoch_id,
                seen.position,
                epoch_id,
                new_log_id,
                holder.encode(),
                round(duration_s * 1000),
                restored,
            )
        except Deposed:
            if not self.log_id:
                # The log was new, and the winner has just given it its id.
                [(self.log_id,)] = await self._database.fetch(statements.LOG_ID)
            raise
        self._epoch_id = epoch_id
        epochs, unconfirmed, registrations, heuristics, entries = await self._as_leader(
            statements.RECOVER
        )
        return Recovered(
            self.log_id,
            elapsed_ms,
            [EpochRecord(*epoch) for epoch in epochs],
            _decode(unconfirmed, Decision),
            _decode(registrations, Registration),
            _decode(heuristics, Heuristic),
            sorted(_entries(entries), key=lambda entry: entry.key),
            is_shared=True,
        )

    async def open(self, epoch_id: str, new_log_id: str, *, restored: bool = False) -> Recovered:
        while True:
            seen = await self.watch("")
            with contextlib.suppress(Deposed):
                return await self.take_over(
                    seen, epoch_id, new_log_id, holder="", duration_s=0, restored=restored
                )

    async def close(self) -> None:
        """Also gives up the lease."""
        self._epoch_id = ""
        self._database.close()

    # The epoch's work

    async def write(self, write: LogWrite) -> None:
        [self.is_synchronous] = await self._as_leader(statements.WRITE, *_as_values(write))

    async def find(self, transaction_ids: Sequence[str], operation_ids: Sequence[str]) -> Findings:
        by_transaction, by_operation, watermarks = await self._as_leader(
            statements.FIND,
            transaction_ids,
            [operation_id.encode() for operation_id in operation_ids],
            list({ids.epoch_of(transaction_id) for transaction_id in transaction_ids}),
        )
        return Findings(
            {d.transaction_id: d for d in _decode(by_transaction, Decision)},
            {d.operation_id or "": d for d in _decode(by_operation, Decision)},
            dict(watermarks),
        )

    async def find_entries(self, names: Sequence[str]) -> list[Entry]:
        [rows] = await self._as_leader(statements.FIND_ENTRIES, [name.encode() for name in names])
        return list({entry.key: entry for entry in _entries(rows)}.values())

    async def weigh(
        self, transaction_ids: Sequence[str], operation_ids: Sequence[str], names: Sequence[str]
    ) -> int:
        encoded = ([name.encode() for name in each] for each in (operation_ids, names))
        [size] = await self._as_leader(statements.WEIGH, transaction_ids, *encoded)
        return int(size)

    async def list_entries(self, listing: Listing) -> list[Entry]:
        [rows] = await self._as_leader(
            statements.LIST_ENTRIES, listing.kind, listing.before_key.encode(), listing.limit
        )
        return _entries(rows)

    async def prune(self, elapsed_ms: int, limit: int) -> int:
        [count] = await self._as_leader(statements.PRUNE, elapsed_ms, limit)
        return int(count)

    async def shrink(self) -> bool:
        """That is autovacuum's work."""
        return False

    async def measure(self) -> Space:
        """No statement tells how much room the server's disk has."""
        [size] = await self._fetch_fenced(statements.SIZE)
        return Space(int(size))

    async def _as_leader(self, statement: str, *values: object) -> Any:
        if not self._epoch_id:
            raise RuntimeError("The log is not open.")
        return await self._fetch_fenced(statement, self._epoch_id, *values)

    async def _fetch_fenced(self, statement: str, *values: object) -> Any:
        # An epoch ends with its connection. The next might reach a replica that lacks its tail.
        if not self._database.is_connected:
            raise ConnectionError(f"PostgreSQL at {self} ended the connection.")
        rows = await self._database.fetch(statement, *values)
        if not rows:
            raise Deposed
        return rows[0]


def _as_values(write: LogWrite) -> tuple[object, ...]:
    # The parts of one statement do not see each other, so their order is applied here.
    decisions, entries = write.decisions, write.entries.values()
    expiries = {d.transaction_id: d.expires_ms for d in decisions if d.expires_ms is not None}
    expiries.update(write.confirmed)
    registrations = {r.name.encode(): _encode(r) for r in write.registrations}
    heuristics = [h for h in write.heuristics if h.transaction_id not in write.cleared_heuristics]
    return (
        write.position,
        write.elapsed_ms,
        [decision.transaction_id for decision in decisions],
        [to_bytes(decision.operation_id) for decision in decisions],
        [_encode(decision) for decision in decisions],
        [d.transaction_id for d in decisions if d.transaction_id not in expiries],
        list(expiries.values()),
        list(expiries),
        list(registrations),
        list(registrations.values()),
        [heuristic.transaction_id for heuristic in heuristics],
        [_encode(heuristic) for heuristic in heuristics],
        write.cleared_heuristics,
        write.incomplete_epochs,
        [entry.key.encode() for entry in entries],
        [entry.kind for entry in entries],
        list(map(stored_body, entries)),
        [entry.expires_ms for entry in entries],
        [to_bytes(entry.alias) for entry in entries],
        write.pruned_epochs,
    )


def stored_body(entry: Entry) -> bytes:
    packed = pack_body(entry)
    return entry.body.encode() if packed is None else statements.PACKED + packed


def _decode(records: list[bytes], kind: type[T]) -> list[T]:
    decode = msgspec.json.Decoder(kind).decode
    return [decode(record) for record in records]


def _entries(rows: Iterable[Any]) -> list[Entry]:
    return [
        _entry(key.decode(), kind, body, expires_ms, alias and alias.decode())
        for key, kind, body, expires_ms, alias in rows
    ]


def _entry(key: str, kind: str, body: bytes, expires_ms: int | None, alias: str | None) -> Entry:
    is_packed = body.startswith(statements.PACKED)
    text = unpack_body(key, alias, body[1:]) if is_packed else body.decode()
    return Entry(key, kind, text, expires_ms, alias)
