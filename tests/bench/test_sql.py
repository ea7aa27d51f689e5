import json
import subprocess
import sys

from bench.sql import audit
from bench.sql_contenders import Done
from tests.support.databases import installed
from throwaway import PostgresServer


def test_every_contender_moves_exactly_what_it_counts():
    installed(PostgresServer)
    command = ["-m", "bench", "sql", "--seconds=0.1", "--concurrency=2", "--json"]
    report = json.loads(subprocess.check_output([sys.executable, *command]))
    assert report["audit_passed"]
    assert [row["per_second"] > 0 for row in report["results"]] == [True] * 4


def test_the_audit_notices_a_half_commit(new_postgres):
    databases = [new_postgres(), new_postgres()]
    for database, balance in zip(databases, (-1, 0), strict=True):
        database.query(f"create table accounts as select 7 as id, {balance} as balance")
    assert not audit(databases, [Done(7, 7, 0)])
    databases[1].query("update accounts set balance = 1")
    assert audit(databases, [Done(7, 7, 0)])
