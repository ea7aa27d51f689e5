"""ORDERS_URL and BILLING_URL name two PostgreSQL databases, as postgresql://user:pw@host/name."""

import os
import secrets
from urllib.parse import unquote, urlsplit


def database(participant, url):
    parts = urlsplit(url)
    return {
        "ENGINE": "participant_sdk.integrations.django.postgresql",
        "PARTICIPANT": participant,
        "NAME": parts.path[1:],
        "USER": unquote(parts.username or ""),
        "PASSWORD": unquote(parts.password or ""),
        "HOST": parts.hostname or "",
        "PORT": parts.port or "",
        "CONN_MAX_AGE": 600,
    }


DATABASES = {
    "default": database("orders", os.environ["ORDERS_URL"]),
    "billing": database("billing", os.environ["BILLING_URL"]),
}
MIDDLEWARE = [
    "participant_sdk.integrations.django.TransactionMiddleware",
    "participant_sdk.integrations.django.IdempotencyMiddleware",
]
# This shop has one customer. With users who sign in, leave out CALLER.
TXCOORD = {"ATOMIC_REQUESTS": True, "CALLER": lambda request: "ida"}

INSTALLED_APPS = ["examples.django_orders"]
DATABASE_ROUTERS = ["examples.django_orders.models.Router"]
ROOT_URLCONF = "examples.django_orders.views"
WSGI_APPLICATION = "examples.django_orders.wsgi.application"
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
SECRET_KEY = secrets.token_hex()
