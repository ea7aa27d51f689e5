"""The checks of a MariaDB or MySQL server."""

from collections.abc import Iterator

from coordinator.cli.databases.connection import Database
from coordinator.cli.databases.findings import Finding, judge, some
from participant_sdk.sql import tables
from participant_sdk.sql.gids import Gid
from participant_sdk.sql.lines import Line

_WITHOUT_TRANSACTIONS = """
select t.table_name, t.engine from information_schema.tables t
join information_schema.engines e on e.engine = t.engine and e.transactions <> 'YES'
where t.table_schema = database() order by 1
"""
_DENIED, _NO_SUCH_TABLE = (1044, 1142, 1143), 1146
_PERSIST = "Put the same in the server's configuration file."


def _show(database: Database, what: str, *names: str) -> list[str]:
    """A name that this server does not have reads as empty."""
    rows = database.rows(f"show global {what} where variable_name in {('', *names)}")
    values = {name.lower(): value for name, value in rows}
    return [values.get(name, "") for name in names]


def _set(setting: str, value: object) -> str:
    return f"SET GLOBAL {setting} = {value};\n{_PERSIST}"


def server(database: Database) -> Iterator[Finding]:
    version, read_only, galera = _show(database, "variables", "version", "read_only", "wsrep_on")
    # Before these, a prepared branch did not outlive its connection.
    floor = (10, 5) if "MariaDB" in version else (8, 0)
    is_new = tuple(map(int, version.split(".")[:2])) >= floor
    yield judge("version", is_new, version, "Upgrade to MariaDB 10.5, MySQL 8.0 or later.")
    detail = "It takes writes." if read_only == "OFF" else "It is read-only."
    yield judge("writable", read_only == "OFF", detail, "Use the primary's address.")
    if galera == "ON":
        yield Finding("version", "fail", "Galera has no XA.", "Use a server outside a cluster.")


def durability(database: Database) -> Iterator[Finding]:
    name = "innodb_flush_log_at_trx_commit"
    flushing, has_log, syncing = _show(database, "variables", name, "log_bin", "sync_binlog")
    yield judge("durability", flushing in ("1", "3"), f"{name} = {flushing}", _set(name, 1))
    if has_log == "ON" and syncing != "1":
        detail = f"sync_binlog = {syncing}, so a power cut can leave the binary log behind the data"
        yield Finding("durability", "warn", detail, _set("sync_binlog", 1))
    if rows := database.rows(_WITHOUT_TRANSACTIONS):
        listed = some([f"{table} ({engine})" for table, engine in rows])
        quoted = rows[0][0].replace("`", "``")
        fix = f"If transactions write to them: ALTER TABLE `{quoted}` ENGINE=InnoDB;"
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


async def _may(line: Line, statement: str) -> bool:
    """Preparing a statement checks the rights to it, and runs nothing."""
    try:
        await line.run(f'prepare txcoord_doctor from "{statement}"')
    except Exception as error:
        if not (error.args and error.args[0] in (*_DENIED, _NO_SUCH_TABLE)):
            raise
        return bool(error.args[0] == _NO_SUCH_TABLE)
    return True


def privileges(database: Database) -> Iterator[Finding]:
    dialect = database.dialect
    [(account,)] = database.rows("select current_user()")
    user = "@".join(f"`{part.replace('`', '``')}`" for part in account.rsplit("@", 1))
    uses = {tables.STORES: "flushes", tables.APPLIED: "store_id"}
    statements = [
        statement
        for table, column in uses.items()
        for statement in (
            f"select * from {table}",
            f"insert into {table} ({column}) values (0)",
            f"update {table} set {column} = 0",
            f"delete from {table}",
            *([] if dialect.has_tables else [f"create table {table} (n integer)"]),
        )
    ]
    is_allowed = all(database.do(_may, statement) for statement in statements)
    verb = "use" if dialect.has_tables else "create and use"
    detail = f"{account} may {'' if is_allowed else 'not '}{verb} txcoord's tables."
    yield judge("privileges", is_allowed, detail, tables.ddl(dialect.name, user))


def prepared(database: Database) -> dict[Gid | str, int | None]:
    """The server keeps no ages."""
    return {
        Gid.parse_xid(format_id, gtrid_bytes, data) or repr(data).removeprefix("b"): None
        for format_id, gtrid_bytes, _, data in database.rows("xa recover")
    }


CHECKS = (server, durability, replication, privileges)
