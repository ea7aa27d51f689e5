"""A planned restart of the daemon, as real processes and under load."""

import asyncio
from itertools import count

from coordinator.cli.demo.audit import Transfer, audit
from coordinator.cli.demo.cluster import COORDINATOR, Cluster
from participant_sdk import Client, Outcome
from tests.support.waiting import until

CALLERS = 16
RESTARTS = 2
# Only a loaded machine could make a restart outlast the default timeout.
TIMEOUT_S = 60


async def test_sigterm_under_load_loses_nothing_and_callers_see_no_error(tmp_path):
    transfers, numbers, is_over = [], count(), False
    done = [0] * CALLERS

    async def caller(client, index):
        """Each of `run` and `transact`, with and without operation ids."""
        while not is_over:
            account, amount = str(index), (-1) ** done[index]
            sides = (("bank-a", account, -amount), ("bank-b", account, amount))
            transfer = Transfer(f"receipt-{next(numbers)}", sides, Outcome.COMMITTED)
            options = {
                "operation_id": transfer.receipt if index & 1 else None,
                "timeout": TIMEOUT_S,
            }

            async def send_each(transfer=transfer) -> None:
                for call in transfer.calls():
                    await client.send(call)

            if index & 2:
                await client.run(send_each, request=None, **options)
            else:
                await client.transact(transfer.calls(), **options)
            transfers.append(transfer)
            done[index] += 1

    async def all_advance():
        before = list(done)
        await until(lambda: all(now >= then + 5 for now, then in zip(done, before, strict=True)))

    with Cluster(tmp_path) as cluster:
        async with Client(cluster.address) as client, asyncio.TaskGroup() as callers:
            await cluster.start_all(client)
            for index in range(CALLERS):
                callers.create_task(caller(client, index))
            for _ in range(RESTARTS):
                await all_advance()
                await cluster.stop(COORDINATOR)
                cluster.start(COORDINATOR)
            await all_advance()
            is_over = True
        books = await cluster.close_books()

    assert [claim for claim, holds in audit(transfers, books).items() if not holds] == []
