"""Ways to move 1 from an account in one PostgreSQL to an account in another.

Each runs the same two statements from one process, with a connection to each database for every
transfer in flight, prepared statements, and no reset or ping of a pooled connection.
"""

import asyncio
import contextlib
import random
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import asyncpg
import sqlalchemy
from sqlalchemy.orm import Session

from bench.load import ACCOUNTS
from participant_sdk import Call, Client, Participant
from participant_sdk.sql import Postgres

_CHANGE = "update accounts set balance = balance + $2 where id = $1"


class Done(NamedTuple):
    source: int
    target: int
    latency_s: float


# Runs transfers in a closed loop until a time on the performance counter.
Run = Callable[[float], Awaitable[list[Done]]]
Transfer = Callable[[int, int], Awaitable[None]]


def _pick() -> tuple[int, int]:
    return random.randrange(ACCOUNTS), random.randrange(ACCOUNTS)


def _on_tasks(transfers: Sequence[Transfer]) -> Run:
    async def run(end_s: float) -> list[Done]:
        done = []

        async def work(transfer: Transfer) -> None:
            while (began_s := time.perf_counter()) < end_s:
                await transfer(*(accounts := _pick()))
                done.append(Done(*accounts, time.perf_counter() - began_s))

        await asyncio.gather(*map(work, transfers))
        return done

    return run


@contextlib.asynccontextmanager
async def txcoord(
    urls: Sequence[str], concurrency: int, address: str, *, one_shot: bool
) -> AsyncIterator[Run]:
    """`one_shot` sends both changes as methods, in one request."""

    def bank(name: str, url: str) -> tuple[Participant, Callable[[int, int], Awaitable[None]]]:
        database = Postgres(url, pool_size=concurrency)
        participant = Participant(
            f"{name}, one-shot" if one_shot else name, database, address=address
        )

        @participant.method
        async def change(account: int, amount: int) -> None:
            async with database.connection() as connection:
                await connection.execute(_CHANGE, account, amount)

        return participant, change

    (first, change_first), (second, change_second) = map(bank, ("first", "second"), urls)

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
            yield _on_tasks([in_one_request if one_shot else in_a_block] * concurrency)


@contextlib.asynccontextmanager
async def asyncpg_without_log(urls: Sequence[str], concurrency: int) -> AsyncIterator[Run]:
    """The ceiling. It keeps no decision, so a kill between its commits loses money."""
    async with contextlib.AsyncExitStack() as stack:

        async def connect() -> Transfer:
            first, second = [await asyncpg.connect(url) for url in urls]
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

        yield _on_tasks([await connect() for _ in range(concurrency)])


@contextlib.asynccontextmanager
async def sqlalchemy_twophase(urls: Sequence[str], concurrency: int) -> AsyncIterator[Run]:
    """It keeps no decision either. The threads loop by themselves, away from the event loop."""
    change = sqlalchemy.text("update accounts set balance = balance + :amount where id = :id")
    first, second = engines = [
        sqlalchemy.create_engine(
            url.replace("://", "+psycopg://", 1), pool_size=concurrency, pool_reset_on_return=None
        )
        for url in urls
    ]

    def work(end_s: float) -> list[Done]:
        done = []
        while (began_s := time.perf_counter()) < end_s:
            source, target = _pick()
            with Session(twophase=True) as session, session.begin():
                for engine, account, amount in ((first, source, -1), (second, target, 1)):
                    values = {"id": account, "amount": amount}
                    session.execute(change, values, bind_arguments={"bind": engine})
            done.append(Done(source, target, time.perf_counter() - began_s))
        return done

    async def run(end_s: float) -> list[Done]:
        futures = [asyncio.wrap_future(threads.submit(work, end_s)) for _ in range(concurrency)]
        return [each for done in await asyncio.gather(*futures) for each in done]

    try:
        with ThreadPoolExecutor(concurrency) as threads:
            yield run
    finally:
        for engine in engines:
            engine.dispose()
