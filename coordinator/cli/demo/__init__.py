"""`txcoord demo`."""

import asyncio
import signal
import tempfile
from pathlib import Path

import click
import uvloop


@click.command()
def demo() -> None:
    """Move money between two banks, kill processes midway, and audit the result."""
    # Here, so that the daemon does not load the SDK.
    from rich.console import Console

    from coordinator.cli.demo.cluster import Cluster, ClusterFailed
    from coordinator.cli.demo.story import Story
    from participant_sdk import Client

    async def run(cluster: Cluster) -> bool:
        if task := asyncio.current_task():
            for number in (signal.SIGTERM, signal.SIGHUP):
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        async with Client(cluster.address, token="", tls=False) as client:
            return await Story(cluster, client, Console(highlight=False)).tell()

    with (
        tempfile.TemporaryDirectory(prefix="txcoord-demo-") as folder,
        Cluster(Path(folder)) as cluster,
    ):
        try:
            passed = uvloop.run(run(cluster))
        except* ClusterFailed as errors:
            raise click.ClickException(str(errors.exceptions[0])) from None
        except* asyncio.CancelledError:
            raise click.Abort from None
    if not passed:
        raise SystemExit(1)
