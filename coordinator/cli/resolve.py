"""`txcoord resolve` and `txcoord clear`: the ways out where history was lost."""

import click

from coordinator.cli.remote import address_option, ask, yes_option
from txcoord.v1 import operator_pb2 as wire


@click.command()
@click.argument("transaction_id", metavar="ID")
@click.argument("decision", type=click.Choice(["commit", "abort"], case_sensitive=False))
@address_option
@yes_option
def resolve(transaction_id: str, decision: str, address: str, yes: bool) -> None:
    """Decide an in-doubt transaction whose history the log lacks."""
    if not yes:
        click.confirm(
            f"Every prepared branch will {decision}. If another branch has already gone the other "
            "way, the data will disagree. Go on?",
            abort=True,
        )
    request = wire.ResolveRequest(
        transaction_id=transaction_id.strip().lower(), commit=decision == "commit"
    )
    ask(address, "Resolve", request)
    click.echo(f"The decision to {decision} is in the log.")


@click.command("clear")
@click.argument("transaction_id", metavar="ID")
@address_option
@yes_option
def clear_heuristic(transaction_id: str, address: str, yes: bool) -> None:
    """Stop reporting a heuristic outcome, once its data has been put right."""
    if not yes:
        click.confirm("The record will be dropped, and no data will change. Go on?", abort=True)
    request = wire.ClearHeuristicRequest(transaction_id=transaction_id.strip().lower())
    ask(address, "ClearHeuristic", request)
    click.echo("The heuristic outcome is cleared.")
