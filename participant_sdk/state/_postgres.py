"""State storage in PostgreSQL. Stores share three tables, each under its participant's name.

The fence is the `owner` of the store's row. Each operation is one autocommit statement that is
conditional on it, so a frozen owner holds no lock, and a late write finds no row.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence

import asyncpg

from participant_sdk._base.errors import ResourceUnusable
from participant_sdk.resource import LogMark
from participant_sdk.state.storage import Changes, Stored
from txcoord.storage.database_url import without_password
from txcoord.storage.formats import Unusable
from txcoord.storage.postgres import Database, TurnedAway, Unreachable, to_bytes
from txcoord.storage.postgres_format import PostgresFormat

# Bytes, so that neither the database's encoding nor its collation touches keys and values.
_VERSION_1 = """\
create table txcoord_state_stores (
    number integer generated always as identity primary key,
    name bytea not null unique,
    store_id text not null,
    owner text not null default '',
    position bigint not null default 0,
    log_id text not null default '',
    log_epoch_id text not null default '',
    log_position bigint not null default 0
);
create table txcoord_state_entries (
    store integer, key bytea, value bytea not null, primary key (store, key)
);
create table txcoord_state_branches (
    store integer, transaction_id text, record bytea, primary key (store, transaction_id)
);
"""
_DEPOSE_ALL = "update txcoord_state_stores set owner = '';"
FORMAT = PostgresFormat((_VERSION_1,), "txcoord_state_format", "txcoord_state_stores", _DEPOSE_ALL)
_ADD = "insert into txcoord_state_stores (name, store_id) values ($1, $2) on conflict do nothing"
_FIND = "select number, owner from txcoord_state_stores where name = $1"
_PEEK = """
select store_id, position, record from txcoord_state_stores
left join txcoord_state_branches on store = number and transaction_id = $2 where name = $1
"""
# Its commit also makes durable any earlier write whose result was never heard.
_TAKE = """
update txcoord_state_stores set owner = $3 where number = $1 and owner = $2
returning store_id, position, log_id, log_epoch_id, log_position
"""
# The position reveals a server that came back without writes that it had acknowledged.
_OWNED = "s.number = $1 and s.owner = $2 and s.position >= $3"
_WRITE = f"""
with owned as (
    update txcoord_state_stores s
    set position = $4, log_id = $5, log_epoch_id = $6, log_position = $7
    where {_OWNED} returning number
), set_branches as (
    insert into txcoord_state_branches select * from owned, unnest($8::text[], $9::bytea[])
    on conflict (store, transaction_id) do update set record = excluded.record
), ended_branches as (
    delete from txcoord_state_branches
    where store = (select number from owned) and transaction_id = any($10)
), set_entries as (
    insert into txcoord_state_entries select * from owned, unnest($11::bytea[], $12::bytea[])
    on conflict (store, key) do update set value = excluded.value
), deleted_entries as (
    delete from txcoord_state_entries where store = (select number from owned) and key = any($13)
)
select number from owned
"""


def _if_owned(query: str) -> str:
    """Gives the owner at least one row, of nulls if need be, and anyone else none."""
    join = f"txcoord_state_stores s left join ({query}) found on true"
    return f"select found.* from {join} where {_OWNED}"


_BRANCHES = _if_owned("select transaction_id, record from txcoord_state_branches where store = $1")
_READ = _if_owned("select key, value from txcoord_state_entries where store = $1 and key = any($4)")
_KEYS = _if_owned(
    "select key from txcoord_state_entries where store = $1 and key >= $4 order by key limit $5"
)

_SETTINGS = {"application_name": "txcoord state store"}
# How long a start waits for a database that is restarting.
START_WAIT_S = 10.0
_RETRY_S = 0.1


class PostgresStorage:
    def __init__(self, url: str, name: str) -> None:
        self._name = name
        self._title = f'State store "{name}" in {without_password(url)}'
        self._writer = Database(url, _SETTINGS, FORMAT.version)
        self._reader = Database(url, _SETTINGS)
        # Starts each `owner` that this object writes.
        self._holder = secrets.token_hex(8)
        # The arguments of _OWNED, while it is open.
        self._claim: tuple[int, str, int] | None = None
        # It lost the database while it was the owner, so the next `open` only resumes.
        self._was_cut_off = False

    async def open(self, new_store_id: str) -> Stored:
        return await self._start(lambda: self._open(new_store_id))

    async def peek(self, transaction_id: str) -> Stored:
        return await self._start(lambda: self._peek(transaction_id))

    async def _start(self, attempt: Callable[[], Awaitable[Stored]]) -> Stored:
        loop = asyncio.get_running_loop()
        deadline_s = loop.time() + START_WAIT_S
        is_resuming = self._was_cut_off
        while True:
            try:
                return await attempt()
            except Unreachable as error:
                # A running participant tries again for as long as it takes.
                if is_resuming:
                    raise
                if loop.time() > deadline_s:
                    raise ResourceUnusable(f"{self._title} cannot start. {error}") from None
            except (TurnedAway, Unusable) as error:
                raise ResourceUnusable(str(error)) from None
            except asyncpg.InsufficientPrivilegeError as error:
                raise ResourceUnusable(
                    f"{self._title} cannot start: {error}. Grant the role select, insert, update "
                    f"and delete on these tables, and create them if they are missing:\n"
                    f"{FORMAT.ddl}"
                ) from None
            await asyncio.sleep(_RETRY_S)

    async def _peek(self, transaction_id: str) -> Stored:
        try:
            rows = await self._reader.fetch(_PEEK, self._name.encode(), transaction_id)
        except asyncpg.UndefinedTableError:
            rows = []
        store_id, position, record = rows[0] if rows else ("", 0, None)
        branches = {transaction_id: record.decode()} if record else {}
        return Stored(store_id, position, LogMark(), branches)

    async def _open(self, new_store_id: str) -> Stored:
        await FORMAT.migrate(self._writer, self._title)
        name, owner = self._name.encode(), f"{self._holder}/{secrets.token_hex(8)}"
        await self._writer.fetch(_ADD, name, new_store_id)
        taken: Sequence[asyncpg.Record] = ()
        # Compare and swap, so that an abandoned attempt which lands late deposes nobody.
        while not taken:
            [(number, previous)] = await self._writer.fetch(_FIND, name)
            if self._was_cut_off and previous and not previous.startswith(self._holder):
                self._was_cut_off = False
                raise self._deposed()
            taken = await self._writer.fetch(_TAKE, number, previous, owner)
        [(store_id, position, *log)] = taken
        self._claim = (number, owner, position)
        branches = {
            transaction_id: None if record is None else record.decode()
            for transaction_id, record in await self._as_owner(self._reader, _BRANCHES)
        }
        self._was_cut_off = False
        return Stored(store_id, position, LogMark(*log), branches)

    async def write(self, changes: Changes) -> None:
        # One statement cannot both set and delete a row.
        ended = set(changes.ended)
        branches = {t: record for t, record in changes.branches.items() if t not in ended}
        values = {key: value for key, value in changes.values.items() if value is not None}
        await self._as_owner(
            self._writer,
            _WRITE,
            changes.position,
            *changes.log,
            list(branches),
            [to_bytes(record) for record in branches.values()],
            changes.ended,
            [key.encode() for key in values],
            [value.encode() for value in values.values()],
            [key.encode() for key in changes.values if key not in values],
        )
        if self._claim is not None:
            self._claim = (*self._claim[:2], changes.position)

    async def read(self, keys: Sequence[str]) -> Mapping[str, str]:
        rows = await self._as_owner(self._reader, _READ, [key.encode() for key in keys])
        return {key.decode(): value.decode() for key, value in rows}

    async def keys(self, start: str, limit: int) -> Sequence[str]:
        rows = await self._as_owner(self._reader, _KEYS, start.encode(), limit)
        # A join promises no order.
        return [key.decode() for key in sorted(key for (key,) in rows)]

    async def close(self) -> None:
        self._claim = None
        self._writer.close()
        self._reader.close()

    async def _as_owner(
        self, database: Database, statement: str, *values: object
    ) -> list[asyncpg.Record]:
        if self._claim is None:
            raise RuntimeError("The state store is not open.")
        try:
            rows = await database.fetch(statement, *self._claim, *values)
        except asyncpg.UndefinedTableError:
            rows = []
        except TurnedAway as error:
            raise ResourceUnusable(str(error)) from None
        except Exception:
            self._was_cut_off = True
            raise
        if not rows:
            raise self._deposed()
        return [row for row in rows if row[0] is not None]

    def _deposed(self) -> ResourceUnusable:
        return ResourceUnusable(
            f"{self._title} no longer belongs to this process: another has opened it, or the "
            "database went back to an older copy. Run one process for each participant name."
        )
