"""`txcoord abort`, `resolve` and `clear`: the ways to end one transaction by hand.

The coordinator makes every check. Those here only spare a question whose answer it would refuse.
"""

import click

from coordinator.cli.monitor import look_up, state_name
from coordinator.cli.remote import address_option, ask, confirm, yes_option
from coordinator.cli.text import safe
from coordinator.core import needs_force
from txcoord.v1 import monitor_pb2 as states
from txcoord.v1 import operator_pb2 as wire

_ABORTABLE = (
    states.TRANSACTION_STATE_STARTING,
    states.TRANSACTION_STATE_ACTIVE,
    states.TRANSACTION_STATE_PREPARING,
)
_UNDECIDED = (*_ABORTABLE, states.TRANSACTION_STATE_DECIDING)


def _names(report: states.GetTransactionResponse, state: str = "") -> str:
    return ", ".join(f'"{b.participant}"' for b in report.branches if state in ("", b.state))


def _refuse(report: states.GetTransactionResponse, what: str) -> click.ClickException:
    return click.ClickException(
        f"{what}: the transaction is {state_name(report.state)}. "
        f"See: txcoord show {report.transaction_id}"
    )


@click.command()
@click.argument("transaction_id", metavar="ID")
@address_option
@yes_option
def abort(transaction_id: str, address: str, yes: bool) -> None:
    """Abort a transaction that is still undecided."""
    report = look_up(address, transaction_id)
    if report.state == states.TRANSACTION_STATE_ABORTED:
        click.echo("It has aborted already.")
        return
    if report.state not in _ABORTABLE:
        raise _refuse(report, "It has committed" if report.decision == "commit" else "Cannot abort")
    undone = f"Its work at {_names(report)} will be undone" if report.branches else "It will end"
    confirm(f"{undone}, and its caller will be told that an operator aborted it.", yes)
    request = wire.AbortTransactionRequest(transaction_id=report.transaction_id)
    ask(address, "AbortTransaction", request)
    click.echo("It has aborted.")


@click.command()
@click.argument("transaction_id", metavar="ID")
@click.argument("decision", type=click.Choice(["commit", "abort"], case_sensitive=False))
@click.option("--force", is_flag=True, help="Although a participant may have gone the other way.")
@address_option
@yes_option
def resolve(transaction_id: str, decision: str, force: bool, address: str, yes: bool) -> None:
    """Decide an in-doubt transaction whose history the log lacks."""
    report = look_up(address, transaction_id)
    if report.decision not in ("", decision):
        raise _refuse(report, f"The log's decision is to {report.decision}")
    if report.state in _UNDECIDED:
        raise _refuse(report, "It is not in doubt")
    risk = report.risk_of_commit if decision == "commit" else report.risk_of_abort
    if risk and not force:
        raise click.ClickException(safe(needs_force(decision, risk)))
    prepared = _names(report, "in_doubt")
    confirm(
        f"{risk} Every prepared branch will {decision} (now: {prepared or 'none'}), and so will "
        "any that turns up later. If one has already gone the other way, perhaps at a participant "
        "that this log does not know, the data will disagree.".lstrip(),
        yes,
    )
    request = wire.ResolveRequest(
        transaction_id=report.transaction_id,
        commit=decision == "commit",
        force=force,
        seen_version=report.version,
    )
    ask(address, "Resolve", request)
    click.echo(f"The decision to {decision} is in the log.")


@click.command("clear")
@click.argument("transaction_ids", metavar="ID...", nargs=-1, required=True)
@address_option
@yes_option
def clear_heuristic(transaction_ids: tuple[str, ...], address: str, yes: bool) -> None:
    """Stop reporting heuristic outcomes, once their data has been put right."""
    reports = {r.transaction_id: r for r in (look_up(address, t) for t in transaction_ids)}
    for report in reports.values():
        if report.state != states.TRANSACTION_STATE_HEURISTIC:
            raise _refuse(report, "There is no heuristic outcome to clear")
    names = ", ".join(dict.fromkeys(_names(report, "heuristic") for report in reports.values()))
    confirm(f"The record of what went wrong at {names} will be dropped. No data will change.", yes)
    for transaction_id, report in reports.items():
        request = wire.ClearHeuristicRequest(
            transaction_id=transaction_id, seen_version=report.version
        )
        ask(address, "ClearHeuristic", request)
        click.echo(f"Cleared {transaction_id}.")
