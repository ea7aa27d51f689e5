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

# After TRUNCATE, or an ALTER TABLE that rewrites it, a table looks empty to an older snapshot.
# pg_class shows the snapshot's moment, and these functions show the present.
_REPLACED = """
SELECT min(relation::regclass::text) FROM pg_locks
WHERE pid = pg_backend_pid() AND pg_relation_filenode(relation) IS NOT NULL AND NOT EXISTS (
    SELECT FROM pg_class WHERE oid = relation
        AND (relkind NOT IN ('r', 'm') OR relfilenode IN (0, pg_relation_filenode(relation)))
) AND pg_get_indexdef(relation) IS NULL"""
# Before version 16, RESET can change both the isolation and the ban on writes.
_CHECK = f"""
SELECT pg_current_xact_id_if_assigned() IS NOT NULL, current_setting('transaction_isolation'),
    ({_REPLACED})"""


async def check(connection: SqlConnection) -> None:
    [(has_written, isolation, table)] = await connection.rows(_CHECK)
    if has_written or isolation != "repeatable read":
        raise TransactionAborted(
            AbortReason.READ_ONLY_VIOLATED,
            "A statement in a snapshot wrote, or changed its isolation. That has been undone.",
        )
    if table is not None:
        raise TransactionAborted(
            AbortReason.RESOURCE_ERROR,
            f"The table {table} was made, truncated or rewritten after the snapshot was taken, so "
            "it may have looked empty. Take a new snapshot.",
        )
