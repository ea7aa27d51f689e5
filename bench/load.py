"""Drives transfers in a closed loop, and keeps what is needed to audit them."""

import asyncio
import random
import time
from collections import Counter
from dataclasses import dataclass, field

from participant_sdk import Call, Client, TransactionAborted

ACCOUNTS = 100_000
MODES = ("interactive", "one-shot")


@dataclass
class Tally:
    latencies_s: list[float] = field(default_factory=list)
    aborts: int = 0
    elapsed_s: float = 0.0


class Transfers:
    """Each moves 1 from a random account of bank-a to one of bank-b. Aborts are not retried."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self.sent: Counter[str] = Counter()
        self.received: Counter[str] = Counter()

    async def open_accounts(self) -> None:
        """Writes every account, so that the load runs on stores of the stated size."""
        for start in range(0, ACCOUNTS, 500):
            await self._client.transact(
                Call(bank, "change", {"account": str(account), "amount": 0})
                for bank in ("bank-a", "bank-b")
                for account in range(start, start + 500)
            )

    async def run(self, mode: str, concurrency: int, seconds: float) -> Tally:
        tally, start_s = Tally(), time.perf_counter()
        transfer = self._one_shot if mode == "one-shot" else self._interactive

        async def work() -> None:
            while (began_s := time.perf_counter()) < start_s + seconds:
                source, target = str(random.randrange(ACCOUNTS)), str(random.randrange(ACCOUNTS))
                try:
                    await transfer(source, target)
                except TransactionAborted:
                    tally.aborts += 1
                    continue
                tally.latencies_s.append(time.perf_counter() - began_s)
                self.sent[source] += 1
                self.received[target] += 1

        await asyncio.gather(*(work() for _ in range(concurrency)))
        tally.elapsed_s = time.perf_counter() - start_s
        return tally

    async def _one_shot(self, source: str, target: str) -> None:
        calls = [
            Call("bank-a", "change", {"account": source, "amount": -1}),
            Call("bank-b", "change", {"account": target, "amount": 1}),
        ]
        await self._client.transact(calls, attempts=1)

    async def _interactive(self, source: str, target: str) -> None:
        async with self._client.transaction():
            await self._client.call("bank-a", "change", account=source, amount=-1)
            await self._client.call("bank-b", "change", account=target, amount=1)
