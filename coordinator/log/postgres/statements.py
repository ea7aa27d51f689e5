"""The log's SQL. Each change is one autocommit statement, so a frozen daemon holds no lock."""

from coordinator.log.packing import MAX_PACKED_BYTES
from txcoord.storage.replication import IS_SYNCHRONOUS

# A dump that is restored gets another server or another table. A promotion gets a new timeline.
_ORIGIN = "((select system_identifier from pg_control_system()) || '/' || head.tableoid)"
_TIMELINE = "left(pg_walfile_name(pg_current_wal_lsn()), 8)"
# For an update of the head, so that a later takeover can tell a promotion or a copy.
NOTE_PLACE = f"origin = {_ORIGIN}, timeline = {_TIMELINE}, synchronous = {IS_SYNCHRONOUS}"
# The same calls. Some managed servers refuse them.
TRY_PLACE = f"select {_ORIGIN}, {_TIMELINE}, {IS_SYNCHRONOUS} from (select 0 as tableoid) head"
_ENTRY = "key, kind, body, expires_ms, alias"
# Starts a packed body. No text in UTF-8 has this byte.
PACKED = b"\xff"
APPLICATION_NAME = "txcoord log"
IS_HELD = f"""exists (
    -- Process ids come round again after a restart or a restore.
    select from pg_stat_activity where pid = holder_pid and pid <> pg_backend_pid()
        and datname = current_database() and application_name = '{APPLICATION_NAME}'
)"""

WATCH = f"""
select log_id, move_id, epoch_id, position, holder, lease_ms, false_starts, synchronous,
    current_setting('fsync')::boolean as has_fsync,
    {IS_HELD} as is_held,
    origin <> '' and (origin, timeline) <> ({_ORIGIN}, {_TIMELINE}) as has_moved,
    (select md5(string_agg(xmin::text, ' ' order by key)) from txcoord_log_entries where kind = $1)
        as digest
from txcoord_log_head head
"""
LOG_ID = "select log_id from txcoord_log_head"
ENTRIES_OF_KIND = f"select {_ENTRY} from txcoord_log_entries where kind = $1"

# Compare and swap, so that an abandoned attempt which lands late deposes nobody. Its commit also
# waits until the standby has every earlier write, even one whose own wait was cut short.
TAKE_OVER = f"""
with replaced as (
    select epoch_id, position,
        $7 or origin <> '' and (origin <> {_ORIGIN} or timeline <> {_TIMELINE} and not synchronous)
            as may_be_cut_short
    from txcoord_log_head head where epoch_id = $1 and position = $2 and move_id = '' for update
), taken as (
    update txcoord_log_head head
    set epoch_id = $3, position = 0, log_id = coalesce(nullif(log_id, ''), $4),
        holder = $5, holder_pid = pg_backend_pid(), lease_ms = $6,
        false_starts = case when $2 = 0 and $1 <> '' then false_starts + 1 else 0 end,
        {NOTE_PLACE}
    from replaced returning log_id, elapsed_ms, synchronous
), closed as (
    update txcoord_log_epochs epoch
    set position = replaced.position, whole = whole and not may_be_cut_short
    from replaced where epoch.epoch_id = replaced.epoch_id
), opened as (
    insert into txcoord_log_epochs (epoch_id) select $3 from taken
)
table taken
"""

_FENCE = "exists (table fence)"
WRITE = f"""
with fence as (
    update txcoord_log_head set position = $2, elapsed_ms = $3, synchronous = {IS_SYNCHRONOUS}
    where epoch_id = $1 returning synchronous
), decided as (
    insert into txcoord_log_decisions
    select * from unnest($4::text[], $5::bytea[], $6::bytea[]) where {_FENCE}
), unconfirmed as (
    insert into txcoord_log_unconfirmed select * from unnest($7::text[]) where {_FENCE}
), confirmed as (
    delete from txcoord_log_unconfirmed where transaction_id = any($9) and {_FENCE}
), expiring as (
    insert into txcoord_log_expiries select * from unnest($8::bigint[], $9::text[]) where {_FENCE}
), registered as (
    insert into txcoord_log_participants
    select * from unnest($10::bytea[], $11::bytea[]) where {_FENCE}
    on conflict (name) do update set record = excluded.record
), reported as (
    insert into txcoord_log_heuristics select * from unnest($12::text[], $13::bytea[])
    where {_FENCE} on conflict do nothing
), cleared as (
    delete from txcoord_log_heuristics where transaction_id = any($14) and {_FENCE}
), pruned as (
    delete from txcoord_log_epochs where epoch_id = any($21) and {_FENCE}
), distrusted as (
    -- One statement can change a row only once.
    update txcoord_log_epochs set whole = false
    where epoch_id = any($15) and epoch_id <> all($21) and {_FENCE}
), entered as (
    insert into txcoord_log_entries
    select * from unnest($16::bytea[], $17::text[], $18::bytea[], $19::bigint[], $20::bytea[])
    where {_FENCE} on conflict (key) do update set kind = excluded.kind, body = excluded.body,
        expires_ms = excluded.expires_ms, alias = excluded.alias
)
table fence
"""

# Taking the lock is a write, so it is taken only if something has expired.
PRUNE = f"""
with due as (
    select ctid from txcoord_log_expiries where expires_ms <= $2 order by expires_ms limit $3
), due_entries as (
    select key from txcoord_log_entries where expires_ms <= $2
    order by expires_ms limit $3 - (select count(*) from due)
), fence as (
    select from txcoord_log_head
    where epoch_id = $1 and (exists (table due) or exists (table due_entries)) for share
), expired as (
    delete from txcoord_log_expiries where ctid = any(array(table due)) and {_FENCE}
    returning transaction_id
), decisions as (
    delete from txcoord_log_decisions where transaction_id = any(array(table expired))
), watermarks as (
    update txcoord_log_epochs set watermark_ms = greatest(watermark_ms, stamp_ms + 1)
    from (
        select left(transaction_id, 16) as id,
            max(('x' || substr(transaction_id, 18, 12))::bit(48)::bigint) as stamp_ms
        from expired group by 1
    ) pruned where epoch_id = pruned.id
), entries as (
    delete from txcoord_log_entries where key = any(array(table due_entries)) and {_FENCE}
    returning key
)
select (select count(*) from expired) + (select count(*) from entries)
"""


def _if_leading(columns: str) -> str:
    """One row for the newest epoch and none for any other, as seen in the same snapshot."""
    return f"select {columns} from txcoord_log_head where epoch_id = $1"


def _entries(condition: str, columns: str = _ENTRY) -> str:
    return f"array(select ({columns}) from txcoord_log_entries where {condition})"


RECOVER = _if_leading(f"""
    array(select (epoch_id, position, whole) from txcoord_log_epochs order by number),
    array(
        select record from txcoord_log_decisions
        where transaction_id = any(array(table txcoord_log_unconfirmed))
    ),
    array(select record from txcoord_log_participants),
    array(select record from txcoord_log_heuristics),
    {_entries("expires_ms is null")}
""")
FIND = _if_leading("""
    array(select record from txcoord_log_decisions where transaction_id = any($2)),
    array(select record from txcoord_log_decisions where operation_id = any($3)),
    array(select (epoch_id, watermark_ms) from txcoord_log_epochs where epoch_id = any($4))
""")
FIND_ENTRIES = _if_leading(f"{_entries('key = any($2)')} || {_entries('alias = any($2)')}")
LIST_ENTRIES = _if_leading(
    _entries(
        "kind = $2 and key < $3 order by key desc limit $4",
        "key, kind, ''::bytea, expires_ms, alias",
    )
)
WEIGH = _if_leading(f"""
    (select coalesce(sum(
        case substr(record, 1, 1) when decode('{PACKED.hex()}', 'hex') then {MAX_PACKED_BYTES}
        else octet_length(record) end
    ), 0) from (
        select record from txcoord_log_decisions where transaction_id = any($2)
        union all select record from txcoord_log_decisions where operation_id = any($3)
        union all select body from txcoord_log_entries where key = any($4)
        union all select body from txcoord_log_entries where alias = any($4)
    ) found)
""")
SIZE = """
select
    pg_total_relation_size('txcoord_log_decisions') + pg_total_relation_size('txcoord_log_entries')
        + pg_total_relation_size('txcoord_log_expiries')
        + pg_total_relation_size('txcoord_log_unconfirmed')
"""
