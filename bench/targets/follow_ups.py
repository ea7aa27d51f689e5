"""The rows of enqueued calls, saga functions, and sagas that wait."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from bench.load import Sample, closed_loop
from bench.moves import APPROVAL, Move, change
from bench.repeats import Contender, Spread, progress
from bench.sites import LocalSite, Site, local_site
from bench.targets.figures import Figure, Row, share
from bench.targets.setup import CONCURRENCY, Setup
from bench.workloads import Send, Workload
from coordinator.cli.demo.cluster import ClusterFailed
from participant_sdk import Call, Saga
from txcoord.process.collector import calm_collector
from txcoord.v1.monitor_pb2 import GetStatusResponse

_ACCOUNTS_PER_WAITING_SAGA = 2
# The audit signals one saga in so many. It counts the others.
_SAMPLE = 50
_REST_TIMEOUT_S = 120.0


async def _enqueue_in_a_method(site: Site, moves: Sequence[Move]) -> None:
    (bank, account, amount), second, then = moves
    first = Call(
        bank, "change_and_enqueue", {"account": str(account), "amount": amount, "then": then}
    )
    await site.client.transact([first, change(second)], attempts=1)


async def _enqueue_in_a_block(site: Site, moves: Sequence[Move]) -> None:
    async with site.client.transaction() as transaction:
        for bank, account, amount in moves[:2]:
            await site.client.call(bank, "change", account=str(account), amount=amount)
        transaction.enqueue(change(moves[2]))


async def _until(site: LocalSite, is_done: Callable[[GetStatusResponse], bool]) -> None:
    deadline_s = time.perf_counter() + _REST_TIMEOUT_S
    while not is_done(await site.status()):
        if time.perf_counter() > deadline_s:
            raise ClusterFailed("The coordinator did not work off its backlog in time.")
        await asyncio.sleep(0.03)


def _until_delivered(site: LocalSite, send: Send) -> Contender:
    """The time to deliver the backlog counts too."""
    callers = [Workload(participants=3).operation(site, send)] * CONCURRENCY

    async def run(seconds: float) -> Sample:
        began_s = time.perf_counter()
        sample = await closed_loop(callers, seconds)
        commits = sample.per_second * (time.perf_counter() - began_s)
        await _until(site, lambda status: not any(status.enqueued_calls.values()))
        return replace(sample, per_second=commits / (time.perf_counter() - began_s))

    return Contender(run)


async def enqueue(setup: Setup, row: Row) -> None:
    """A transfer between two banks, with and without a call to a third."""
    forms = {"one-shot": _enqueue_in_a_method, "interactive": _enqueue_in_a_block}
    async with local_site(3, setup.accounts) as site:
        contenders = {}
        for mode, send in forms.items():
            contenders[mode] = Workload(mode).closed(site, CONCURRENCY)
            contenders[f"{mode}, enqueuing"] = _until_delivered(site, send)
        results = row.keep(await setup.stretched(0.5).interleave(contenders))
        row.audit_faults += await site.audit()
    for mode in forms:
        what = f"{mode.capitalize()} transfers with one enqueued call, delivered, of the plain rate"
        row.figures.append(share(what, results[f"{mode}, enqueuing"], results[mode], 0.4))


async def functions(setup: Setup, row: Row) -> None:
    async with local_site(3, setup.accounts) as site:
        workloads = [Workload(mode, participants=3) for mode in ("function", "saga")]
        contenders = {str(workload): workload.closed(site, CONCURRENCY) for workload in workloads}
        function, listed = row.keep(await setup.plan.interleave(contenders)).values()
        row.audit_faults += await site.audit()
    row.figures.append(
        share("A saga function of three steps, of the same list", function, listed, 0.5)
    )


async def waiting(setup: Setup, row: Row) -> None:
    count = max(1, setup.accounts // _ACCOUNTS_PER_WAITING_SAGA)
    async with local_site(2, setup.accounts) as loaded, local_site(2, setup.accounts) as empty:
        sample = await _start_waiting(loaded, count)
        contenders = {
            name: Workload().closed(site, CONCURRENCY)
            for name, site in ((f"{count:,} waiting", loaded), ("none waiting", empty))
        }
        # The target leaves little room for noise, so there are more turns, and shorter ones.
        plan = replace(setup.stretched(0.5), repeats=3 * setup.plan.repeats)
        beside, alone = row.keep(await plan.interleave(contenders)).values()
        large_mib, small_mib = (
            sum(map(site.resident_mib, site.cluster.processes)) for site in (loaded, empty)
        )
        if (found := (await loaded.status()).waiting_sagas) != count:
            row.audit_faults.append(f"{found:,} of {count:,} sagas are waiting")
        for saga, (bank, account, amount) in sample:
            await saga.signal(APPROVAL)
            loaded.ledgers[bank].balances[account] += amount
        await asyncio.gather(*(saga.result(timeout=_REST_TIMEOUT_S) for saga, _ in sample))
        row.audit_faults += await loaded.audit() + await empty.audit()
    row.figures += [
        share(f"One-shots while {count:,} sagas wait, of the rate with none", beside, alone, 0.95),
        Figure(
            f"Memory that {count:,} waiting sagas add, in the daemon and the banks",
            Spread.of([large_mib - small_mib]),
            "{:,.0f} MiB",
            f"{large_mib:,.0f} MiB against {small_mib:,.0f} MiB",
            at_most=200,
        ),
    ]


async def _start_waiting(site: LocalSite, count: int) -> list[tuple[Saga[Any], Move]]:
    """Functions that each make one move, and then wait. Returns some, with their next moves."""
    progress(f"Starting {count:,} sagas.")
    (payer, ledger), (payee, _) = site.ledgers.items()
    numbers, sample = iter(range(count)), []

    async def start() -> None:
        for number in numbers:
            account = number % ledger.accounts
            moves = [(payer, account, -1), (payee, account, 1)]
            saga = await site.client.start_saga(Call(payer, "once_approved", {"moves": moves}))
            ledger.balances[account] -= 1
            if number % _SAMPLE == 0:
                sample.append((saga, moves[1]))

    await asyncio.gather(*(start() for _ in range(CONCURRENCY)))
    await _until(site, lambda status: status.waiting_sagas == count)
    calm_collector()
    return sample
