"""The checks of a PostgreSQL server. Settings are read as the application's role gets them."""

from collections.abc import Iterator

from coordinator.cli.databases.connection import Database
from coordinator.cli.databases.findings import Finding, judge, some
from participant_sdk.sql import tables
from participant_sdk.sql.gids import Gid

_PREPARED = """
select gid, extract(epoch from now() - prepared)::bigint, owner::text,
    owner = current_user or current_setting('is_superuser')::boolean
from pg_prepared_xacts where database = current_database() order by prepared
"""
_UNLOGGED = """
select oid::regclass::text from pg_class where relpersistence = 'u' and relkind = 'r' order by 1
"""


def _settings(database: Database, *names: str) -> list[str]:
    columns = ", ".join(f"current_setting('{name}')" for name in names)
    return list(database.rows(f"select {columns}")[0])


def _alter(setting: str, value: object) -> str:
    return f"ALTER SYSTEM SET {setting} = {value}; SELECT pg_reload_conf();"


def server(database: Database) -> Iterator[Finding]:
    version, number = _settings(database, "server_version", "server_version_num")
    yield judge(
        "version", int(number) >= 130000, f"PostgreSQL {version}", "Upgrade to 13 or later."
    )
    [(is_standby,)] = database.rows("select pg_is_in_recovery()")
    is_writable = _settings(database, "transaction_read_only") == ["off"]
    yield judge(
        "writable",
        is_writable,
        "It takes writes." if is_writable else "It is read-only.",
        "It is a standby. Use the primary's address."
        if is_standby
        else "Turn default_transaction_read_only off for this role and database.",
    )
    slots, connections = _settings(database, "max_prepared_transactions", "max_connections")
    yield judge(
        "prepared transactions",
        int(slots) >= int(connections),
        f"max_prepared_transactions = {slots}, for up to {connections} connections",
        f"ALTER SYSTEM SET max_prepared_transactions = {connections};\n"
        "Then restart the server. Do its standbys first.",
        "warn" if int(slots) else "fail",
    )


def durability(database: Database) -> Iterator[Finding]:
    # PREPARE and COMMIT PREPARED wait for the disk whatever synchronous_commit says.
    fsync, pages = _settings(database, "fsync", "full_page_writes")
    yield judge("durability", fsync == "on", f"fsync = {fsync}", _alter("fsync", "on"))
    if pages != "on":
        detail = "full_page_writes = off, which is safe only where a page is never torn"
        yield Finding("durability", "warn", detail, _alter("full_page_writes", "on"))
    if unlogged := [name for (name,) in database.rows(_UNLOGGED)]:
        detail = f"A crash empties these unlogged tables: {some(unlogged)}"
        fix = f"If transactions write to them: ALTER TABLE {unlogged[0]} SET LOGGED;"
        yield Finding("durability", "warn", detail, fix)


def replication(database: Database) -> Iterator[Finding]:
    names, mode = _settings(database, "synchronous_standby_names", "synchronous_commit")
    # A role without pg_monitor sees each standby, but not its state.
    states = [state for (state,) in database.rows("select sync_state from pg_stat_replication")]
    risk = "a failover can lose a branch that has voted or committed"
    if not (names or states):
        yield Finding("replication", "ok", "None: no standby is connected.")
    elif not names:
        fix = _alter("synchronous_standby_names", "'ANY 1 (*)'")
        yield Finding("replication", "warn", f"Asynchronous: {risk}.", fix)
    elif mode in ("off", "local"):
        detail = f"Asynchronous, since synchronous_commit = {mode}: {risk}."
        yield Finding(
            "replication", "warn", detail, "ALTER ROLE CURRENT_USER SET synchronous_commit = on;"
        )
    elif not {"sync", "quorum", None}.intersection(states):
        detail = f"Commits wait for the standby {names}, which is not connected."
        fix = "Start it, or correct synchronous_standby_names."
        yield Finding("replication", "fail", detail, fix)
    else:
        yield Finding("replication", "ok", f"Synchronous, with the standby {names}.")


def privileges(database: Database) -> Iterator[Finding]:
    dialect = database.dialect
    [(role,)] = database.rows("select quote_ident(current_user)")
    if not dialect.has_tables:
        [(may_create,)] = database.rows("select has_schema_privilege(current_schema(), 'create')")
        detail = (
            f"The tables are missing, and {role} may {'' if may_create else 'not '}create them."
        )
        yield judge("privileges", bool(may_create), detail, tables.ddl(dialect.name, role))
        return
    grants = []
    for table in (dialect.stores, dialect.applied):
        rights = database.rows(
            "select wanted from unnest(array['SELECT', 'INSERT', 'UPDATE', 'DELETE']) wanted "
            f"where not has_table_privilege({dialect.literal(table)}, wanted)"
        )
        if rights:
            grants.append(f"GRANT {', '.join(right for (right,) in rights)} ON {table} TO {role};")
    detail = f"{role} {'lacks rights on' if grants else 'may use'} txcoord's tables."
    yield judge("privileges", not grants, detail, "\n".join(grants))


def ownership(database: Database) -> Iterator[Finding]:
    rows = database.rows(_PREPARED)
    if owners := {owner for gid, _, owner, may in rows if Gid.parse(gid) and not may}:
        detail = f"Only {some(sorted(owners))} or a superuser can finish some prepared branches."
        fix = "Give all replicas of a participant, and txcoord recover, the same role."
        yield Finding("privileges", "warn", detail, fix)


def prepared(database: Database) -> dict[Gid | str, int | None]:
    return {Gid.parse(gid) or gid: age_s for gid, age_s, *_ in database.rows(_PREPARED)}


CHECKS = (server, durability, replication, privileges, ownership)
