"""Places orders, kills each part of the shop meanwhile, and audits the two databases."""

import asyncio
import contextlib
import itertools
import random
from collections import Counter
from collections.abc import Callable

import click
import httpx

from coordinator.cli.demo.cluster import COORDINATOR
from examples.shop.deployment import OPENING_STOCK, SERVICES, Shop

_CUSTOMERS = 4
_ORDERS_BETWEEN_KILLS = 20
_PATIENCE_S = 60


class Tour:
    def __init__(self, shop: Shop, http: httpx.AsyncClient) -> None:
        self._shop = shop
        self._http = http
        self._numbers = itertools.count(1)
        self._accepted: set[str] = set()
        self._is_closing = False

    async def give(self) -> bool:
        """Returns whether the audit passed."""
        for title, order_id, count in (
            ("Order 2 of the 3 teapots", "first", 2),
            ("Send the same order again", "first", 2),
            ("Order 2 more", "second", 2),
        ):
            response = await self._order(order_id, "teapot", count)
            click.echo(f"{title}: {response.status_code} {response.text}")
            click.echo(f"  orders in PostgreSQL: {len(self._orders())}")
            click.echo(f"  teapots in MariaDB: {self._stock()['teapot']}")
        click.echo(f"\n{_CUSTOMERS} customers keep ordering, and repeat any request that fails.")
        async with asyncio.TaskGroup() as customers:
            for _ in range(_CUSTOMERS):
                customers.create_task(self._keep_ordering())
            await self._kill_each_part()
            self._is_closing = True
        return await self._audit()

    async def _order(self, order_id: str, sku: str, count: int) -> httpx.Response:
        """Repeats the request until the answer is definite."""
        url = f"{self._shop.urls['orders']}/orders/{order_id}"
        async with asyncio.timeout(_PATIENCE_S):
            while True:
                with contextlib.suppress(httpx.TransportError):
                    response = await self._http.put(url, json={"sku": sku, "count": count})
                    if response.is_success:
                        self._accepted.add(order_id)
                    if not response.is_server_error:
                        return response
                await asyncio.sleep(0.1)

    async def _keep_ordering(self) -> None:
        while not self._is_closing:
            sku = random.choice(("mug", "spoon", "saucer"))
            await self._order(str(next(self._numbers)), sku, random.randint(1, 5))

    async def _kill_each_part(self) -> None:
        for name in (*SERVICES, COORDINATOR):
            await self._let_orders_through()
            click.echo(f"kill -9 {name}, after {len(self._accepted)} orders.")
            self._shop.kill(name)
            self._shop.start(name)
        for name, title in (("orders", "PostgreSQL"), ("stock", "MariaDB")):
            await self._let_orders_through()
            click.echo(f"kill -9 {title}, after {len(self._accepted)} orders.")
            await asyncio.to_thread(self._shop.databases[name].server.restart)
        await self._let_orders_through()

    async def _let_orders_through(self) -> None:
        goal = len(self._accepted) + _ORDERS_BETWEEN_KILLS
        await _until(lambda: len(self._accepted) >= goal)

    async def _audit(self) -> bool:
        def is_settled() -> bool:
            return not any(database.prepared() for database in self._shop.databases.values())

        with contextlib.suppress(TimeoutError):
            await _until(is_settled)
        orders, stock = self._orders(), self._stock()
        sold = Counter[str]()
        for sku, count in orders.values():
            sold[sku] += count
        claims = {
            f"PostgreSQL holds exactly the {len(self._accepted)} orders that were accepted": (
                orders.keys() == self._accepted
            ),
            f"MariaDB's stock went down by exactly their {sold.total()} items": (
                stock == {sku: count - sold[sku] for sku, count in OPENING_STOCK.items()}
            ),
            "nothing is left prepared": is_settled(),
        }
        click.echo()
        for claim, holds in claims.items():
            click.echo(f"{'ok    ' if holds else 'FAILED'} {claim}")
        return all(claims.values())

    def _orders(self) -> dict[str, tuple[str, int]]:
        rows = self._shop.databases["orders"].query("select id, sku, count from orders")
        return {order_id: (sku, count) for order_id, sku, count in rows}

    def _stock(self) -> dict[str, int]:
        return dict(self._shop.databases["stock"].query("select sku, on_hand from items"))


async def _until(condition: Callable[[], bool]) -> None:
    async with asyncio.timeout(_PATIENCE_S):
        while not condition():
            await asyncio.sleep(0.05)
