import asyncio
import threading

import click
import httpx

from examples.shop.deployment import Shop, running_shop
from examples.shop.tour import Tour
from throwaway import ServerFailed


@click.command()
@click.option("--serve", is_flag=True, help="Skip the tour, and serve until Ctrl-C.")
def main(serve: bool) -> None:
    """Run the shop, with orders on PostgreSQL and stock on MariaDB."""
    click.echo("Starting PostgreSQL, MariaDB, a coordinator and two services.\n")
    try:
        with running_shop() as shop:
            if serve:
                _serve(shop)
            elif not asyncio.run(_tour(shop)):
                raise SystemExit(1)
    except ServerFailed as error:
        raise click.ClickException(str(error)) from None


async def _tour(shop: Shop) -> bool:
    async with httpx.AsyncClient(timeout=30, trust_env=False) as http:
        try:
            return await Tour(shop, http).give()
        except* TimeoutError:
            for log in sorted(shop.folder.glob("*.log")):
                click.echo(f"--- {log.name}\n{log.read_text(errors='replace')[-2000:]}", err=True)
            raise click.ClickException("The shop stopped taking orders.") from None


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
