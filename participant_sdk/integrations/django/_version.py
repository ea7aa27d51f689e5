"""Importing this refuses a version of Django whose private parts txcoord was not written for."""

import django
from django.core.exceptions import ImproperlyConfigured

if django.VERSION[:2] != (5, 2):
    raise ImproperlyConfigured(
        f"txcoord's Django engines need Django 5.2, and this is {django.__version__}. "
        'Run: pip install "django>=5.2,<5.3"'
    )
