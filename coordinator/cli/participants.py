"""`txcoord participants`."""

import click
from click.core import ParameterSource

from coordinator.cli.remote import address_option, ask, json_option, print_json, print_table
from txcoord.v1 import operator_pb2 as wire


@click.group(invoke_without_command=True)
@address_option
@json_option
@click.pass_context
def participants(context: click.Context, /, address: str, as_json: bool) -> None:
    """List the participants, and what each of them needs."""
    if context.invoked_subcommand is not None:
        if context.get_parameter_source("address") is ParameterSource.COMMANDLINE:
            context.default_map = {context.invoked_subcommand: {"address": address}}
        return
    response = ask(address, "ListParticipants", wire.ListParticipantsRequest())
    if as_json:
        print_json(response)
    elif not response.participants:
        click.echo("No participant has attached yet.")
    else:
        _print(response)


def _print(response: wire.ListParticipantsResponse) -> None:
    print_table(
        ["NAME", "STATE", "PROCESSES", "UNCONFIRMED", "IN DOUBT", "HEURISTIC"],
        [
            (p.name, _state(p), p.attachments, p.unconfirmed, len(p.in_doubt), len(p.heuristic))
            for p in response.participants
        ],
    )
    for participant in response.participants:
        name = participant.name
        if participant.quarantine:
            click.echo(f"\n{participant.quarantine}")
        if participant.in_doubt:
            click.echo(f'\nIn doubt at "{name}". End each with: txcoord resolve ID commit|abort')
            click.echo("\n".join(f"  {t}" for t in participant.in_doubt))
        if participant.heuristic:
            click.echo(f'\nHeuristic at "{name}". Put the data right, then: txcoord clear ID')
            click.echo("\n".join(f"  {t}" for t in participant.heuristic))


def _state(participant: wire.ParticipantStatus) -> str:
    if participant.attachments:
        return "attached"
    return "quarantined" if participant.quarantine else "detached"


@participants.command()
@click.argument("name")
@address_option
def accept(name: str, address: str) -> None:
    """Let the quarantined store of NAME take work, as it is now."""
    ask(address, "AcceptParticipant", wire.AcceptParticipantRequest(name=name))
    click.echo(f'Participant "{name}" is accepted.')
