"""The rows about too much load, and about load that lasts."""

import asyncio
import time

from bench.load import Sample
from bench.plots import plot_latency, plot_memory
from bench.repeats import Contender, Spread, progress
from bench.sites import local_site
from bench.targets.figures import Figure, Row, share
from bench.targets.setup import CONCURRENCY, Setup
from bench.workloads import Workload
from coordinator.cli.demo.cluster import COORDINATOR

_CURVE = (0.25, 0.5, 0.75, 1.0, 1.5)
_MEMORY_SAMPLES = 40


async def overload(setup: Setup, row: Row) -> None:
    workload, peaks = Workload(), list[float]()
    async with local_site(2, setup.accounts) as site:

        async def peak(seconds: float) -> Sample:
            sample = await workload.closed(site, CONCURRENCY).run(seconds)
            peaks.append(sample.per_second)
            return sample

        def offer(factor: float, stretch: float) -> Contender:
            async def run(seconds: float) -> Sample:
                return await workload.open(site, max(1, factor * peaks[-1])).run(stretch * seconds)

            return Contender(run, warm_up_s=0)

        # Twice the peak runs longest, so that the time in which the queues fill counts little.
        contenders = {"peak": Contender(peak), "2x": offer(2, 5)}
        contenders |= {f"{factor:g}x": offer(factor, 0.5) for factor in _CURVE}
        results = row.keep(await setup.plan.interleave(contenders))
        sizes_mib = site.peak_mib()
        row.audit_faults += await site.audit()
    twice = results["2x"]
    refused = (
        f"{sum(s.refusals for s in twice):,} refusals, {sum(s.aborts for s in twice):,} aborts"
    )
    waits_ms = Spread.of(sample.refusal_p50_ms for sample in twice)
    commits_ms = Spread.of(sample.p50_ms for sample in twice)
    row.figures += [
        share("Commits at twice the peak load, of the peak", twice, results["peak"], 0.8),
        Figure("Median time to a refusal at that load", waits_ms, "{:,.0f} ms", refused),
        Figure("Median time to a commit at that load", commits_ms, "{:,.0f} ms"),
        Figure(
            "Largest daemon or bank at that load",
            Spread.of([max(sizes_mib.values())]),
            "{:,.0f} MiB",
            at_most=150,
        ),
    ]
    name = f"latency{setup.suffix}.png"
    points = [results[f"{factor:g}x"] for factor in (*_CURVE, 2)]
    plot_latency({"One-shot transfers": points}, setup.folder / name)
    row.plots[name] = "Latency and commits against load, in an open loop"


async def memory(setup: Setup, row: Row) -> None:
    seconds = setup.plan.seconds * 20
    async with local_site(2, setup.accounts) as site:
        progress(f"Running one-shot transfers for {seconds:g} s.")
        sizes_mib: dict[str, list[float]] = {name: [] for name in site.cluster.processes}
        times_s, began_s = [], time.perf_counter()
        load = asyncio.ensure_future(Workload().closed(site, CONCURRENCY).run(seconds))
        for _ in range(_MEMORY_SAMPLES):
            await asyncio.sleep(seconds / _MEMORY_SAMPLES)
            times_s.append(time.perf_counter() - began_s)
            for name, sizes in sizes_mib.items():
                sizes.append(site.resident_mib(name))
        row.keep({"sustained": [await load]})
        peaks_mib = site.peak_mib()
        row.audit_faults += await site.audit()
    quarter = _MEMORY_SAMPLES // 4
    for title, process, peak_mib in (
        ("the coordinator", COORDINATOR, peaks_mib["peak_daemon_mib"]),
        ("a bank", site.cluster.banks[0], peaks_mib["peak_bank_mib"]),
    ):
        sizes = sizes_mib[process]
        third, last = max(sizes[-2 * quarter : -quarter]), max(sizes[-quarter:])
        row.figures += [
            Figure(
                f"Peak memory of {title} in {seconds:g} s of load",
                Spread.of([peak_mib]),
                "{:,.0f} MiB",
                at_most=150,
            ),
            Figure(
                f"Memory of {title}, last quarter against the third",
                Spread.of([last / third]),
                "{:.2f}x",
                f"{last:,.1f} MiB against {third:,.1f} MiB",
                at_most=1.05,
            ),
        ]
    name = f"memory{setup.suffix}.png"
    plot_memory(times_s, sizes_mib, setup.folder / name)
    row.plots[name] = "Memory under sustained load"
