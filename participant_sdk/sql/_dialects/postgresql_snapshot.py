"""How a snapshot is taken on PostgreSQL, and the few ways in which the server lets one slip."""

from participant_sdk._base.errors import AbortReason, TransactionAborted
from participant_sdk.sql._base.connection import SqlConnection
from txcoord.wire.limits import MAX_TIMEOUT_S

_LONGEST_MS = int(MAX_TIMEOUT_S * 1000)
# A snapshot may rest while another database is read.
MAY_IDLE = f"SET LOCAL idle_in_transaction_session_timeout={_LONGEST_MS}"
# Any SELECT takes it. Only PostgreSQL 17 and later have this setting.
TAKE = """
SELECT set_config('transaction_timeout', '0', true)
WHERE current_setting('transaction_timeout', true) IS NOT NULL"""

# After TRUNCATE, or an ALTER TABLE that rewrites it, a table looks empty to an older snapshot. So
# may one that has taken another's name. pg_class shows the snapshot's moment, and these functions
# show the present.
_REPLACED = """
SELECT min(relation::regclass::text) FROM pg_locks
WHERE pid = pg_backend_pid() AND pg_relation_filenode(relation) IS NOT NULL AND NOT EXISTS (
    SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = relation
        AND (relkind NOT IN ('r', 'm') OR relpersistence = 't'
            OR relfilenode IN (0, pg_relation_filenode(relation))
            AND ARRAY[nspname, relname]::text[]
                = (pg_identify_object_as_address('pg_class'::regclass, relation, 0)).object_names)
) AND pg_get_indexdef(relation) IS NULL"""
# A rollback to a savepoint frees the locks that tell what was read. The counts of scans remain,
# but may include earlier transactions, so they are only the second choice.
_MAYBE_REPLACED = """
SELECT min(name) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace,
    format('%I.%I', nspname, relname) AS name
WHERE relkind IN ('r', 'm') AND relpersistence <> 't' AND c.oid >= 16384 AND CASE
    WHEN NOT has_schema_privilege(n.oid, 'USAGE') THEN false
    WHEN to_regclass(name) <> c.oid THEN true
    WHEN pg_relation_filenode(c.oid) <> relfilenode THEN
        NOT current_setting('track_counts')::bool OR pg_stat_get_xact_numscans(c.oid) > 0
        OR c.oid IN (SELECT indrelid FROM pg_index WHERE pg_stat_get_xact_numscans(indexrelid) > 0)
END"""
# Before version 16, RESET can change both the isolation and the ban on writes.
_CHECK = f"""
SELECT pg_current_xact_id_if_assigned() IS NOT NULL, current_setting('transaction_isolation'),
    ({_REPLACED})"""


async def check(connection: SqlConnection, has_rolled_back: bool) -> None:
    [(has_written, isolation, table)] = await connection.rows(_CHECK)
    if has_written or isolation != "repeatable read":
        raise TransactionAborted(
            AbortReason.READ_ONLY_VIOLATED,
            "A statement in a snapshot wrote, or changed its isolation. That has been undone.",
        )
    if table is None and has_rolled_back:
        [(table,)] = await connection.rows(_MAYBE_REPLACED)
    if table is not None:
        raise TransactionAborted(
            AbortReason.RESOURCE_ERROR,
            f"The table {table} was made, truncated, rewritten or renamed after the snapshot was "
            "taken, so it may have looked empty. Take a new snapshot.",
        )
