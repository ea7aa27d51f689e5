import asyncio
import signal
import threading

import click
import httpx

from coordinator.cli.demo.cluster import ClusterFailed
from examples.shop.deployment import Shop, running_shop
from examples.shop.tour import Tour
from throwaway import ServerFailed


@click.command()
@click.option("--serve", is_flag=True, help="Skip the tour, and serve until Ctrl-C.")
def main(serve: bool) -> None:
    """Run the shop, with orders on PostgreSQL and stock on MariaDB."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    click.echo("Starting PostgreSQL, MariaDB, a coordinator and two services.\n")
    try:
        with running_shop() as shop:
            if serve:
                _serve(shop)
            elif not asyncio.run(_tour(shop)):
                raise SystemExit(1)
    except (ServerFailed, ClusterFailed) as error:
        raise click.ClickException(str(error)) from None


async def _tour(shop: Shop) -> bool:
    async with httpx.AsyncClient(timeout=30, trust_env=False) as http:
        try:
            return await Tour(shop, http).give()
        except* TimeoutError:
            raise ClusterFailed(f"The shop stopped taking orders.\n{shop.logs()}") from None


def _serve(shop: Shop) -> None:
    orders, stock = shop.urls["orders"], shop.urls["stock"]
    click.echo(
        f"""Try these. Logs are in {shop.folder}, and Ctrl-C removes everything.

curl -X PUT {orders}/orders/1 --json '{{"sku": "teapot", "count": 2}}'
curl {orders}/orders
curl {stock}/items
.venv/bin/txcoord participants --address {shop.address}"""
    )
    threading.Event().wait()


if __name__ == "__main__":
    main()
