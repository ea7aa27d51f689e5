"""A participant with an append-only ledger, in which locking the rows that exist would not do."""

from participant_sdk import Participant
from tests.faults import traps
from tests.faults.programs import serve
from tests.support.sql import execute, make_resource

OPENING_BALANCE = 1_000
TABLES = (
    "create table ledger (amount integer not null)",
    f"insert into ledger values ({OPENING_BALANCE})",
)


def bank(name, url, address):
    driver = "Postgres" if url.startswith("postgresql") else "asyncmy"
    resource = make_resource(driver, url, pool_size=20)
    for step in ("prepare", "commit"):
        traps.watch(resource, step, lambda _, step=step: [step])
    participant = Participant(name, resource, address=address)

    @participant.method
    async def append(amount: int) -> None:
        await execute(resource, f"insert into ledger values ({amount})")

    @participant.method(read_only=True)
    async def total() -> tuple[int, int]:
        [(amount, entries)] = await execute(resource, "select sum(amount), count(*) from ledger")
        return int(amount), entries

    serve(participant)
