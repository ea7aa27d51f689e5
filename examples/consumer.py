"""Two consumers that each apply a message once, however often it comes.

Run it with: python -m examples.consumer
"""

import asyncio
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from coordinator.cli.demo.cluster import COORDINATOR, Cluster
from participant_sdk import Client, Participant, StateStore


@dataclass(frozen=True)
class Message:
    id: str
    account: str
    amount: int


@dataclass
class Account:
    balance: int = 0


# A broker sends a message again whenever it misses the acknowledgement.
DELIVERIES = [Message("m-1", "ida", 10), Message("m-2", "ida", 5), Message("m-1", "ida", 10)]


async def consume(cluster: Cluster, name: str) -> None:
    """Keeps its own total of each account's deposits."""
    store = StateStore(cluster.folder / name)
    accounts = store.state("accounts", Account)
    # Both consumers see the same message ids. With no namespace, one would skip the other's work.
    participant = Participant(name, store, address=cluster.address, namespace=name)
    client = participant.client

    async def apply(message: Message) -> int:
        def add(account: Account) -> int:
            account.balance += message.amount
            return account.balance

        return await accounts[message.account].update(add)

    async with participant:
        for message in DELIVERIES:
            # The queue's name keeps these ids apart from those of other queues.
            balance = await client.run(
                partial(apply, message), operation_id=f"deposits/{message.id}", request=message
            )
            print(f"{message.id} left the balance at {balance}")
            # Acknowledge here. After an error or a crash, let the broker send it again.
        async with client.transaction(read_only=True):
            print(f"ida has {await accounts['ida'].read(lambda account: account.balance)}")


async def main(cluster: Cluster) -> None:
    async with Client(cluster.address) as client:
        await client.outcome(operation_id="is the coordinator up?", timeout=60)
    for name in ("wallets", "reports"):
        print(f"{name}:")
        await consume(cluster, name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder), banks=()) as cluster:
        cluster.start(COORDINATOR)
        asyncio.run(main(cluster))
