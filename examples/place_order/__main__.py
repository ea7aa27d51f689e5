"""Places three orders, on a coordinator of its own: python -m examples.place_order"""

import asyncio
import contextlib
import tempfile
from pathlib import Path

from coordinator.cli.demo.cluster import COORDINATOR, Cluster
from examples.place_order.order import place_order
from examples.place_order.provider import Provider
from examples.place_order.services import NAMES, make_service
from participant_sdk import Client, SagaCompensated, StateStore

# The order, its user, how many replies the provider drops, and the saga's timeout.
STORIES = {
    "Two replies are lost": ("order-1", "ida", 2, None),
    "The card is declined": ("order-2", "xiao", 0, None),
    "Every reply is lost, and the saga times out": ("order-3", "ida", 1_000, 1.5),
}


async def main(cluster: Cluster) -> None:
    provider = Provider()
    async with contextlib.AsyncExitStack() as stack:
        url = await stack.enter_async_context(provider.serving())
        client = await stack.enter_async_context(Client(cluster.address))
        await client.outcome(operation_id="is the coordinator up?", timeout=60)
        for name in NAMES:
            service = make_service(name, StateStore(cluster.folder / name), cluster.address, url)
            await stack.enter_async_context(service)

        for title, (order, user, dropped, timeout_s) in STORIES.items():
            provider.replies_to_drop = dropped
            print(f"{title}:")
            saga = await place_order(client, order, user, 2, timeout_s)
            with contextlib.suppress(SagaCompensated):
                await saga.result()
            report = await saga.report()
            for event in report.history:
                what = f"{'undo' if event.compensation else 'step'} {event.step}"
                detail = event.error.message if event.error else event.result
                print(f"  {what}  {event.kind.name.lower():<9} x{event.attempts}  {detail}")
            print(
                f"  {report.status.name.lower()}: "
                f"order {await client.call('orders', 'status', order=order)}, "
                f"{await client.call('stock', 'left', sku='tea')} in stock, "
                f"{provider.kept_cents(order)} cents kept\n"
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder), banks=()) as cluster:
        cluster.start(COORDINATOR)
        asyncio.run(main(cluster))
