"""Each serves POST /orders, which writes an order and an invoice, and refuses a large one after."""

from typing import NamedTuple

from throwaway.site import GUNICORN, UVICORN


class Served(NamedTuple):
    command: str
    app: str
    takes_keys: bool = True


SERVERS = {
    "flask": Served(GUNICORN, "examples.flask_orders.app:app"),
    "django": Served(GUNICORN, "examples.django_orders.wsgi:application"),
    "fastapi": Served(UVICORN, "examples.fastapi_orders.app:app"),
}
