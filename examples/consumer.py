"""Two RabbitMQ consumers that each apply a message once, however often it comes.

Run it with: python -m examples.consumer
It starts a broker of its own, and so needs RabbitMQ installed.
"""

import asyncio
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import aio_pika
import msgspec
from aio_pika.abc import AbstractChannel, AbstractIncomingMessage, AbstractQueue

from coordinator.cli.demo.cluster import COORDINATOR, Cluster
from participant_sdk import (
    InvalidRequest,
    OperationIdConflict,
    Participant,
    StateStore,
    TransactionError,
)
from throwaway.rabbitmq import RabbitMQ

EXCHANGE = "deposits"
PAUSE_S = 0.5


@dataclass(frozen=True)
class Deposit:
    account: str
    amount: int


@dataclass
class Account:
    balance: int = 0


class Consumer:
    """Keeps its own total of each account's deposits."""

    def __init__(self, name: str, folder: Path, address: str) -> None:
        store = StateStore(folder / name)
        self.name = name
        self.accounts = store.state("accounts", Account)
        # Both consumers see the same ids. With no namespace, one would skip the other's work.
        self.participant = Participant(name, store, address=address, namespace=name)

    async def declare_queue(self, channel: AbstractChannel) -> AbstractQueue:
        """A message that is rejected moves to a second queue, for a person to look at."""
        rejected = await channel.declare_queue(f"{self.name}.rejected", durable=True)
        to_rejected = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": rejected.name}
        queue = await channel.declare_queue(self.name, durable=True, arguments=to_rejected)
        await queue.bind(await channel.declare_exchange(EXCHANGE, "fanout", durable=True))
        return queue

    async def handle(self, message: AbstractIncomingMessage) -> None:
        """Only a commit leads to an acknowledgement. After a crash the broker sends it again."""
        try:
            balance = await self.apply_once(message)
        except (ValueError, InvalidRequest, OperationIdConflict) as error:
            print(f"{self.name} rejects {message.message_id!r}: {error!r}")
            await message.reject(requeue=False)
        else:
            print(f"{self.name}: {message.message_id!r} left the balance at {balance}")
            await message.ack()

    async def apply_once(self, message: AbstractIncomingMessage) -> int:
        if not message.message_id:
            raise ValueError("With no id, a repeat cannot be told from a new message.")
        deposit = msgspec.json.decode(message.body, type=Deposit)
        while True:
            try:
                return await self.participant.client.run(
                    partial(self.apply, deposit),
                    operation_id=f"{EXCHANGE}/{message.message_id}",
                    request=deposit,
                )
            except (InvalidRequest, OperationIdConflict):
                raise
            except TransactionError as error:
                # It is not the message's fault. Trying again here keeps the queue's order.
                print(f"{self.name} will try again: {error}")
                await asyncio.sleep(PAUSE_S)

    async def apply(self, deposit: Deposit) -> int:
        def add(account: Account) -> int:
            account.balance += deposit.amount
            return account.balance

        return await self.accounts[deposit.account].update(add)


async def main(url: str, folder: Path, address: str) -> None:
    consumers = [Consumer(name, folder, address) for name in ("wallets", "reports")]
    async with await aio_pika.connect_robust(url) as connection:
        channel = await connection.channel()
        await channel.set_qos(prefetch_count=10)
        queues = [await consumer.declare_queue(channel) for consumer in consumers]

        # A sender that misses the broker's confirmation sends the message again.
        deposits = [("m-1", 10), ("m-2", 5), ("m-1", 10), ("m-3", 1)]
        exchange = await channel.get_exchange(EXCHANGE)
        for message_id, amount in deposits:
            body = msgspec.json.encode(Deposit("ida", amount))
            await exchange.publish(aio_pika.Message(body, message_id=message_id), "")

        for consumer, queue in zip(consumers, queues, strict=True):
            async with consumer.participant, queue.iterator() as messages:
                # A service would go on for good: `async for message in messages`.
                for _ in deposits:
                    await consumer.handle(await anext(messages))


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(Path(folder), banks=()) as cluster,
        RabbitMQ() as broker,
    ):
        cluster.start(COORDINATOR)
        asyncio.run(main(broker.url, Path(folder), cluster.address))
