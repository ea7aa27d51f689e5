"""The examples, with a header that names the worker which had the connection."""

import importlib
import os


def flask():
    app = importlib.import_module("examples.flask_orders.app").app

    def marked(environ, start_response):
        worker = ("worker", str(os.getpid()))
        return app(environ, lambda status, headers: start_response(status, [*headers, worker]))

    return marked


def fastapi():
    app = importlib.import_module("examples.fastapi_orders.app").app

    async def marked(scope, receive, send):
        async def mark(message):
            headers = [*message.get("headers", ()), (b"worker", b"%d" % os.getpid())]
            await send({**message, "headers": headers})

        await app(scope, receive, mark)

    return marked
