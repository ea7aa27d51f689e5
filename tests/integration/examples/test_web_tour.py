import subprocess
import sys

from tests.support.databases import installed
from throwaway import PostgresServer


def test_the_tour_keeps_orders_and_invoices_in_step():
    installed(PostgresServer)
    command = [sys.executable, "-m", "examples.flask_orders"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert [line.partition(": ")[2] for line in lines] == [
        "201. Orders: 1. Invoices: 1.",
        "402. Orders: 1. Invoices: 1.",
        "201. Orders: 2. Invoices: 2.",
        "201. Orders: 2. Invoices: 2.",
    ]
