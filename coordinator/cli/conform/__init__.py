"""`txcoord conform`."""

import asyncio
import signal
import sys
from collections import Counter
from collections.abc import Sequence

import click

from coordinator.cli.conform.rules import RULES
from coordinator.cli.conform.stand_in import Patience, Unusable
from coordinator.cli.conform.steps import Steps
from coordinator.cli.conform.trial import Verdict, try_rules
from coordinator.cli.remote import json_option
from coordinator.cli.text import print_json, safe
from coordinator.cli.values import TIMEOUT


class _CannotCheck(click.ClickException):
    exit_code = 2


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True)
@click.option(
    "--rule",
    "names",
    multiple=True,
    type=click.Choice(list(RULES)),
    metavar="NAME",
    help="Try only this rule. May be repeated.",
)
@click.option("--timeout", type=TIMEOUT, default="10s", help="How long to wait for an answer.")
@click.option("--attach-timeout", type=TIMEOUT, default="60s", help="How long to wait for Hello.")
@click.option(
    "--hold", type=TIMEOUT, default="2s", help="How long to leave a prepared branch undecided."
)
@click.option("--verbose", is_flag=True, help="Show the exchange of each rule that passed, too.")
@json_option
def conform(
    command: Sequence[str],
    names: Sequence[str],
    timeout: float,
    attach_timeout: float,
    hold: float,
    verbose: bool,
    as_json: bool,
) -> None:
    """Check a participant that is written in any language.

    It starts COMMAND, plays the coordinator at $TXCOORD_ADDRESS, and cuts the stream and kills the
    process at each step. The store must outlast a kill: use an empty database, or the folder
    $TXCOORD_CONFORM_DIR. Each of these methods returns the balance, which is 0 at first:

    \b
      balance(account)
      deposit(account, amount)
      withdraw(account, amount)   fails if the balance is less than the amount

    Exits with 1 if a rule fails, and with 2 if the participant cannot be checked.
    """
    steps = Steps(command, Patience(timeout, attach_timeout, hold))
    try:
        verdicts = asyncio.run(_run(steps, [name for name in RULES if name in (names or RULES)]))
    except Unusable as error:
        output = _indented("It printed:", steps.process.output if steps.process else [])
        raise _CannotCheck("\n".join([safe(str(error)), *output])) from None
    except asyncio.CancelledError:
        raise click.Abort from None
    passed = all(verdict.result in ("passed", "skipped") for verdict in verdicts)
    if as_json:
        print_json({"passed": passed, "rules": verdicts})
    else:
        _print(verdicts, verbose)
    if not passed:
        raise SystemExit(1)


async def _run(steps: Steps, names: Sequence[str]) -> list[Verdict]:
    if task := asyncio.current_task():
        for number in (signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    try:
        return await try_rules(steps, names, lambda name: _show_progress(f"Trying {name}"))
    finally:
        _show_progress("")


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        click.echo(f"\r\x1b[K{text}", nl=False, err=True)


def _print(verdicts: Sequence[Verdict], verbose: bool) -> None:
    for verdict in verdicts:
        failed = verdict.result == "failed"
        result = verdict.result.upper() if failed else verdict.result
        lines = [f"{result:<10}{verdict.rule:<18}{verdict.statement}"]
        if verdict.cause:
            lines.append(f"  {safe(verdict.cause)}")
        if failed or verbose:
            lines += _indented("The exchange (-> is to the participant):", verdict.exchange)
        click.echo("\n".join(lines + _indented("It printed:", verdict.output)))
    counts = Counter(verdict.result for verdict in verdicts)
    click.echo(f"\n{', '.join(f'{count} {result}' for result, count in counts.items())}.")


def _indented(heading: str, lines: Sequence[str]) -> list[str]:
    return [f"  {heading}", *(f"    {safe(line)}" for line in lines)] if lines else []
