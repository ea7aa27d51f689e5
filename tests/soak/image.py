"""The Dockerfile's commands in a clean virtual environment, with its real installs."""

import tempfile
from pathlib import Path

import click

from tests.integration.deploy.image import Image
from tests.soak import duration_option


@click.command()
@duration_option
def soak(duration_s):
    """Installs and runs txcoord as the Dockerfile does. It runs once, and needs a package index."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            image = Image(Path(folder))
            image.build()
            image.check()
    except Exception as error:
        raise click.ClickException(f"{error!r}. Replay it with: make soak ARGS=image") from error
    click.echo("The Dockerfile's commands work.")
