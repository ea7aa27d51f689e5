"""The transfer benchmark."""

import itertools
from pathlib import Path
from typing import BinaryIO

import click

from bench import command, yardstick
from bench.plots import plot_latency
from bench.repeats import Contender, Plan, summarize
from bench.sites import local_site, named_site
from bench.workloads import KEYS, MODES, Workload
from coordinator.cli.remote import json_option
from coordinator.cli.values import ADDRESS
from txcoord.wire.credentials import Credentials


@click.command()
@click.option(
    "--mode",
    "modes",
    multiple=True,
    default=("interactive", "one-shot"),
    type=click.Choice(list(MODES), case_sensitive=False),
)
@click.option(
    "--keys",
    multiple=True,
    default=("uniform",),
    type=click.Choice(list(KEYS), case_sensitive=False),
)
@click.option("--participants", multiple=True, default=(2,), type=click.IntRange(2, 8))
@click.option(
    "--concurrency",
    "concurrencies",
    multiple=True,
    type=click.IntRange(1, 100_000),
    help="Callers in a closed loop.  [default: 1, 32 and 256, unless --rate is given]",
)
@click.option(
    "--rate",
    "rates",
    multiple=True,
    type=click.IntRange(1, 1_000_000),
    help="Transfers a second, in an open loop.",
)
@command.accounts_option
@command.plan_options
@click.option("--address", type=ADDRESS, help="Load this deployment, and start nothing.")
@command.yardstick_option
@click.option(
    "--plot",
    type=click.File("wb", lazy=False),
    help="Draw latency against load in this PNG file.",
)
@json_option
def transfers(
    modes: tuple[str, ...],
    keys: tuple[str, ...],
    participants: tuple[int, ...],
    concurrencies: tuple[int, ...],
    rates: tuple[int, ...],
    accounts: int,
    seconds: float,
    repeats: int,
    address: str | None,
    script: Path | None,
    plot: BinaryIO | None,
    as_json: bool,
) -> None:
    """Transfers between banks, with full durability. Repeat an option to run each combination."""
    workloads = list(itertools.starmap(Workload, itertools.product(modes, keys, participants)))
    concurrencies = concurrencies or (() if rates else (1, 32, 256))
    if address is None:
        command.forget_deployment()
    try:
        Credentials()
    except ValueError as error:
        raise click.UsageError(str(error)) from None

    async def measure() -> None:
        banks = max(participants)
        opening = named_site(address, banks, accounts) if address else local_site(banks, accounts)
        contenders: dict[str, Contender] = {}
        curves: dict[str, list[str]] = {}

        def add(curve: str, point: str, contender: Contender) -> None:
            contenders[name := f"{curve}, {point}"] = contender
            curves.setdefault(curve, []).append(name)

        async with opening as site:
            for workload in workloads:
                for callers in sorted(set(concurrencies)):
                    add(str(workload), f"concurrency {callers}", workload.closed(site, callers))
                for rate in sorted(set(rates)):
                    add(f"{workload}, open loop", f"{rate}/s", workload.open(site, rate))
            for mode in yardstick.MODES:
                if script and concurrencies and mode in ("textbook", *modes):
                    callers = max(concurrencies)
                    reference = yardstick.contender(script, mode, callers)
                    add(f"yardstick {mode}", f"concurrency {callers}", reference)
            results = await Plan(seconds, repeats).interleave(contenders)
            peaks, faults = site.peak_mib(), await site.audit()
        if plot is not None:
            plot_latency({c: [results[n] for n in names] for c, names in curves.items()}, plot)
        command.report(summarize(results), faults, as_json, **peaks)

    command.run(measure())
