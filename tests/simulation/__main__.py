"""Replays one seed, or hunts the mutants. `python -m tests.soak` runs many seeds."""

import contextlib
import sys

import click

from tests.simulation.feature import all_features
from tests.simulation.mutation import DoesNotApply
from tests.simulation.run import run_seed
from tests.simulation.runner import all_mutants, hunt

_MUTANT = click.Choice(all_mutants())


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.argument("seeds", type=click.IntRange(0), nargs=-1, required=True)
@click.option("--with", "forced", type=click.Choice(all_features()), multiple=True)
@click.option("--mutant", type=_MUTANT, metavar="NAME", help="Break the product in this way.")
def replay(seeds, forced, mutant):
    """Prints the trace of each seed. Exits with 1 if a check fails."""
    with all_mutants()[mutant].applied() if mutant else contextlib.nullcontext():
        for seed in seeds:
            result = run_seed(seed, forced=forced, traced=True)
            click.echo("\n".join(result.trace))
            if result.check:
                raise click.ClickException(f'Seed {seed} broke "{result.check}".')
            click.echo(f"Seed {seed} passed.")


@main.command()
@click.argument("names", type=_MUTANT, nargs=-1, metavar="[NAME]...")
@click.option("--seeds", type=click.IntRange(1), default=3000, help="How many to try on each.")
def mutants(names, seeds):
    """Breaks one rule at a time. Exits with 1 unless the checks catch every one."""
    is_clean = True
    for mutant in map(all_mutants().get, names or all_mutants()):
        try:
            result = hunt(mutant, range(seeds))
        except DoesNotApply as error:
            result, line = None, f"missed  {mutant.name}: no longer applies, as {error}"
        else:
            line = f"missed  {mutant.name}: seeds 0 to {seeds - 1}"
        if result is not None:
            forced = "".join(f" --with {name}" for name in mutant.needs)
            line = f"caught  {mutant.name}: seed {result.seed}{forced} ({result.check})"
        click.echo(line)
        is_clean &= result is not None
    sys.exit(not is_clean)


if __name__ == "__main__":
    main()
