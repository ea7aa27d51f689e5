"""Each serves POST /orders, which writes an order and an invoice, and refuses a large one after."""

from typing import NamedTuple

from throwaway.site import GUNICORN, UVICORN


class Served(NamedTuple):
    command: str
    app: str


SERVERS = {
    "flask": Served(GUNICORN, "tests.faults.web.marked:flask()"),
    "django": Served(GUNICORN, "examples.django_orders.wsgi:application"),
    "fastapi": Served(f"{UVICORN} --factory", "tests.faults.web.marked:fastapi"),
}
