"""The row that sets state in Redis and in Azure Table beside state in SQLite."""

import asyncio
import contextlib
import tempfile
from collections import Counter
from pathlib import Path

import click

from bench.ledger import Ledger
from bench.load import Sample, closed_loop
from bench.repeats import Contender, Spread, progress
from bench.sites import Site, bank_names
from bench.targets.figures import Figure, Row, rate, share
from bench.targets.setup import Setup
from bench.workloads import Workload
from coordinator.cli.demo.cluster import COORDINATOR, Cluster
from throwaway import ServerFailed

_CALLERS = 32
# Azurite takes milliseconds for each.
_MAX_ACCOUNTS = 1_000


class _Processes(Cluster):
    def __init__(self, folder: Path, kind: str, place: str) -> None:
        super().__init__(folder, bank_names(2))
        self._kind, self._place = kind, place

    def command(self, name: str) -> list[str]:
        if name == COORDINATOR:
            return super().command(name)
        return ["bench.counted_bank", name, self._kind, self._place or str(self.folder / name)]


class _Contest:
    """Transfers between two banks on one kind of storage."""

    def __init__(self, cluster: _Processes, site: Site) -> None:
        self._cluster, self._site = cluster, site
        # For each run, the requests of both banks for each commit.
        self.costs: list[dict[str, float]] = []

    async def start(self, accounts: int) -> None:
        await self._cluster.start_all(self._site.client)
        for bank in self._cluster.banks:
            balances = await self._site.call_accounts(bank, accounts, "change", amount=10**9)
            self._site.ledgers[bank] = Ledger(balances)

    async def run(self, seconds: float) -> Sample:
        transfer, commits = Workload().operation(self._site), 0

        async def counted() -> None:
            nonlocal commits
            await transfer()
            commits += 1

        before = await self._requests()
        sample = await closed_loop([counted] * _CALLERS, seconds)
        after = await self._requests()
        self.costs.append({kind: (after[kind] - before[kind]) / max(commits, 1) for kind in after})
        return sample

    async def _requests(self) -> Counter[str]:
        total = Counter[str]()
        for bank in self._cluster.banks:
            total.update(await self._site.client.call(bank, "requests"))
        return total

    async def audit(self) -> list[str]:
        """After a restart, so that the balances come from the storage."""
        await asyncio.gather(*map(self._cluster.stop, self._cluster.banks))
        await self._cluster.stop(COORDINATOR)
        await self._cluster.start_all(self._site.client)
        return await self._site.audit()


async def storages(setup: Setup, row: Row) -> None:
    # Their clients are slow to import.
    from throwaway.azurite import Azurite
    from throwaway.redis import RedisServer

    async with contextlib.AsyncExitStack() as stack:
        try:
            redis, azurite = stack.enter_context(RedisServer()), stack.enter_context(Azurite())
        except ServerFailed as error:
            raise click.ClickException(str(error)) from None
        places = {"SQLite": "", "Redis": redis.url(), "Azure Table": azurite.connection_string}
        contests = {}
        for kind, place in places.items():
            progress(f"Starting a coordinator and 2 banks on {kind}.")
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            cluster = stack.enter_context(_Processes(folder, kind, place))
            site = await stack.enter_async_context(contextlib.aclosing(Site(cluster.address)))
            contests[kind] = _Contest(cluster, site)
            await contests[kind].start(min(setup.accounts, _MAX_ACCOUNTS))
        contenders = {kind: Contender(contest.run) for kind, contest in contests.items()}
        results = row.keep(await setup.plan.interleave(contenders))
        for kind, contest in contests.items():
            where = "Azure Table (Azurite)" if kind == "Azure Table" else kind
            what = f"State in {where}, {_CALLERS} callers"
            row.figures.append(
                rate(what, results[kind])
                if kind == "SQLite"
                else share(f"{what}, against SQLite", results[kind], results["SQLite"])
            )
            costs = contest.costs[-setup.plan.repeats :]
            writes, reads = (Spread.of(cost[each] for cost in costs) for each in ("write", "read"))
            row.figures.append(
                Figure(
                    f"Write requests to {kind} for each transfer, by both banks",
                    writes,
                    "{:.2f}",
                    f"and {reads.median:.2f} read requests",
                    at_most=1 if kind == "Azure Table" else None,
                )
            )
            row.audit_faults += await contest.audit()
