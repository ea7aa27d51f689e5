"""The rows that set a site beside one with ten times the history, keys or participants."""

from bench.sites import LocalSite, local_site
from bench.targets.figures import Row, growth, share
from bench.targets.setup import CONCURRENCY, Setup
from bench.workloads import Workload
from coordinator.cli.demo.cluster import COORDINATOR

# Start-up is short and noisy. Loading ten times the data would go far past this.
_LEVEL = 1.2
_ACCOUNTS_PER_PARTICIPANT = 2_000


async def _throughput(
    setup: Setup, row: Row, what: str, large: LocalSite, small: LocalSite, workload: Workload
) -> None:
    contenders = {
        f"{what}: {name}": workload.closed(site, CONCURRENCY)
        for name, site in (("large", large), ("small", small))
    }
    of_large, of_small = row.keep(await setup.plan.interleave(contenders)).values()
    row.figures.append(share(f"Throughput with {what}", of_large, of_small, 0.8))


async def _compare(
    setup: Setup, row: Row, what: str, large: LocalSite, small: LocalSite, process: str
) -> None:
    """Throughput, and then restarts of the process that holds what grew."""
    await _throughput(setup, row, what, large, small, Workload())
    times_s: dict[LocalSite, list[float]] = {large: [], small: []}
    sizes_mib: dict[LocalSite, list[float]] = {large: [], small: []}
    for _ in range(setup.plan.repeats):
        for site in (large, small):
            await site.cluster.stop(process)
            times_s[site].append(await site.start([process]))
            sizes_mib[site].append(site.resident_mib(process))
    row.figures += [
        growth(f"Start-up time with {what}", times_s[large], times_s[small], "s", _LEVEL),
        growth(f"Memory at start with {what}", sizes_mib[large], sizes_mib[small], "MiB", _LEVEL),
    ]
    row.audit_faults += await large.audit() + await small.audit()


def _tenfold(count: int, things: str) -> str:
    return f"{10 * count:,} {things}, against {count:,}"


async def history(setup: Setup, row: Row) -> None:
    count = setup.accounts
    async with (
        local_site(2, count, records=10 * count) as large,
        local_site(2, count, records=count) as small,
    ):
        await _compare(setup, row, _tenfold(count, "records"), large, small, COORDINATOR)


async def keys(setup: Setup, row: Row) -> None:
    count = setup.accounts
    async with local_site(2, 10 * count) as large, local_site(2, count) as small:
        await _compare(setup, row, _tenfold(count, "keys"), large, small, small.cluster.banks[0])


async def participants(setup: Setup, row: Row) -> None:
    count = max(2, setup.accounts // _ACCOUNTS_PER_PARTICIPANT)
    async with (
        local_site(2, setup.accounts, small_banks=10 * count - 2) as large,
        local_site(2, setup.accounts, small_banks=count - 2) as small,
    ):
        await _throughput(setup, row, _tenfold(count, "attached"), large, small, Workload())
        what = _tenfold(count, "all in use")
        await _throughput(setup, row, what, large, small, Workload(scattered=True))
        # The target is for attached participants. This one shows what batching is worth.
        row.figures[-1].at_least = None
        row.audit_faults += await large.audit() + await small.audit()
