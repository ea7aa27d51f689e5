"""`txcoord participants`."""

import shlex
from collections.abc import Sequence

import click

from coordinator.cli.remote import (
    address_option,
    ask,
    confirm,
    json_option,
    run_group,
    yes_option,
)
from coordinator.cli.text import print_json, print_table, safe
from coordinator.core import counted
from txcoord.v1 import operator_pb2 as wire
from txcoord.v1.participant_pb2 import Method, TransactionOption

_MAX_PRINTED_IDS = 20


@click.group(invoke_without_command=True)
@address_option
@json_option
@click.pass_context
def participants(context: click.Context, /, **_: object) -> None:
    """List the participants, and what each of them needs."""
    run_group(context, default=list_)


@participants.command("list")
@address_option
@json_option
def list_(address: str, as_json: bool) -> None:
    """List the participants. This is the default."""
    response = listing_of(address)
    if as_json:
        print_json(response)
    elif not response.participants:
        click.echo("No participant has attached yet.")
    else:
        _print(response)


def listing_of(address: str, with_methods: bool = False) -> wire.ListParticipantsResponse:
    listing = wire.ListParticipantsResponse(more=True)
    while listing.more:
        last = listing.participants[-1].name if listing.participants else ""
        request = wire.ListParticipantsRequest(after_name=last, with_methods=with_methods)
        page = ask(address, "ListParticipants", request)
        listing.participants.extend(page.participants)
        listing.more = page.more
    return listing


def _find(address: str, name: str, with_methods: bool = False) -> wire.ParticipantStatus:
    for participant in listing_of(address, with_methods).participants:
        if participant.name == name:
            return participant
    raise click.ClickException(f"There is no participant {name!r}. See: txcoord participants")


def _print(response: wire.ListParticipantsResponse) -> None:
    print_table(
        ["NAME", "STATE", "PROCESSES", "UNCONFIRMED", "IN DOUBT", "HEURISTIC"],
        [
            (p.name, _state(p), p.attachments, p.unconfirmed, p.in_doubt_total, p.heuristic_total)
            for p in response.participants
        ],
    )
    for participant in response.participants:
        name = safe(participant.name)
        if participant.quarantine:
            click.echo(f"\n{safe(participant.quarantine)}")
        if participant.in_doubt:
            click.echo(f'\nIn doubt at "{name}". See how to end each with: txcoord show ID')
            _print_ids(participant.in_doubt, participant.in_doubt_total)
        if participant.heuristic:
            click.echo(f'\nHeuristic at "{name}". Put the data right, then: txcoord clear ID')
            _print_ids(participant.heuristic, participant.heuristic_total)


def _print_ids(transaction_ids: Sequence[str], count: int) -> None:
    for transaction_id in transaction_ids[:_MAX_PRINTED_IDS]:
        click.echo(f"  {transaction_id}")
    if count > _MAX_PRINTED_IDS:
        click.echo(f"  And {count - _MAX_PRINTED_IDS:,} more. See: txcoord list")


def _state(participant: wire.ParticipantStatus) -> str:
    if participant.attachments:
        return "attached"
    if participant.quarantine:
        return "quarantined"
    return "retired" if participant.retired else "detached"


@participants.command()
@click.argument("name")
@address_option
@json_option
def methods(name: str, address: str, as_json: bool) -> None:
    """List the methods that NAME offers."""
    participant = _find(address, name, with_methods=True)
    if not participant.attachments:
        raise click.ClickException(
            f'Participant "{safe(name)}" is {_state(participant)}. '
            "Its methods are known only while a process of it is attached."
        )
    if as_json:
        print_json(participant)
    elif not participant.methods:
        click.echo(f'Participant "{safe(name)}" offers no methods.')
    else:
        print_table(["METHOD", "OPTION", "DECLARED"], map(_describe, participant.methods))


def _describe(method: Method) -> tuple[str, str, str]:
    option = TransactionOption.Name(method.option).removeprefix("TRANSACTION_OPTION_")
    declared = [
        field.name if value is True else f"{field.name}={value}"
        for field, value in method.ListFields()
        if field.name not in ("name", "option")
    ]
    return method.name, option, ", ".join(declared)


@participants.command()
@click.argument("name")
@address_option
@yes_option
def accept(name: str, address: str, yes: bool) -> None:
    """Let the quarantined store of NAME take work, as it is now."""
    participant = _find(address, name)
    if not (quarantine := participant.quarantine):
        raise click.ClickException(f'Participant "{safe(name)}" is not quarantined.')
    confirm(
        f"{quarantine.rpartition(' If that is intended')[0]} The store will take work as it is "
        "now. Its prepared branches will follow this log, or stay in doubt where the log cannot "
        "say. A commit that awaits the name, and that this store lacks, will become a heuristic "
        f"outcome; {participant.unconfirmed:,} await it.",
        yes,
    )
    request = wire.AcceptParticipantRequest(name=name, seen_version=participant.version)
    ask(address, "AcceptParticipant", request)
    click.echo(f'Participant "{safe(name)}" is accepted.')


@participants.command()
@click.argument("name")
@address_option
@yes_option
def retire(name: str, address: str, yes: bool) -> None:
    """Give up on NAME, whose store is gone for good."""
    participant = _find(address, name)
    if participant.attachments:
        raise click.ClickException(f'A process of "{safe(name)}" is connected. Stop it first.')
    confirm(
        f'"{name}" has yet to apply {counted(participant.unconfirmed, "commit")}. Each such '
        "commit stays committed everywhere else, and becomes a heuristic outcome. Calls to "
        "the name will be refused, and a store that returns will be quarantined.",
        yes,
    )
    request = wire.RetireParticipantRequest(name=name, seen_version=participant.version)
    response = ask(address, "RetireParticipant", request)
    click.echo(f'Participant "{safe(name)}" is retired.')
    if response.heuristic:
        click.echo(f"Make up for {counted(response.heuristic, 'commit')} by hand, then clear each:")
        click.echo(safe(f"    txcoord list heuristic --participant={shlex.quote(name)}"))
