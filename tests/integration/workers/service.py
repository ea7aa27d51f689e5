"""An application that starts its participant at import. Tests copy it, and edit the copy."""

import os
import signal
import sys

from participant_sdk import Participant

resource = None
if url := os.environ.get("DATABASE"):
    from sqlalchemy import create_engine, text

    from participant_sdk.sql import SQLAlchemy

    engine = create_engine(url)
    resource = SQLAlchemy(engine)

participant = Participant("service", resource)


@participant.method
def who() -> tuple[int, str]:
    return os.getpid(), "first version"


@participant.method
def add_and_die_at_commit() -> int:
    async def die(_):
        os.kill(os.getpid(), signal.SIGKILL)

    resource.commit = die
    with engine.begin() as connection:
        connection.execute(text("insert into rows values (1)"))
    return os.getpid()


participant.start()


def wsgi(environ, start_response):
    start_response("204 No Content", [])
    return []


async def asgi(scope, receive, send):
    pass


def create_app():
    from flask import Flask

    return Flask(__name__)


if "celery" in sys.modules:
    from celery import Celery

    celery = Celery(broker="memory://")

# As a Django project's settings and URLs.
SECRET_KEY, DEBUG, ROOT_URLCONF, urlpatterns = "none", True, __name__, []

if __name__ == "__main__":
    create_app().run(port=0, debug=True)
