"""The tables of a decision log in PostgreSQL. They live in the connection's current schema."""

import asyncpg

from coordinator.log import LogUnusable
from coordinator.log.postgres import statements
from txcoord.storage.formats import Unusable
from txcoord.storage.postgres import Database
from txcoord.storage.postgres_format import PostgresFormat

# By default vacuum waits for a share of the table, so a takeover would wade through dead rows in
# proportion to the history.
_VACUUM = "with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 100000)"
# Whatever users name is bytes, so that neither the encoding nor the collation touches it.
_VERSION_1 = f"""\
-- One row: the newest epoch. It is the fence and the lease.
create table txcoord_log_head (
    one boolean primary key default true check (one),
    log_id text not null default '',
    elapsed_ms bigint not null default 0,
    epoch_id text not null default '',
    position bigint not null default 0,
    holder bytea not null default '',
    holder_pid integer not null default 0,
    lease_ms bigint not null default 0,
    false_starts integer not null default 0,
    -- Where the epoch opened, and whether its last write waited for a standby.
    origin text not null default '',
    timeline text not null default '',
    synchronous boolean not null default false,
    -- Set while a move from SQLite is unfinished.
    move_id text not null default ''
) with (fillfactor = 10);
insert into txcoord_log_head default values;
create table txcoord_log_epochs (
    number bigint generated always as identity,
    epoch_id text collate "C" primary key,
    -- Of the newest epoch, the head has the current one.
    position bigint not null default 0,
    whole boolean not null default true,
    watermark_ms bigint not null default 0
);
-- Each decision is in one of the two tables after this one.
create table txcoord_log_decisions (
    transaction_id text collate "C" primary key, operation_id bytea, record bytea not null
);
create unique index on txcoord_log_decisions (operation_id) where operation_id is not null;
create table txcoord_log_unconfirmed (transaction_id text collate "C" primary key);
create table txcoord_log_expiries (
    expires_ms bigint, transaction_id text collate "C", primary key (expires_ms, transaction_id)
) {_VACUUM};
create table txcoord_log_participants (name bytea primary key, record bytea not null);
create table txcoord_log_heuristics (
    transaction_id text collate "C", record bytea, primary key (transaction_id, record)
);
create table txcoord_log_entries (
    key bytea primary key, kind text collate "C" not null, body bytea not null,
    expires_ms bigint, alias bytea
) {_VACUUM};
create unique index on txcoord_log_entries (alias) where alias is not null;
create index on txcoord_log_entries (kind, key);
create index on txcoord_log_entries (expires_ms);
"""
_REFUSE_IF_LED = f"""
if (select {statements.IS_HELD} from txcoord_log_head) then
    raise 'an older txcoord leads it. Stop the older daemons, and then start this one';
end if;
"""
# Sagas are stored in a new way, and there are enqueued calls, which an older daemon would overlook.
# Bodies may be packed.
_VERSION_2 = ""
FORMAT = PostgresFormat(
    (_VERSION_1, _VERSION_2), "txcoord_log_format", "txcoord_log_head", _REFUSE_IF_LED
)
_LOCATE = """
select quote_ident(current_schema()), (
    select relnamespace::regnamespace::text from pg_class
    where oid = to_regclass('txcoord_log_format')
)
"""


def lacks_rights(title: str, error: asyncpg.InsufficientPrivilegeError) -> LogUnusable:
    return LogUnusable(
        f"Cannot use the decision log {title}: {error.args[0]}. The role must be able to "
        "create tables in its schema, or own the txcoord_log_ tables there."
    )


async def prepare(database: Database, title: str) -> None:
    """Checks the server, and creates or migrates the tables. Raises LogUnusable."""
    try:
        await database.fetch(statements.TRY_PLACE)
    except asyncpg.PostgresError as error:
        raise LogUnusable(
            f"Cannot keep a decision log in {title}: {str(error.args[0]).rstrip('.')}. To notice a "
            "promotion or a copy, the role must be able to call pg_control_system, "
            "pg_current_wal_lsn, pg_walfile_name and pg_stat_get_wal_senders. Grant it EXECUTE on "
            "them, or use a server that has them."
        ) from None
    try:
        [(current, found)] = await database.fetch(_LOCATE)
        if found and found != current:
            raise LogUnusable(
                f"The search_path of {title} starts with {current}, but reaches a decision log in "
                f"{found}, which may be another deployment's. End the URL with "
                f"?search_path={current} for a new log, or with ?search_path={found} for that one."
            )
        await FORMAT.migrate(database, f"The decision log {title}")
    except Unusable as error:
        raise LogUnusable(str(error)) from None
    except asyncpg.RaiseError as error:
        raise LogUnusable(f"Cannot migrate the decision log {title}: {error.args[0]}.") from None
    except asyncpg.InsufficientPrivilegeError as error:
        raise lacks_rights(title, error) from None
    except asyncpg.InvalidSchemaNameError:
        raise LogUnusable(
            f"Cannot use the decision log {title}: its search_path names no schema that the role "
            "may use. Create the schema, and make the role its owner."
        ) from None
