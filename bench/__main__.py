import os

import click

from bench.deadlocks import deadlocks
from bench.sagas import sagas
from bench.sql import sql
from bench.transfers import transfers
from throwaway import PostgresServer
from txcoord.credentials import VARIABLES


@click.group(invoke_without_command=True, context_settings={"show_default": True})
@click.pass_context
def bench(context: click.Context) -> None:
    """Benchmarks on real processes. With no command, runs `transfers` and `sql`."""
    # A token or TLS setting in the shell is for the user's own deployment.
    for name in VARIABLES:
        os.environ.pop(name, None)
    if context.invoked_subcommand is None:
        context.invoke(transfers)
        click.echo()
        if PostgresServer.is_installed():
            context.invoke(sql)
        else:
            click.echo("Skipping `sql`. It needs: sudo apt-get install postgresql")


bench.add_command(transfers)
bench.add_command(deadlocks)
bench.add_command(sql)
bench.add_command(sagas)

if __name__ == "__main__":
    bench()
