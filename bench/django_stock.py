"""The Django example on Django's own engine, with nothing of txcoord's loaded."""

import importlib

from django.conf import settings
from django.core.wsgi import get_wsgi_application

_example = vars(importlib.import_module("examples.django_orders.settings"))
for _database in _example["DATABASES"].values():
    _database["ENGINE"] = "django.db.backends.postgresql"
settings.configure(**{k: v for k, v in _example.items() if k.isupper()} | {"MIDDLEWARE": []})
application = get_wsgi_application()
