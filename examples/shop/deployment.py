"""Runs the shop on this machine: two throwaway databases, a coordinator and the two services."""

import contextlib
import os
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from coordinator.cli.demo.cluster import COORDINATOR, Cluster, ClusterFailed, free_addresses
from throwaway import Database, MariadbServer, PostgresServer

SERVICES = ("stock", "orders")
OPENING_STOCK = {"teapot": 3, "mug": 100_000, "spoon": 100_000, "saucer": 100_000}

_START_TIMEOUT_S = 120
_ORDERS_TABLE = """
create table orders (
    id text primary key, sku text not null, count integer not null, placed timestamptz default now()
)
"""
_ITEMS_TABLE = "create table items (sku varchar(40) primary key, on_hand integer not null)"


class Shop(Cluster):
    def __init__(self, folder: Path, orders: Database, stock: Database) -> None:
        super().__init__(folder, banks=())
        self.databases = {"orders": orders, "stock": stock}
        addresses = free_addresses(len(SERVICES))
        self.urls = {name: f"http://{a}" for name, a in zip(SERVICES, addresses, strict=True)}

    def command(self, name: str) -> list[str]:
        if name == COORDINATOR:
            return super().command(name)
        port = str(self._port(name))
        return ["uvicorn", f"examples.shop.{name}:app", "--port", port, "--no-access-log"]

    def wait_until_open(self) -> None:
        """A service listens only once its participant has started."""
        deadline_s = time.monotonic() + _START_TIMEOUT_S
        waiting = list(SERVICES)
        while waiting:
            try:
                socket.create_connection(("127.0.0.1", self._port(waiting[0]))).close()
                del waiting[0]
            except OSError:
                has_exited = any(p.poll() is not None for p in self.processes.values())
                if has_exited or time.monotonic() > deadline_s:
                    raise ClusterFailed(f"The shop did not start.\n{self.logs()}") from None
                time.sleep(0.1)

    def _port(self, name: str) -> int:
        return int(self.urls[name].rpartition(":")[2])

    def logs(self) -> str:
        return "\n".join(
            f"--- {log.name}\n{log.read_text(errors='replace')[-2000:]}"
            for log in sorted(self.folder.glob("*.log"))
        )


@contextlib.contextmanager
def running_shop() -> Iterator[Shop]:
    with (
        PostgresServer() as postgres,
        MariadbServer() as mariadb,
        tempfile.TemporaryDirectory(prefix="txcoord-shop-") as folder,
    ):
        orders, stock = postgres.create_database("orders"), mariadb.create_database("stock")
        orders.query(_ORDERS_TABLE)
        stock.query(_ITEMS_TABLE, *(f"insert into items values {i}" for i in OPENING_STOCK.items()))
        with Shop(Path(folder), orders, stock) as shop:
            os.environ["ORDERS_DATABASE_URL"] = orders.url
            os.environ["STOCK_DATABASE_URL"] = stock.driver_url("asyncmy")
            os.environ["STOCK_URL"] = shop.urls["stock"]
            for name in (COORDINATOR, *SERVICES):
                shop.start(name)
            shop.wait_until_open()
            yield shop
