"""`txcoord move-store`. It loads the SDK only when it runs."""

import asyncio

import click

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
def move_store(name: str, source: str, target: str) -> None:
    """Copy the state store of the stopped participant NAME, and retire the original.

    The copy has the same identity and prepared branches. If this is cut short, run it again.
    The variables keep a password out of the process list.
    """
    from participant_sdk import InvalidRequest, ResourceUnusable
    from participant_sdk.state import moving

    try:
        count = asyncio.run(moving.move_store(name, source, target))
    except (ResourceUnusable, InvalidRequest, ValueError, ModuleNotFoundError) as error:
        raise click.ClickException(safe(str(error), width=2_000)) from None
    except Exception as error:
        cause = safe(describe_error(describe_error(error, source), target))
        raise click.ClickException(f"The move was cut short. Run it again. {cause}") from None
    done = f"Copied {counted(count, 'key')}" if count else "Finished the move"
    click.echo(f'{done}. Give the new place to the StateStore of "{safe(name)}", and start it.')
