"""Runs every part for an equal share of the time, or the one part that is named."""

import importlib
import pkgutil

import click

import tests.soak
from tests.soak import DEFAULT_DURATION_S, duration_option

PARTS = {
    module.name: importlib.import_module(f"tests.soak.{module.name}").soak
    for module in pkgutil.iter_modules(tests.soak.__path__)
    if not module.name.startswith(("_", "test_"))
}


@click.group(help=__doc__, commands=PARTS, invoke_without_command=True)
@duration_option
@click.pass_context
def main(context, duration_s):
    if name := context.invoked_subcommand:
        if duration_s is not None:
            raise click.UsageError(f"Put --for after the part's name: {name} --for ...")
        return
    failed = []
    for name, part in PARTS.items():
        click.echo(f"== {name}")
        try:
            context.invoke(part, duration_s=(duration_s or DEFAULT_DURATION_S) / len(PARTS))
        except click.ClickException as error:
            error.show()
            failed.append(name)
    if failed:
        raise click.ClickException(f"These parts failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
