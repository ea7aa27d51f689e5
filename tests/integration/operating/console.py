"""Runs `txcoord` against a world, and makes the troubles that an operator meets."""

import asyncio
import json

from click.testing import CliRunner

from coordinator.cli import txcoord


async def cli(world, *words, typed=None, token=None):
    environment = {"TXCOORD_ADDRESS": world.address, "TXCOORD_TOKEN": token}
    return await asyncio.to_thread(
        CliRunner().invoke, txcoord, list(map(str, words)), input=typed, env=environment
    )


async def report(world, *words, token=None):
    return json.loads((await cli(world, *words, "--json", token=token)).stdout)


async def audited(world):
    return [(r["action"], r["subject"]) for r in (await report(world, "audit"))["records"]]


async def die_prepared(world, client, name="b", commits=1):
    """Returns the ids of commits that "a" has applied, and that `name` had only prepared."""
    counter = await world.start(world.counter(name))
    counter.resource.commit = lambda _: asyncio.sleep(0, {})
    transaction_ids = []
    for number in range(commits):
        async with client.transaction() as transaction:
            await client.call("a", "set", value=7)
            await client.call(name, "set", value=7, key=f"k{number or ''}")
        transaction_ids.append(transaction.id)
    counter._runner._is_busy = lambda: False
    await world.stop(counter)
    return transaction_ids
