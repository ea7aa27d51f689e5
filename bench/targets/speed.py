"""The rows that compare speeds: with the yardstick, with peers, and among workloads."""

from pathlib import Path

from bench import sql, yardstick
from bench.repeats import Results, Spread
from bench.sites import local_site
from bench.targets.figures import Figure, Row, growth, rate, share
from bench.targets.setup import CONCURRENCY, Setup
from bench.workloads import Workload

_OURS = "txcoord"


async def _beside_the_yardstick(
    setup: Setup, row: Row, modes: list[str], concurrency: int, *extra: str
) -> Results:
    async with local_site(2, setup.accounts) as site:
        contenders = {}
        for mode in (*modes, *extra):
            if mode in modes:
                contenders[f"{_OURS} {mode}"] = Workload(mode).closed(site, concurrency)
            if setup.yardstick:
                contenders[mode] = yardstick.contender(setup.yardstick, mode, concurrency)
        results = row.keep(await setup.plan.interleave(contenders))
        row.audit_faults += await site.audit()
    return results


async def _throughput(setup: Setup, row: Row, mode: str, at_least: float, *extra: str) -> None:
    results = await _beside_the_yardstick(setup, row, [mode], CONCURRENCY, *extra)
    ours, title = results[f"{_OURS} {mode}"], f"{mode.capitalize()} transfers"
    row.figures.append(rate(f"{title}, concurrency {CONCURRENCY}", ours))
    if setup.yardstick:
        row.figures.append(share(f"{title}, of the ceiling", ours, results[mode], at_least))
        for name in extra:
            row.figures.append(share(f"{title}, against the {name} design", ours, results[name]))
            row.figures[-1].form = "{:.1f}x"


async def one_shot(setup: Setup, row: Row) -> None:
    await _throughput(setup, row, "one-shot", 0.7, "textbook")


async def interactive(setup: Setup, row: Row) -> None:
    await _throughput(setup, row, "interactive", 0.65)


async def latency(setup: Setup, row: Row) -> None:
    modes = ["one-shot", "interactive"]
    results = await _beside_the_yardstick(setup, row, modes, 1)
    p50s_ms = {name: [sample.p50_ms for sample in samples] for name, samples in results.items()}
    for mode in modes:
        what, ours = f"Median {mode} latency at concurrency 1", p50s_ms[f"{_OURS} {mode}"]
        if setup.yardstick:
            what += ", against the ceiling"
            row.figures.append(growth(what, ours, p50s_ms[mode], "ms", at_most=1.3))
        else:
            row.figures.append(Figure(what, Spread.of(ours), "{:.2f} ms"))


async def _workloads(setup: Setup, row: Row, factor: float, *workloads: Workload) -> Results:
    async with local_site(max(w.participants for w in workloads), setup.accounts) as site:
        contenders = {str(w): w.closed(site, CONCURRENCY) for w in workloads}
        results = row.keep(await setup.stretched(factor).interleave(contenders))
        row.audit_faults += await site.audit()
    return results


async def hot_key(setup: Setup, row: Row) -> None:
    uniform, hot = (await _workloads(setup, row, 1, Workload(), Workload(keys="hot"))).values()
    aborts = sum(sample.aborts for sample in hot)
    row.figures += [
        share("Every one-shot on one hot key, of the uniform rate", hot, uniform, 0.7),
        Figure("Aborts on the hot key, in all repeats", Spread.of([aborts]), "{:,.0f}", at_most=0),
    ]


async def workloads(setup: Setup, row: Row) -> None:
    others = [Workload(keys="zipf"), *map(Workload, ("read-only", "unary", "saga"))]
    others += [Workload(participants=count) for count in (4, 8)]
    results = await _workloads(setup, row, 0.5, Workload(), *others)
    for workload in others:
        what = f"{str(workload).capitalize()}, of the uniform one-shot rate"
        row.figures.append(share(what, results[str(workload)], results[str(Workload())]))


async def _on_databases(
    setup: Setup, row: Row, concurrency: int, names: list[str], script: Path | None = None
) -> Results:
    results, faults = await sql.measure(setup.plan, concurrency, setup.accounts, names, script)
    row.audit_faults += faults
    return row.keep(results)


async def _block(setup: Setup, row: Row, callers: int, at_least: float, *more: str) -> Results:
    results = await _on_databases(setup, row, callers, [*more, sql.BLOCK], setup.sql_yardstick)
    title = f"A block on two PostgreSQL servers, concurrency {callers}"
    row.figures.append(rate(title, ours := results[sql.BLOCK]))
    if setup.sql_yardstick:
        row.figures.append(share(f"{title}, of the ceiling", ours, results[sql.ONE_TRIP], at_least))
    return results


async def postgres(setup: Setup, row: Row) -> None:
    peers = [sql.BITRONIX] * setup.bitronix + [sql.ASYNCPG, sql.SQLALCHEMY]
    results = await _block(setup, row, 32, 0.75, *peers, sql.ONE_SHOT)
    for ours, form in ((sql.BLOCK, "block"), (sql.ONE_SHOT, "one-shot")):
        for peer in peers:
            what = f"Two PostgreSQL databases, {form}, of {peer.partition(',')[0]}"
            row.figures.append(share(what, results[ours], results[peer]))


async def postgres_alone(setup: Setup, row: Row) -> None:
    await _block(setup, row, 1, 0.7)


async def sessions(setup: Setup, row: Row) -> None:
    ours, theirs = (await _on_databases(setup, row, 8, [sql.SESSIONS, sql.SQLALCHEMY])).values()
    what = "Blocking SQLAlchemy sessions on 8 threads, of the same with twophase=True"
    row.figures.append(share(what, ours, theirs, 0.45))
