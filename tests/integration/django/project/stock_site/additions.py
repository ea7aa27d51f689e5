"""What the manual says to add to the settings, and options that existing projects have."""

from psycopg import IsolationLevel
from shop.settings import DATABASES, MIDDLEWARE


class Router:
    def db_for_write(self, model, **_):
        return "billing" if model._meta.app_label == "sessions" else "default"

    db_for_read = db_for_write

    def allow_migrate(self, db, app_label, **_):
        return db == ("billing" if app_label == "sessions" else "default")


def add(settings):
    options = {
        "isolation_level": IsolationLevel.REPEATABLE_READ,
        "assume_role": DATABASES["billing"]["USER"],
        "server_side_binding": True,
    }
    kept = {"CONN_MAX_AGE": 60, "CONN_HEALTH_CHECKS": True, "ATOMIC_REQUESTS": True}
    replica = {"ENGINE": "django.db.backends.postgresql", "TEST": {"MIRROR": "default"}}
    settings["DATABASES"] = {
        "default": DATABASES["default"] | kept,
        "billing": DATABASES["billing"] | {"OPTIONS": options, "TIME_ZONE": "Asia/Tokyo"},
        "replica": DATABASES["default"] | replica | {"PARTICIPANT": None},
    }
    settings["DATABASE_ROUTERS"] = [Router()]
    settings["INSTALLED_APPS"] += ["django.contrib.postgres", "stock_site"]
    settings["MIDDLEWARE"] += MIDDLEWARE
    settings["TXCOORD"] = {"ATOMIC_REQUESTS": True}
    settings["PASSWORD_HASHERS"] = ["django.contrib.auth.hashers.MD5PasswordHasher"]
