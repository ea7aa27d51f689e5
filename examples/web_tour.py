"""Runs a web example on throwaway databases, and shows what its requests leave in them."""

import tempfile
from pathlib import Path

import httpx

from throwaway import PostgresServer
from throwaway.site import Site


def tour(command: str, app: str) -> None:
    with tempfile.TemporaryDirectory() as folder, PostgresServer() as postgres:
        site = Site(Path(folder), postgres.create_database(), postgres.create_database())
        with (
            site.daemon,
            site.serving(command, app, workers=3) as server,
            httpx.Client(base_url=server.url, timeout=60, trust_env=False) as http,
        ):
            for title, cents, headers in [
                ("An order", 900, {}),
                ("One that is refused after its writes", 500_000, {}),
                ("One with a key", 700, {"Idempotency-Key": "k1"}),
                ("The same again", 700, {"Idempotency-Key": "k1"}),
            ]:
                order = {"reference": f"r{cents}", "cents": cents}
                status = http.post("/orders", json=order, headers=headers).status_code
                orders = site.orders.value("select count(*) from orders")
                invoices = site.billing.value("select count(*) from invoices")
                print(f"{title}: {status}. Orders: {orders}. Invoices: {invoices}.")
