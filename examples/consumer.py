"""A consumer that applies each message once, however often it comes: python -m examples.consumer"""

import asyncio
import tempfile
from dataclasses import dataclass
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


async def main(cluster: Cluster) -> None:
    store = StateStore(cluster.folder / "wallets")
    accounts = store.state("accounts", Account)

    async def consume(message: Message) -> int:
        def add(account: Account) -> int:
            account.balance += message.amount
            return account.balance

        async def apply() -> int:
            return await accounts[message.account].update(add)

        # The queue's name keeps these ids apart from those of other queues.
        return await client.run(apply, operation_id=f"deposits/{message.id}", request=message)

    async with Client(cluster.address) as client:
        await client.outcome(operation_id="is the coordinator up?", timeout=60)
        async with Participant("wallets", store, address=cluster.address):
            for message in DELIVERIES:
                print(f"{message.id} left the balance at {await consume(message)}")
                # Acknowledge here. After an error or a crash, let the broker send it again.
            async with client.transaction(read_only=True):
                print(f"ida has {await accounts['ida'].read(lambda account: account.balance)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder), banks=()) as cluster:
        cluster.start(COORDINATOR)
        asyncio.run(main(cluster))
