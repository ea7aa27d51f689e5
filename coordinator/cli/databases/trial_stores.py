"""The rows that `txcoord doctor` enrols for its trials: their names, and how they are removed."""

import contextlib
import re
import secrets
import time

from coordinator.cli.databases.connection import Database, DatabaseFailed
from participant_sdk.sql._dialects.ledger import Store

# No trial takes this long, so the command that began it was killed.
ABANDONED_S = 300
# MariaDB keeps a branch for a connection until it has seen that connection close.
_ROLLBACK_TRIES = 20
_NAME = re.compile(r"txcoord doctor (\d{10}) [0-9a-f]{16}")


def new_name() -> str:
    return f"txcoord doctor {int(time.time()):010d} {secrets.token_hex(8)}"


def is_trial(store: Store) -> bool:
    return _NAME.fullmatch(store.name) is not None


def remove(database: Database, name: str) -> None:
    """The row goes last, since it is what tells that the branches and markers are a trial's."""
    do, ledger, dialect = database.do, database.ledger, database.dialect
    if not dialect.has_tables or (store := do(ledger.store, name)) is None:
        return
    held = set(do(ledger.prepared, store.store_id))
    for _ in range(_ROLLBACK_TRIES):
        held = held and held.difference(do(ledger.settle, store.store_id, rollbacks=held))
    if held:
        raise DatabaseFailed("A connection still holds its prepared branch.", "")
    do(ledger.forget, store.store_id, do(ledger.applied, store.store_id))
    do(dialect.write, f"DELETE FROM {dialect.stores} WHERE name = {dialect.literal(name)}")


def remove_abandoned(database: Database) -> None:
    for store in database.do(database.ledger.stores):
        if (match := _NAME.fullmatch(store.name)) and int(match[1]) < time.time() - ABANDONED_S:
            # It may be another role's, and is in nobody's way.
            with contextlib.suppress(DatabaseFailed):
                remove(database, store.name)


def drop_unused_tables(database: Database) -> None:
    """Were they left, they would belong to this role, which may not be the application's."""
    dialect = database.dialect
    stores, applied = dialect.stores, dialect.applied

    def are_unused() -> bool:
        used = (f"{stores} WHERE length(name) > 0", applied)
        return not any(database.rows(f"SELECT 1 FROM {rows} LIMIT 1") for rows in used)

    if not (dialect.has_tables and are_unused()):
        return
    # A participant may be starting just now, so look again under a lock.
    if dialect.name == "postgresql":
        database.run(f"BEGIN ISOLATION LEVEL READ COMMITTED;LOCK {stores}, {applied}")
    else:
        database.run(f"LOCK TABLES {stores} WRITE, {applied} WRITE")
    if are_unused():
        database.run(f"DROP TABLE {stores}, {applied}")
    database.run("COMMIT" if dialect.name == "postgresql" else "UNLOCK TABLES")
    database.do(dialect.survey)
