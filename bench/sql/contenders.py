"""Ways to move 1 from an account in one PostgreSQL to an account in another.

Each runs the same two statements from one process, with a connection to each database for every
transfer in flight, prepared statements, and no reset or ping of a pooled connection.
"""

import asyncio
import contextlib
import random
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import asyncpg
import sqlalchemy
from sqlalchemy.orm import Session

from bench.ledger import Ledger
from bench.load import Operation, Sample, Tally, closed_loop
from bench.repeats import Contender
from participant_sdk import Call, Client, Participant, sync
from participant_sdk.sql import Postgres, SQLAlchemy

BANKS = ("first", "second")
_BALANCE = "select balance from accounts where id = $1"
_CHANGE = "update accounts set balance = balance + $2 where id = $1"
_CHANGE_BY_NAME = sqlalchemy.text("update accounts set balance = balance + :amount where id = :id")


Transfer = Callable[[int, int], Awaitable[None]]


@dataclass(frozen=True)
class Databases:
    urls: Sequence[str]
    ledgers: Sequence[Ledger]
    concurrency: int

    @property
    def accounts(self) -> int:
        return self.ledgers[0].accounts

    def pick(self) -> tuple[int, int]:
        return random.randrange(self.accounts), random.randrange(self.accounts)

    def record(self, source: int, target: int) -> None:
        self.ledgers[0].balances[source] -= 1
        self.ledgers[1].balances[target] += 1

    def on_tasks(self, transfers: Sequence[Transfer]) -> Contender:
        async def operation(transfer: Transfer) -> None:
            await transfer(*(accounts := self.pick()))
            self.record(*accounts)

        callers = [partial(operation, transfer) for transfer in transfers]
        return Contender(partial(closed_loop, callers))

    def on_threads(
        self, threads: ThreadPoolExecutor, transfer: Callable[[int, int], None]
    ) -> Contender:
        """The threads loop by themselves, away from the event loop."""

        def work(end_s: float) -> list[tuple[int, int, float]]:
            done = []
            while (began_s := time.perf_counter()) < end_s:
                transfer(*(accounts := self.pick()))
                done.append((*accounts, time.perf_counter() - began_s))
            return done

        async def run(seconds: float) -> Sample:
            start_s = time.perf_counter()
            futures = [threads.submit(work, start_s + seconds) for _ in range(self.concurrency)]
            lists = await asyncio.gather(*map(asyncio.wrap_future, futures))
            elapsed_s = time.perf_counter() - start_s
            return self.tally((each for done in lists for each in done), elapsed_s)

        return Contender(run)

    def tally(self, done: Iterable[tuple[int, int, float]], elapsed_s: float) -> Sample:
        """For a loop that ran elsewhere, and kept each transfer's accounts and latency."""
        tally = Tally()
        for source, target, latency_s in done:
            self.record(source, target)
            tally.commit(latency_s)
        return tally.sample(tally.commits / elapsed_s)


@contextlib.asynccontextmanager
async def txcoord(
    databases: Databases, address: str, *, one_shot: bool, readers: int = 0
) -> AsyncIterator[Contender]:
    """`one_shot` sends both changes as methods, in one request. `readers` enlarge the pools."""

    def bank(name: str, url: str) -> tuple[Participant, Callable[[int, int], Awaitable[None]]]:
        database = Postgres(url, pool_size=databases.concurrency + readers)
        participant = Participant(
            f"{name}, one-shot" if one_shot else name, database, address=address
        )

        @participant.method
        async def change(account: int, amount: int) -> None:
            async with database.connection() as connection:
                await connection.execute(_CHANGE, account, amount)

        @participant.method(read_only=True)
        async def balance(account: int) -> int:
            async with database.connection() as connection:
                return int(await connection.fetchval(_BALANCE, account))

        return participant, change

    (first, change_first), (second, change_second) = map(bank, BANKS, databases.urls)

    async def in_a_block(source: int, target: int) -> None:
        async with client.transaction():
            await change_first(source, -1)
            await change_second(target, 1)

    async def in_one_request(source: int, target: int) -> None:
        await client.transact(
            [
                Call(first.name, "change", {"account": source, "amount": -1}),
                Call(second.name, "change", {"account": target, "amount": 1}),
            ]
        )

    async with Client(address) as client:
        # Waits until the coordinator serves.
        await client.outcome(operation_id="none")
        async with first, second:
            yield databases.on_tasks(
                [in_one_request if one_shot else in_a_block] * databases.concurrency
            )


@contextlib.asynccontextmanager
async def both_directions(databases: Databases, address: str) -> AsyncIterator[Operation]:
    """A `run` that starts at either database, with pools of the default size."""
    first, second = resources = [Postgres(url) for url in databases.urls]

    async def operation() -> None:
        async def transfer() -> None:
            for database, account, amount in moves:
                async with database.connection() as connection:
                    await connection.execute(_CHANGE, account, amount)

        source, target = databases.pick()
        moves = random.sample([(first, source, -1), (second, target, 1)], 2)
        await client.run(transfer)
        databases.record(source, target)

    async with contextlib.AsyncExitStack() as stack:
        client = await stack.enter_async_context(Client(address))
        await client.outcome(operation_id="none")
        for name, resource in zip(("first", "second"), resources, strict=True):
            await stack.enter_async_context(Participant(name, resource, address=address))
        yield operation


@contextlib.asynccontextmanager
async def asyncpg_without_log(databases: Databases) -> AsyncIterator[Contender]:
    """The ceiling. It keeps no decision, so a kill between its commits loses money."""
    async with contextlib.AsyncExitStack() as stack:

        async def connect() -> Transfer:
            first, second = [await asyncpg.connect(url) for url in databases.urls]
            stack.push_async_callback(first.close)
            stack.push_async_callback(second.close)

            async def transfer(source: int, target: int) -> None:
                gid = uuid.uuid4()
                await first.execute("begin")
                await first.execute(_CHANGE, source, -1)
                await second.execute("begin")
                await second.execute(_CHANGE, target, 1)
                for step in (f"prepare transaction '{gid}'", f"commit prepared '{gid}'"):
                    await asyncio.gather(first.execute(step), second.execute(step))

            return transfer

        yield databases.on_tasks([await connect() for _ in range(databases.concurrency)])


@contextlib.asynccontextmanager
async def sqlalchemy_twophase(databases: Databases) -> AsyncIterator[Contender]:
    """It keeps no decision either."""
    with _engines(databases) as engines, ThreadPoolExecutor(databases.concurrency) as threads:

        def transfer(source: int, target: int) -> None:
            _in_a_session(Session(twophase=True), engines, source, target)

        yield databases.on_threads(threads, transfer)


@contextlib.asynccontextmanager
async def txcoord_sessions(databases: Databases, address: str) -> AsyncIterator[Contender]:
    with blocking_sessions(databases, address) as (threads, transfer):
        yield databases.on_threads(threads, transfer)


@contextlib.contextmanager
def blocking_sessions(
    databases: Databases, address: str
) -> Iterator[tuple[ThreadPoolExecutor, Callable[[int, int], None]]]:
    """The same sessions, each in a transaction, and threads to run them on."""
    with contextlib.ExitStack() as stack:
        engines = stack.enter_context(_engines(databases))
        client = stack.enter_context(sync.Client(address))
        # Waits until the coordinator serves.
        client.outcome(operation_id="none")
        for name, engine in zip(("first", "second"), engines, strict=True):
            participant = Participant(f"{name}, sessions", SQLAlchemy(engine), address=address)
            stack.enter_context(participant)

        def transfer(source: int, target: int) -> None:
            with client.transaction():
                _in_a_session(Session(), engines, source, target)

        yield stack.enter_context(ThreadPoolExecutor(databases.concurrency)), transfer


@contextlib.contextmanager
def _engines(databases: Databases) -> Iterator[list[sqlalchemy.Engine]]:
    engines = [
        sqlalchemy.create_engine(
            url.replace("://", "+psycopg://", 1),
            pool_size=databases.concurrency,
            pool_reset_on_return=None,
        )
        for url in databases.urls
    ]
    try:
        yield engines
    finally:
        for engine in engines:
            engine.dispose()


def _in_a_session(
    session: Session, engines: Sequence[sqlalchemy.Engine], source: int, target: int
) -> None:
    with session, session.begin():
        for engine, account, amount in zip(engines, (source, target), (-1, 1), strict=True):
            values = {"id": account, "amount": amount}
            session.execute(_CHANGE_BY_NAME, values, bind_arguments={"bind": engine})
