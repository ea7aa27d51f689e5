"""`txcoord move-store`. It loads the SDK only when it runs."""

import asyncio

import click

from coordinator.cli.participants import listing_of
from coordinator.cli.remote import address_option, confirm, yes_option
from coordinator.cli.text import safe
from coordinator.core import counted
from txcoord.storage.database_url import describe_error


@click.command()
@click.argument("name")
@click.option(
    "--from",
    "source",
    required=True,
    metavar="PLACE",
    envvar="TXCOORD_MOVE_FROM",
    show_envvar=True,
    help="Its folder, or a postgresql://, redis:// or rediss:// URL.",
)
@click.option(
    "--to",
    "target",
    required=True,
    metavar="PLACE",
    envvar="TXCOORD_MOVE_TO",
    show_envvar=True,
    help="The same, with no store of that name in it.",
)
@address_option
@yes_option
def move_store(name: str, source: str, target: str, address: str, yes: bool) -> None:
    """Copy the state store of the stopped participant NAME, and retire the original.

    The copy has the same identity and prepared branches. If this is cut short, run it again.
    The variables keep a password out of the process list.
    """
    from participant_sdk import InvalidRequest, ResourceUnusable
    from participant_sdk.state import moving

    # A folder is locked while it is in use. A server gives the store to whoever asks last.
    if "://" in source:
        _check_stopped(name, address, yes)
    try:
        count = asyncio.run(moving.move_store(name, source, target))
    except (ResourceUnusable, InvalidRequest, ValueError, ModuleNotFoundError) as error:
        raise click.ClickException(safe(str(error), width=2_000)) from None
    except Exception as error:
        cause = safe(describe_error(describe_error(error, source), target))
        raise click.ClickException(f"The move was cut short. Run it again. {cause}") from None
    done = f"Copied {counted(count, 'key')}" if count else "Finished the move"
    click.echo(f'{done}. Give the new place to the StateStore of "{safe(name)}", and start it.')


def _check_stopped(name: str, address: str, yes: bool) -> None:
    try:
        participants = listing_of(address).participants
    except click.UsageError:
        raise
    except click.ClickException as error:
        confirm(f'If "{name}" still runs, the move will stop it. Cannot tell: {error.message}', yes)
        return
    if any(p.name == name and p.attachments for p in participants):
        raise click.ClickException(
            f'Participant "{safe(name)}" is attached to the coordinator at {address}. '
            "Stop it first."
        )
