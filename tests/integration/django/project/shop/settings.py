"""ORDERS_URL and BILLING_URL name the databases. CHANGE is a statement that alters the rest."""

import importlib.util
import os
import sys
from urllib.parse import unquote, urlsplit

if os.environ.get("DRIVER") == "psycopg2":
    sys.modules["psycopg"] = None
if importlib.util.find_spec("MySQLdb") is None:
    import pymysql

    pymysql.install_as_MySQLdb()

PACKAGE = "participant_sdk.integrations.django"


def database(name):
    url = urlsplit(os.environ[f"{name.upper()}_URL"])
    return {
        "ENGINE": f"{PACKAGE}.{'postgresql' if url.scheme.startswith('postgres') else 'mysql'}",
        "PARTICIPANT": name,
        "NAME": url.path[1:],
        "USER": url.username,
        "PASSWORD": unquote(url.password or ""),
        "HOST": url.hostname,
        "PORT": url.port,
        "LOCK_ACQUIRE_TIMEOUT": 1,
    }


DATABASES = {
    "default": database("orders") | {"ENGINE": "shop.engine"},
    "billing": database("billing"),
    "stock": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"},
}
if "pymysql" in sys.modules and DATABASES["billing"]["ENGINE"].endswith("mysql"):
    # Or each connection loads all the system's certificates.
    DATABASES["billing"]["OPTIONS"] = {"ssl_disabled": True}
INSTALLED_APPS = ["shop"]
MIDDLEWARE = [f"{PACKAGE}.TransactionMiddleware", f"{PACKAGE}.IdempotencyMiddleware"]
TXCOORD = {"ATOMIC_REQUESTS": True, "CALLER": "shop.urls.caller"}
ROOT_URLCONF = "shop.urls"
SECRET_KEY = "test"
ALLOWED_HOSTS = ["*"]
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"

exec(os.environ.get("CHANGE", ""))
