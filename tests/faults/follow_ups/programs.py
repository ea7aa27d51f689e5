"""An application that enqueues calls and starts sagas, and the participant that receives them.

Both keep named lists in a transactional store. Whatever happens outside transactions is noted in
plain files, a line at a time.
"""

import asyncio
import logging
import secrets
from pathlib import Path
from random import Random

import uvloop

from participant_sdk import (
    Call,
    Command,
    Flow,
    Participant,
    StateStore,
    TransactionAborted,
    TransactionError,
    TransactionOption,
    current_step,
    current_transaction,
)
from participant_sdk.sql import Postgres
from tests.faults.programs import offer_leftovers
from tests.support.waiting import until

APPLICATION, RECEIVER = "application", "receiver"
KEYS = ("a", "b", "c", "d")
TABLE = "create table lists (name text primary key, items text[] not null)"
_APPEND = (
    "insert into lists values ($1, array[$2]) "
    "on conflict (name) do update set items = lists.items || excluded.items"
)
_CALLERS = 8
# The calls of one key go one at a time, so callers that never paused would outrun them.
_PAUSE_S = 0.15


class Lists:
    def __init__(self, location):
        self._is_sql = location.startswith("postgresql:")
        self.resource = Postgres(location) if self._is_sql else StateStore(location)
        self._state = None if self._is_sql else self.resource.state("lists", list[str])

    async def append(self, name, item):
        if not self._is_sql:
            return await self._state[name].update(lambda items: items.append(item))
        async with self.resource.connection() as connection:
            return await connection.execute(_APPEND, name, item)

    async def read(self, name):
        if not self._is_sql:
            return await self._state[name].read(list)
        async with self.resource.connection() as connection:
            return await connection.fetchval("select items from lists where name = $1", name) or []


def note(path, *words):
    with path.open("a") as file:
        file.write(" ".join(words) + "\n")


def has_saga(item):
    return item[0] in "0123"


def is_approved(item):
    return item[0] in "01"


def run(name, location, address):
    store, folder = location
    lists = Lists(store)
    participant = Participant(name, lists.resource, address=address)
    offer_leftovers(participant)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")

    @participant.method(read_only=True)
    async def read(name: str) -> list[str]:
        return await lists.read(name)

    if name == RECEIVER:
        _offer_receiving(participant, lists, Path(folder))
        participant.run()
    else:
        uvloop.run(_send(participant, lists, Path(folder)))


def _offer_receiving(receiver, lists, folder):
    @receiver.method
    async def append(name: str, item: str) -> None:
        await lists.append(name, item)

    @receiver.method
    async def undo(name: str, item: str) -> None:
        await lists.append(name, f"undo {item}")

    @receiver.method(external=True)
    async def notify(name: str, item: str) -> None:
        note(folder / "notified", name, item, current_step().idempotency_key)


async def follow_up(client, key, item):
    transaction, arguments = current_transaction(), {"name": key, "item": item}
    transaction.enqueue(Call(RECEIVER, "append", arguments), order_key=key)
    transaction.enqueue(Call(RECEIVER, "notify", arguments), order_key=f"notify {key}")
    if has_saga(item):
        await client.start_saga(Call(APPLICATION, "order", {"item": item}), operation_id=item)


async def _send(application, lists, folder):
    client, random = application.client, Random()

    @application.saga
    async def order(flow: Flow, item: str) -> None:
        def step(word):
            return Command(RECEIVER, "append", {"name": item, "item": word}, compensate="undo")

        await flow.step(step("hold"))
        await flow.parallel(step("pack"), step("pack"))
        await flow.sleep(0.05)
        if not await flow.wait("approval"):
            raise ValueError("not approved")
        await flow.step(step("ship"))

    @application.method(TransactionOption.JOIN)
    async def record(key: str, item: str, fails: bool = False) -> None:
        # The lock on the list makes its order that of the commits.
        await lists.append(key, item)
        await follow_up(client, key, item)
        if fails:
            raise ValueError("changed its mind")

    async def in_a_block(key, item, fails):
        async with client.transaction():
            await record(key, item, fails)

    async def in_a_method(key, item, fails):
        arguments = {"key": key, "item": item, "fails": fails}
        await client.transact([Call(APPLICATION, "record", arguments)])

    async def before_a_refusal(key, item, fails):
        """The call is enqueued and its branch is well. The transaction fails afterwards."""
        async with client.transaction():
            await client.call(APPLICATION, "record", key=key, item=item)
            if fails:
                raise ValueError("changed its mind")

    async def attempt(item):
        form = random.choice((in_a_block, in_a_method, before_a_refusal))
        note(folder / "answers", "asked", item)
        try:
            await form(random.choice(KEYS), item, random.random() < 0.25)
        except (ValueError, TransactionAborted):
            note(folder / "answers", "aborted", item)
            return
        note(folder / "answers", "committed", item)
        if has_saga(item):
            await (await client.saga(operation_id=item)).signal("approval", is_approved(item))

    async def call():
        while not (folder / "stop").exists():
            try:
                await attempt(secrets.token_hex(6))
            except TransactionError as error:
                logging.info("No answer: %r", error)
            await asyncio.sleep(random.uniform(0, _PAUSE_S))

    async with application:
        await until(lambda: not (folder / "hold").exists())
        await asyncio.gather(*(call() for _ in range(_CALLERS)))
        (folder / "stopped").touch()
        await application.wait()
