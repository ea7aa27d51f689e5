"""Migrates tables in PostgreSQL in one message, so that a frozen process holds no lock."""

from dataclasses import dataclass

import asyncpg

from txcoord.storage.formats import Format, Unusable
from txcoord.storage.postgres import FORMAT_SETTING, Database

_UPGRADE_TIMEOUT_S = 600
# Of processes that start together, the later ones wait for the first and then do nothing.
_CREATE = """
do $migration$ begin
    {format.ddl}
exception when duplicate_table or duplicate_object or unique_violation then null;
end $migration$
"""
# A process checks the version only as it connects. The constraint stops those that already have.
_UPGRADE = f"""
set local statement_timeout = '{_UPGRADE_TIMEOUT_S}s'; set local lock_timeout = 0;
do $migration$ begin
    update {{format.version_table}} set version = {{format.version}} where version = {{found}};
    if not found then return; end if;
    set local lock_timeout = '5s';
    alter table {{format.fence_table}} drop constraint if exists newer_format,
        add constraint newer_format check (
            current_setting('{FORMAT_SETTING}', true) is not distinct from '{{format.version}}'
        ) not valid;
    {{format.before_upgrade}} {{pending}}
end $migration$
"""


@dataclass(frozen=True)
class PostgresFormat(Format):
    version_table: str
    # Every write to the format changes a row of this table.
    fence_table: str
    # PL/pgSQL that deals with older processes that are at work. It has the fence table's lock.
    before_upgrade: str = ""

    @property
    def ddl(self) -> str:
        return (
            f"create table {self.version_table} (version integer not null);\n"
            f"insert into {self.version_table} values ({self.version});\n"
        ) + self.pending(None, "")

    async def migrate(self, database: Database, subject: str) -> None:
        """Creates the tables or brings them up to date, all or nothing. Raises Unusable."""
        [(exists,)] = await database.fetch("select to_regclass($1)::text", self.version_table)
        if not exists:
            await database.fetch(_CREATE.format(format=self))
        while True:
            [(found,)] = await database.fetch(f"select max(version) from {self.version_table}")
            if not (pending := self.pending(found or 0, subject)):
                return
            upgrade = _UPGRADE.format(format=self, found=found, pending=pending)
            problem = f"{subject} cannot be migrated from format {found} to {self.version}"
            try:
                async with database.connection() as connection:
                    await connection.execute(upgrade, timeout=_UPGRADE_TIMEOUT_S)
            except asyncpg.InsufficientPrivilegeError as error:
                raise Unusable(
                    f"{problem}: {error.args[0]}. Start once as the role that owns its tables, "
                    "and then grant this role its rights on any new ones."
                ) from None
            except asyncpg.LockNotAvailableError:
                # Each try stalls the older processes that queue behind it, so there is only one.
                raise Unusable(
                    f"{problem}: another session, such as a backup, holds its tables. "
                    "Start again when that has ended."
                ) from None
