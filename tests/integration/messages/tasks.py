"""A Celery application, set up no more than most are."""

import json
import os
from decimal import Decimal

from celery import Celery


def make_app(url):
    app = Celery(broker=url, set_as_current=False)

    @app.task(name="send_receipt", bind=True, shared=False)
    def send_receipt(self, order: int, total: Decimal = Decimal(0), **extra):
        with open(os.environ["RECEIPTS"], "a") as receipts:
            print(json.dumps([self.request.id, order, repr(total)]), file=receipts)

    return app, send_receipt


if __name__ == "__main__":
    quietly = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    make_app(os.environ["BROKER"])[0].worker_main(["worker", "--pool=solo", *quietly])
