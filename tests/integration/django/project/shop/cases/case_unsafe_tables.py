"""It must sort after case_snapshot, since the heuristic outcome that it leaves stops snapshots."""

import unittest

from django.db import connections

from participant_sdk import TransactionAborted
from shop.cases.base import Case, aborting


@unittest.skipIf(connections["billing"].vendor != "mysql", "Every table can roll back.")
class UnsafeTables(Case):
    def run_sql(self, sql):
        with connections["billing"].cursor() as cursor:
            cursor.execute(sql)

    def test_an_abort_says_if_a_write_had_to_stay(self):
        self.run_sql("CREATE TABLE audit (n int) ENGINE=MyISAM")
        self.addCleanup(self.run_sql, "DROP TABLE audit")
        with self.assertLogs("participant_sdk"), self.assertRaises(TransactionAborted) as raised:  # noqa: SIM117
            with aborting():
                self.run_sql("EXECUTE IMMEDIATE 'INSERT INTO audit VALUES (1)'")
        assert raised.exception.external
