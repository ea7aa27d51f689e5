"""What a trial cannot show of a MariaDB or MySQL server."""

from collections.abc import Iterator

from coordinator.cli.databases.connection import Database
from coordinator.cli.databases.findings import Finding, some
from participant_sdk.sql._base.gids import Gid
from participant_sdk.sql._dialects.mysql_session import backquote

_WITHOUT_TRANSACTIONS = """
select t.table_name, t.engine from information_schema.tables t
join information_schema.engines e on e.engine = t.engine and e.transactions <> 'YES'
where t.table_schema = database() order by 1
"""


def _show(database: Database, what: str, *names: str) -> list[str]:
    """A name that this server does not have reads as empty."""
    rows = database.rows(f"show global {what} where variable_name in {('', *names)}")
    values = {name.lower(): value for name, value in rows}
    return [values.get(name, "") for name in names]


def durability(database: Database) -> Iterator[Finding]:
    if rows := database.rows(_WITHOUT_TRANSACTIONS):
        listed = some([f"{table} ({engine})" for table, engine in rows])
        fix = f"If transactions write to them: ALTER TABLE {backquote(rows[0][0])} ENGINE=InnoDB;"
        yield Finding("durability", "warn", f"These tables cannot roll back: {listed}", fix)


def replication(database: Database) -> Iterator[Finding]:
    # MySQL has renamed "master" to "source".
    names = [f"rpl_semi_sync_{side}_{{}}" for side in ("master", "source")]
    is_on = "ON" in _show(database, "status", *(name.format("status") for name in names))
    has_replica = any(
        count not in ("", "0")
        for count in _show(database, "status", *(name.format("clients") for name in names))
    )
    timeout_ms = "".join(_show(database, "variables", *(name.format("timeout") for name in names)))
    if _show(database, "variables", "log_bin") != ["ON"]:
        yield Finding("replication", "ok", "None: the binary log is off.")
    elif is_on and has_replica:
        detail = f"Semi-synchronous, and asynchronous once replicas are silent for {timeout_ms} ms."
        yield Finding("replication", "ok", detail)
    elif _show(database, "status", "slaves_connected") == ["0"]:
        yield Finding("replication", "ok", "None: no replica is connected.")
    else:
        detail = "Asynchronous: a failover can lose a branch that has voted or committed."
        fix = "Turn on semi-synchronous replication, on the primary and on its replicas."
        yield Finding("replication", "warn", detail, fix)


def prepared(database: Database) -> dict[Gid | str, int | None]:
    """The server keeps no ages."""
    return {
        Gid.parse_xid(format_id, gtrid_bytes, data) or repr(data).removeprefix("b"): None
        for format_id, gtrid_bytes, _, data in database.rows("xa recover")
    }


CHECKS = (durability, replication)
