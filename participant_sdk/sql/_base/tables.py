"""The two tables that txcoord keeps in a participant's database."""

import shlex

from txcoord.storage.formats import Format

# One row for each participant name: who the store is, and which log it belongs to (rule 15).
STORES = "txcoord_stores"
# One row for each commit whose acknowledgement is not yet durable (rule 13). It is inserted inside
# the branch, so it is there exactly if the branch committed.
APPLIED = "txcoord_applied"

_VERSION_1 = f"""\
CREATE TABLE IF NOT EXISTS {STORES} (
    name {{text}} PRIMARY KEY,
    version integer NOT NULL,
    seed {{text}} NOT NULL,
    store_position bigint NOT NULL DEFAULT 0,
    flushes bigint NOT NULL DEFAULT 0,
    log_id {{text}} NOT NULL DEFAULT '',
    epoch_id {{text}} NOT NULL DEFAULT '',
    log_position bigint NOT NULL DEFAULT 0
){{options}};
CREATE TABLE IF NOT EXISTS {APPLIED} (
    store_id {{id}} NOT NULL,
    transaction_id {{id}} NOT NULL,
    PRIMARY KEY (store_id, transaction_id)
){{options}};
"""
# MariaDB commits each DDL statement by itself, so each must be safe to repeat, and the version in
# the stores' rows is set last. None may alter APPLIED, on which prepared branches hold locks.
FORMAT = Format((_VERSION_1,))
# The row with no name holds the version while no store does. Tables with no row have version 1.
_SET_VERSION = f"""\
INSERT INTO {STORES} (name, version, seed) VALUES ('', {{version}}, '') {{unless_there}};
UPDATE {STORES} SET version = greatest(version, {{version}});
"""
_TYPES = {
    "postgresql": {
        "text": "text",
        "id": 'text COLLATE "C"',
        "options": "",
        "unless_there": "ON CONFLICT DO NOTHING",
    },
    "mysql": {
        "text": "varbinary(256)",
        "id": "varbinary(50)",
        "options": " ENGINE=InnoDB",
        "unless_there": "ON DUPLICATE KEY UPDATE name = name",
    },
}


def migration(dialect: str, found: int | None = None) -> list[str]:
    """The statements that bring the tables up to date. Raises Unusable for a newer format."""
    name = dialect.strip().lower()
    types = _TYPES.get({"postgres": "postgresql", "mariadb": "mysql"}.get(name, name))
    if types is None:
        raise ValueError(f"The dialect must be postgresql, mariadb or mysql, not {dialect!r}.")
    scripts = [FORMAT.pending(found, STORES)]
    if FORMAT.version > (found or 1):
        scripts.append(_SET_VERSION)
    script = ";\n".join(scripts).format(**types, version=FORMAT.version)
    return [statement for statement in script.split(";\n") if statement.strip()]


def ddl(dialect: str, role: str = "your_role") -> str:
    """What an administrator runs where the application's role may not create tables.

    `role` goes into the GRANT statements as it is, so quote it as the database requires.
    """
    grants = [
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON {table} TO {role}" for table in (STORES, APPLIED)
    ]
    return "".join(f"{statement};\n" for statement in (*migration(dialect), *grants))


def were_dropped(participant: str) -> str:
    return (
        f"txcoord's tables {STORES} and {APPLIED} are gone. If a migration dropped them, take that "
        "out of it, and give Alembic participant_sdk.integrations.alembic.include_name. Once the "
        "participant has made them anew, as it does at a restart, run: "
        f"txcoord participants accept {shlex.quote(participant)}"
    )
