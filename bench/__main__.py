import sys

import click

from bench import command, delays
from bench.banks import banks
from bench.deadlocks import deadlocks
from bench.failover import failover, logs, takeover
from bench.frameworks import frameworks
from bench.sagas import sagas
from bench.sql import sql
from bench.targets import targets
from bench.targets.table import table
from bench.transfers import transfers
from throwaway import PostgresServer

_DELAY = click.FloatRange(0, 1000)


@click.group(invoke_without_command=True, context_settings={"show_default": True})
@click.option("--sync-ms", default=0.0, type=_DELAY, help="Add this to every sync of a file.")
@click.option("--hop-ms", default=0.0, type=_DELAY, help="Add this to every hop over loopback.")
@click.pass_context
def bench(context: click.Context, sync_ms: float, hop_ms: float) -> None:
    """Benchmarks on real processes. With no command, runs `transfers` and `sql`."""
    if (sync_ms or hop_ms) and not delays.in_force():
        context.exit(delays.run_delayed(["-m", "bench", *sys.argv[1:]], sync_ms, hop_ms))
    # Only these can be pointed at a deployment.
    if context.invoked_subcommand not in (transfers.name, banks.name):
        command.forget_deployment()
    if context.invoked_subcommand is None:
        context.invoke(transfers)
        click.echo()
        if PostgresServer.is_installed():
            context.invoke(sql)
        else:
            click.echo("Skipping `sql`. It needs: sudo apt-get install postgresql")


bench.add_command(frameworks)
for each in (transfers, sql, sagas, deadlocks, failover, takeover, logs, banks, targets, table):
    bench.add_command(each)

if __name__ == "__main__":
    bench()
