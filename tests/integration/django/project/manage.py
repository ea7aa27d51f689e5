import os
import sys

# Django must do without it.
sys.modules["sqlalchemy"] = None

from django.core.management import execute_from_command_line  # noqa: E402

if __name__ == "__main__":
    os.environ["DJANGO_SETTINGS_MODULE"] = "shop.settings"
    execute_from_command_line()
