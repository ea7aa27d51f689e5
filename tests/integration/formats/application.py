"""The application whose data the fixtures hold. The first release can run this file too."""

import dataclasses
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

from participant_sdk import Call, Command, Participant, StateStore
from participant_sdk.sql import SQLAlchemy

# A store's identity depends on its database's name in MariaDB, and on its oid in PostgreSQL.
DATABASE, OID = "released", 4_000_000_000
SELL = "update items set sold = sold + 1"


@dataclasses.dataclass
class Account:
    balance: int = 0


@dataclasses.dataclass
class Profile:
    name: str = ""
    ratio: float = 0.0
    limit: Decimal | None = None
    since: datetime | None = None
    card: UUID | None = None
    photo: bytes = b""
    tags: set[str] = dataclasses.field(default_factory=set)
    history: dict[int, list[Account]] = dataclasses.field(default_factory=dict)


PROFILE = Profile(
    "Zoë 😀",
    0.1,
    Decimal("10.50"),
    datetime(2020, 2, 29, 12, 30, tzinfo=UTC),
    UUID(int=7),
    b"\x00\xff",
    {"new"},
    {2020: [Account(2**62)]},
)


def add(account, amount):
    return {"account": account, "amount": amount}


def step(account, amount):
    return Command("bank", "add", add(account, amount), compensate="take")


TRANSFER = [Call("bank", "add", add("ida", -10)), Call("bank", "add", add("xiao", 10))]
SAGAS = {
    "completed": [step("completed", 1), step("completed", 2)],
    "compensated": [step("compensated", 5), Command("bank", "refuse", {}, compensate=None)],
    # Its second step waits for the lock of the prepared branch.
    "unfinished": [step("unfinished", 1), step("held", 20), step("unfinished", 2)],
}


def make_bank(name, place, **options):
    store = StateStore(place)
    bank = Participant(name, store, **options)
    accounts = store.state("accounts", Account)
    bank.states = accounts, store.state("profiles", Profile), store.state("notes", list[str])

    @bank.method
    async def add(account: str, amount: int) -> int:
        def change(state):
            state.balance += amount
            return state.balance

        return await accounts[account].update(change)

    @bank.method
    async def take(account: str, amount: int) -> None:
        await accounts[account].update(lambda s: setattr(s, "balance", s.balance - amount))

    @bank.method
    async def refuse() -> None:
        raise ValueError("no seat is left")

    return bank


def make_shop(database, stack, **options):
    driver = "asyncpg" if database.server.scheme == "postgresql" else "asyncmy"
    engine = create_async_engine(database.driver_url(driver))
    stack.push_async_callback(engine.dispose)
    resource = SQLAlchemy(engine)
    shop = Participant(database.server.scheme, resource, **options)

    @shop.method
    async def sell() -> None:
        async with resource.session() as session:
            await session.execute(text(SELL))

    return shop


def create_shop_database(server):
    oid = f" oid {OID}" if server.scheme == "postgresql" else ""
    server.query(f"create database {DATABASE}{oid}")
