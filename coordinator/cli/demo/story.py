"""The demo itself: transfers under way, two kills, and an audit."""

import asyncio
import random
from collections import Counter

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from coordinator.cli.demo.audit import Transfer, audit
from coordinator.cli.demo.cluster import COORDINATOR, Cluster, ClusterFailed
from participant_sdk import (
    Client,
    CoordinatorUnavailable,
    Outcome,
    TransactionAborted,
    TransactionInDoubt,
)

_WORKERS = 32
_ACCOUNTS = 200
_STAGE_S = 2.0
_STAGE_TRANSFERS = 100
_STAGE_LIMIT_S = 30.0


class Story:
    def __init__(self, cluster: Cluster, client: Client, console: Console) -> None:
        self._cluster = cluster
        self._client = client
        self._console = console
        self._transfers: list[Transfer] = []
        self._counts: Counter[Outcome] = Counter()
        self._stopping = False
        self._progress = Progress(
            TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn(), console=console
        )
        self._bar = self._progress.add_task("", total=3)

    async def tell(self) -> bool:
        """Returns whether the audit passed."""
        cluster, say = self._cluster, self._console.print
        say("Starting a coordinator and two banks, each in a process of its own.")
        await cluster.start_all(self._client)
        say(f"{_WORKERS} clients move money between the banks. Overdrafts abort.")
        with self._progress:
            async with asyncio.TaskGroup() as workers:
                for _ in range(_WORKERS):
                    workers.create_task(self._work())
                await self._stage(0)
                for stage, name in enumerate((COORDINATOR, cluster.banks[1]), start=1):
                    cluster.kill(name)
                    say(f"[red]kill -9 {name}[/], after {self._tally()}. Restarting it.")
                    cluster.start(name)
                    await self._stage(stage)
                self._stopping = True
            self._progress.update(self._bar, description=self._tally())
        for transfer in self._transfers:
            if transfer.outcome is Outcome.UNKNOWN:
                transfer.outcome = await self._client.outcome(transfer.transaction_id)
        say("Stopping everything, and reading the banks' files:")
        claims = audit(self._transfers, await cluster.close_books())
        for claim, holds in claims.items():
            say(f"  {'[green]ok[/]    ' if holds else '[red]FAILED[/]'} {claim}")
        passed = all(claims.values())
        say("[green]The audit passed.[/]" if passed else "[red]The audit failed.[/]")
        return passed

    def _tally(self) -> str:
        committed, aborted = self._counts[Outcome.COMMITTED], self._counts[Outcome.ABORTED]
        return f"{committed:,} committed and {aborted:,} aborted"

    async def _stage(self, number: int) -> None:
        """Lasts a moment, and until transfers are seen to commit."""
        loop = asyncio.get_running_loop()
        began_s, before = loop.time(), self._counts[Outcome.COMMITTED]
        done = 0.0
        while done < 1:
            await asyncio.sleep(0.05)
            if loop.time() - began_s > _STAGE_LIMIT_S:
                raise ClusterFailed("Transfers stopped committing.")
            committed = self._counts[Outcome.COMMITTED] - before
            done = min((loop.time() - began_s) / _STAGE_S, committed / _STAGE_TRANSFERS, 1)
            self._progress.update(self._bar, completed=number + done, description=self._tally())

    async def _work(self) -> None:
        while not self._stopping:
            amount = random.choice((-1, 1)) * random.randint(1, 300)
            first, second = self._cluster.banks
            sides = ((first, _account(), amount), (second, _account(), -amount))
            transfer = Transfer(str(len(self._transfers)), sides)
            self._transfers.append(transfer)
            try:
                await self._client.transact(transfer.calls(), attempts=1)
                transfer.outcome = Outcome.COMMITTED
            except (TransactionAborted, CoordinatorUnavailable):
                transfer.outcome = Outcome.ABORTED
            except TransactionInDoubt as error:
                transfer.transaction_id = error.transaction_id
            self._counts[transfer.outcome] += 1


def _account() -> str:
    return str(random.randrange(_ACCOUNTS))
