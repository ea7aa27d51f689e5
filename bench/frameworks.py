"""What txcoord costs a web request that opens no transaction."""

import contextlib
import http.client
import math
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import click

from bench import command
from throwaway import PostgresServer
from throwaway.site import GUNICORN, UVICORN, Listener, Site

# The server, the stock application, and the same with txcoord.
FRAMEWORKS = {
    "flask": (GUNICORN, "examples.flask_orders.shop:app", "examples.flask_orders.app:app"),
    "django": (
        GUNICORN,
        "bench.django_stock:application",
        "examples.django_orders.wsgi:application",
    ),
    "fastapi": (UVICORN, "examples.fastapi_orders.shop:app", "examples.fastapi_orders.app:app"),
}
_PATHS = {"no query": "/ping", "one query": "/orders/first"}
# Short turns, so that both sides meet the same noise.
_REQUESTS_PER_TURN = 50


@click.command()
@click.option("--only", type=click.Choice(list(FRAMEWORKS)), help="One framework.")
@click.option("--turns", default=100, type=click.IntRange(1), help="Of 50 requests, for each side.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def frameworks(only: str | None, turns: int, as_json: bool) -> None:
    """Each framework's example with and without txcoord, in turns, on requests that only read."""
    with PostgresServer() as postgres:
        names = [only] if only else FRAMEWORKS
        rows = [row for name in names for row in _measure(postgres, name, turns)]
    command.report(rows, [], as_json)


def _measure(postgres: PostgresServer, name: str, turns: int) -> list[dict[str, Any]]:
    server, *apps = FRAMEWORKS[name]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        site = Site(folder, postgres.create_database(), postgres.create_database())
        site.orders.query("insert into orders (reference, cents) values ('first', 900)")
        stack.enter_context(site.daemon)
        sides = [stack.enter_context(site.serving(server, app, workers=1)) for app in apps]
        return [
            {"framework": name, "request": request, **_compare(sides, path, turns)}
            for request, path in _PATHS.items()
        ]


def _compare(sides: list[Listener], path: str, turns: int) -> dict[str, float]:
    for _ in range(5):
        for side in sides:
            _turn(side, path)
    before_s = [_cpu_s(side) for side in sides]
    pairs = [_pair(sides, path, n) for n in range(turns)]
    extras = [100 * (ours_s / stock_s - 1) for stock_s, ours_s in pairs]
    cpu_s = [max(_cpu_s(side) - s, 1e-9) for side, s in zip(sides, before_s, strict=True)]
    stock_s, ours_s = map(statistics.median, zip(*pairs, strict=True))
    return {
        "stock_us": round(1e6 * stock_s),
        "txcoord_us": round(1e6 * ours_s),
        "extra_percent": round(statistics.median(extras), 1),
        "plus_or_minus": round(_margin(extras), 1),
        "extra_cpu_percent": round(100 * (cpu_s[1] / cpu_s[0] - 1), 1),
    }


def _pair(sides: list[Listener], path: str, number: int) -> list[float]:
    """Each side goes first in half of the pairs."""
    step = -1 if number % 2 else 1
    return [_turn(side, path) for side in sides[::step]][::step]


def _margin(values: list[float]) -> float:
    """Half of their median's 95% confidence interval, whatever their distribution."""
    rank = max(0, int(len(values) / 2 - math.sqrt(len(values))))
    ordered = sorted(values)
    return (ordered[-1 - rank] - ordered[rank]) / 2


def _cpu_s(side: Listener) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in (side.process, *side.workers()))


def _turn(side: Listener, path: str) -> float:
    """The time for one request."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", side.port, 60)) as connection:
        began_s = time.perf_counter()
        for _ in range(_REQUESTS_PER_TURN):
            connection.request("GET", path)
            response = connection.getresponse()
            response.read()
            if response.status != 200:
                raise click.ClickException(f"GET {path} answered {response.status}.")
        return (time.perf_counter() - began_s) / _REQUESTS_PER_TURN
