import click

from bench.deadlocks import deadlocks
from bench.transfers import transfers


@click.group(invoke_without_command=True, context_settings={"show_default": True})
@click.pass_context
def bench(context: click.Context) -> None:
    """Benchmarks on real processes. With no command, runs `transfers`."""
    if context.invoked_subcommand is None:
        context.invoke(transfers)


bench.add_command(transfers)
bench.add_command(deadlocks)

if __name__ == "__main__":
    bench()
