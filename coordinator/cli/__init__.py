"""The `txcoord` command."""

import sys

import click

from coordinator.cli.access import audit, token
from coordinator.cli.backup import backup, restore
from coordinator.cli.conform import conform
from coordinator.cli.databases import doctor, recover
from coordinator.cli.demo import demo
from coordinator.cli.dump import dump
from coordinator.cli.monitor import list_, status
from coordinator.cli.move_store import move_store
from coordinator.cli.participants import participants
from coordinator.cli.ready import ready
from coordinator.cli.resolve import abort, clear_heuristic, resolve
from coordinator.cli.sagas import sagas
from coordinator.cli.serve import serve
from coordinator.cli.show import show
from coordinator.cli.stopped_log import mark_restored, move_log


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="txcoord")
def txcoord() -> None:
    """A two-phase-commit coordinator."""


for _command in (
    serve,
    demo,
    status,
    list_,
    show,
    abort,
    backup,
    dump,
    restore,
    mark_restored,
    move_log,
    move_store,
    participants,
    sagas,
    resolve,
    clear_heuristic,
    doctor,
    recover,
    conform,
    token,
    audit,
    ready,
):
    txcoord.add_command(_command)


def _summarise(group: click.Group) -> None:
    """Click would cut a first sentence short, where it can as well wrap it."""
    for command in group.commands.values():
        command.short_help = command.get_short_help_str(limit=sys.maxsize)
        if isinstance(command, click.Group):
            _summarise(command)


_summarise(txcoord)


def main() -> None:
    """Runs a command. Every error is one line."""
    try:
        sys.exit(txcoord.main(prog_name="txcoord", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        click.echo(f"Error: {error.format_message()}", err=True)
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(130)
