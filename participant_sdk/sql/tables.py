"""The two tables that txcoord keeps in a participant's database."""

VERSION = 1

# One row for each participant name: who the store is, and which log it belongs to (rule 15).
STORES = "txcoord_stores"
# One row for each commit whose acknowledgement is not yet durable (rule 13). It is inserted inside
# the branch, so it is there exactly if the branch committed.
APPLIED = "txcoord_applied"

_STORES = f"""\
CREATE TABLE IF NOT EXISTS {STORES} (
    name {{text}} PRIMARY KEY,
    version integer NOT NULL,
    seed {{text}} NOT NULL,
    store_position bigint NOT NULL DEFAULT 0,
    flushes bigint NOT NULL DEFAULT 0,
    log_id {{text}} NOT NULL DEFAULT '',
    epoch_id {{text}} NOT NULL DEFAULT '',
    log_position bigint NOT NULL DEFAULT 0
){{options}}"""
_APPLIED = f"""\
CREATE TABLE IF NOT EXISTS {APPLIED} (
    store_id {{id}} NOT NULL,
    transaction_id {{id}} NOT NULL,
    PRIMARY KEY (store_id, transaction_id)
){{options}}"""
_TYPES = {
    "postgresql": {"text": "text", "id": 'text COLLATE "C"', "options": ""},
    "mysql": {"text": "varbinary(256)", "id": "varbinary(50)", "options": " ENGINE=InnoDB"},
}


def create_statements(dialect: str) -> list[str]:
    name = dialect.strip().lower()
    types = _TYPES.get({"postgres": "postgresql", "mariadb": "mysql"}.get(name, name))
    if types is None:
        raise ValueError(f"The dialect must be postgresql, mariadb or mysql, not {dialect!r}.")
    return [table.format(**types) for table in (_STORES, _APPLIED)]


def ddl(dialect: str, role: str = "your_role") -> str:
    """What an administrator runs where the application's role may not create tables.

    `role` goes into the GRANT statements as it is, so quote it as the database requires.
    """
    grants = [
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON {table} TO {role}" for table in (STORES, APPLIED)
    ]
    return "".join(f"{statement};\n" for statement in (*create_statements(dialect), *grants))
