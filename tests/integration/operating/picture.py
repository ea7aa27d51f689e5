"""Takes the README's picture of the status page, from a daemon that runs a small shop.

python -m tests.integration.operating.picture docs/operate/status-page.png
"""

import asyncio
import contextlib
import itertools
import math
import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from participant_sdk import Call, Command, TransactionAborted, TransactionOption, Wait
from tests.integration.operating.browser import chromium
from tests.support.world import World

RUN_S = 130
ITEMS = {"teapot": 8, "kettle": 4, "mug": 2, "tray": 1}


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


async def open_shop(world):
    payments = world.counter("payments")

    @payments.method(TransactionOption.CREATE_OR_JOIN)
    async def refund(amount: int) -> None:
        raise ValueError("The card was closed.")

    await world.start(world.counter("orders"), payments, world.counter("stock"))
    client = await world.client()
    pay = Command("payments", "add", {"amount": 40}, compensate="refund")
    fail = Command("stock", "add", {"amount": -1, "then_raise": True}, compensate=None)
    await client.start_saga([pay, fail], operation_id="order-1042")
    await client.start_saga([pay, Wait("approval")], operation_id="order-1057")
    return client


async def buy(client, user):
    for number in itertools.count():
        [item] = random.choices(list(ITEMS), list(ITEMS.values()))
        is_declined = random.random() < 0.03
        with contextlib.suppress(TransactionAborted):
            calls = [
                Call("stock", "add", {"amount": -1, "key": item}),
                Call("payments", "add", {"amount": 40, "key": user, "then_raise": is_declined}),
                Call("orders", "set", {"value": 1, "key": f"{user}-{number}"}),
            ]
            await client.transact(calls)
        await asyncio.sleep(random.expovariate(4 + 1.5 * math.sin(time.monotonic() / 15)))


async def main(folder, path):
    world, http = World(folder), free_address()
    world.address = free_address()
    words = [
        "serve",
        "--data-dir",
        folder / "log",
        "--listen",
        world.address,
        "--http-listen",
        http,
    ]
    async with contextlib.AsyncExitStack() as stack:
        daemon = stack.enter_context(
            subprocess.Popen([sys.executable, "-m", "coordinator", *words])
        )
        stack.callback(daemon.terminate)
        stack.push_async_callback(world.close)
        page = await (await stack.enter_async_context(chromium())).new_page(
            viewport={"width": 1240, "height": 600}, device_scale_factor=1.5
        )
        client = await open_shop(world)
        for user in range(10):
            stack.callback(asyncio.create_task(buy(client, f"user-{user}")).cancel)
        await asyncio.sleep(RUN_S)
        await page.goto(f"http://{http}/")
        await page.get_by_text("Needs attention", exact=True).wait_for()
        await page.screenshot(path=path, full_page=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder), sys.argv[1]))
