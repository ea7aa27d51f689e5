"""Whether a commit on PostgreSQL waits for a standby that could be promoted."""

# `*` is satisfied by any client of the write-ahead log, and pg_receivewal is one that replays
# nothing. A role without pg_monitor sees no sender's state, and so judges by the names alone.
IS_SYNCHRONOUS = """(
    current_setting('synchronous_standby_names') <> ''
    and strpos(current_setting('synchronous_standby_names'), '*') = 0
    and strpos(lower(current_setting('synchronous_standby_names')), 'pg_receivewal') = 0
    and not exists (
        select from pg_stat_get_wal_senders() where sync_priority > 0 and replay_lsn is null
    )
)"""

NAME_THE_STANDBYS = (
    "Give each standby a cluster_name, and list those names and no others:\n"
    "ALTER SYSTEM SET synchronous_standby_names = 'ANY 1 (db2, db3)'; SELECT pg_reload_conf();\n"
    "At a failover, promote the one of them that has received the most."
)
