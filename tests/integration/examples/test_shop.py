import subprocess
import sys

from tests.support.databases import installed
from throwaway import MariadbServer, PostgresServer


def test_the_shop_keeps_orders_and_stock_in_step_while_every_part_is_killed():
    installed(PostgresServer)
    installed(MariadbServer)
    result = subprocess.run([sys.executable, "-m", "examples.shop"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert 'Order 2 more: 409 {"detail":"Only 1 of teapot left."}' in result.stdout
    assert result.stdout.count("orders in PostgreSQL: 1\n  teapots in MariaDB: 1\n") == 3
    assert result.stdout.count("kill -9") == 5
    assert result.stdout.count("\nok ") == 3
