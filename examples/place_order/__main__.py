"""Places five orders, on a coordinator of its own: python -m examples.place_order"""

import asyncio
import contextlib
import tempfile
from dataclasses import dataclass
from pathlib import Path

from coordinator.cli.demo.cluster import COORDINATOR, Cluster
from examples.place_order.order import place_order
from examples.place_order.provider import Provider
from examples.place_order.services import NAMES, make_service
from participant_sdk import Client, SagaCompensated, StateStore


@dataclass
class Story:
    title: str
    user: str = "ida"
    count: int = 2
    approval: bool | None = None
    lost_replies: int = 0
    timeout_s: float | None = None


STORIES = [
    Story("Two replies are lost", lost_replies=2),
    Story("The card is declined", user="xiao"),
    Story("A large order is approved", count=50, approval=True),
    Story("A large order is turned down", count=50, approval=False),
    Story("Every reply is lost, and the saga times out", lost_replies=1_000, timeout_s=1.5),
]


async def main(cluster: Cluster) -> None:
    provider = Provider()
    async with contextlib.AsyncExitStack() as stack:
        url = await stack.enter_async_context(provider.serving())
        client = await stack.enter_async_context(Client(cluster.address))
        await client.outcome(operation_id="is the coordinator up?", timeout=60)
        for name in NAMES:
            service = make_service(name, StateStore(cluster.folder / name), cluster.address, url)
            await stack.enter_async_context(service)

        for number, story in enumerate(STORIES, 1):
            order, provider.replies_to_drop = f"order-{number}", story.lost_replies
            print(f"{story.title}:")
            saga = await place_order(client, order, story.user, story.count, story.timeout_s)
            if story.approval is not None:
                await saga.signal("approval", story.approval)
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
