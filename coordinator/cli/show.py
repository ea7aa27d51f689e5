"""`txcoord show`."""

from collections.abc import Iterable

import click

from coordinator.cli.monitor import search, state_name
from coordinator.cli.remote import NEEDS_ATTENTION, address_option, json_option
from coordinator.cli.sagas import print_saga
from coordinator.cli.text import duration, print_facts, print_json, print_table, safe
from txcoord.v1 import monitor_pb2 as wire
from txcoord.v1.saga_pb2 import SAGA_STATUS_PAUSED, SAGA_STATUS_STUCK

_TROUBLED = (
    wire.TRANSACTION_STATE_STUCK,
    wire.TRANSACTION_STATE_IN_DOUBT,
    wire.TRANSACTION_STATE_HEURISTIC,
)
_TROUBLED_SAGAS = (SAGA_STATUS_STUCK, SAGA_STATUS_PAUSED)


@click.command()
@click.argument("text", metavar="ID")
@click.option("--identity", default="", metavar="NAME", help="Only this token name's operations.")
@click.option("--caller", default="", help="ID is an Idempotency-Key of this caller.")
@click.option("--service", default="", help="The key's service, if no participant has its name.")
@address_option
@json_option
def show(address: str, as_json: bool, **query: str) -> None:
    """Explain a transaction or a saga, by any of its ids.

    ID is its own id, its operation id, or an Idempotency-Key. Exits with 3 if it is stuck, paused,
    in doubt or heuristic, and with 1 if nothing goes by that id, or several things do.
    """
    match = search(address, wire.SearchRequest(**query))
    if as_json:
        print_json(match.saga if match.HasField("saga") else match.transaction)
    elif match.HasField("saga"):
        print_saga(match.saga, match.identity)
        click.echo()
        _print_advice(match.advice, match.commands)
    else:
        _print_transaction(match.transaction)
    if match.transaction.state in _TROUBLED or match.saga.status in _TROUBLED_SAGAS:
        raise click.exceptions.Exit(NEEDS_ATTENTION)


def _print_transaction(report: wire.GetTransactionResponse) -> None:
    print_facts(
        {
            "Transaction": report.transaction_id,
            "State": state_name(report.state),
            "Decision": report.decision,
            "Reason": ": ".join(filter(None, (report.abort_reason, report.abort_message))),
            "Operation": report.operation_id,
            "Begun by": report.identity,
        }
    )
    if report.timeline:
        click.echo()
        rows = [(_when(m), _after(report.timeline[0], m), m.text) for m in report.timeline]
        print_table(["WHEN", "AFTER", "WHAT"], rows)
    if report.branches:
        click.echo()
        print_table(
            ["PARTICIPANT", "BRANCH", "ATTACHED"],
            [
                (b.participant, b.state.replace("_", " "), "yes" if b.attached else "no")
                for b in report.branches
            ],
        )
    click.echo()
    for wait in report.waits:
        click.echo(f"Waits for {safe(wait)}.")
    _print_advice(report.advice, report.commands)


def _print_advice(advice: str, commands: Iterable[str]) -> None:
    click.echo(safe(advice))
    for command in commands:
        click.echo(f"    {safe(command)}")


def _when(moment: wire.Moment) -> str:
    if not moment.HasField("ago_s"):
        return "-"
    text = duration(abs(moment.ago_s) * 1000)
    return f"{text} ago" if moment.ago_s >= 0 else f"in {text}"


def _after(first: wire.Moment, moment: wire.Moment) -> str:
    if first == moment or not (first.HasField("ago_s") and moment.HasField("ago_s")):
        return ""
    return f"+{duration((first.ago_s - moment.ago_s) * 1000)}"
