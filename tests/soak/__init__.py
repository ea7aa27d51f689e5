"""Long runs. Each module here is one part, and is found by itself.

A part defines a click command named `soak`. It takes `duration_option`, prints a command that
replays each failure, and raises `click.ClickException` if there was one.
"""

import click

from coordinator.cli.values import DURATION

DEFAULT_DURATION_S = 600.0

duration_option = click.option(
    "--for", "duration_s", type=DURATION, help="How long to run, such as 90s or 2h. [10m]"
)
