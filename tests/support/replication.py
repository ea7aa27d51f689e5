"""A PostgreSQL with a streaming standby."""

import contextlib
import time
from dataclasses import dataclass

from tests.support.databases import installed
from throwaway import PostgresReplica, PostgresServer


@dataclass
class Pair:
    primary: PostgresServer
    replica: PostgresReplica

    @property
    def url(self):
        """With both hosts."""
        first = f"127.0.0.1:{self.primary.port}"
        return self.primary.url("postgres").replace(first, f"{first},127.0.0.1:{self.replica.port}")

    def wait_for(self, condition):
        """On the primary's row about its standby."""
        deadline_s = time.monotonic() + 60
        while not self.primary.query(f"select 1 from pg_stat_replication where {condition}"):
            assert time.monotonic() < deadline_s, f"Still not: {condition}"
            time.sleep(0.02)

    def fail_over(self):
        self.primary.kill()
        if self.replica.process is None:
            self.replica.start()
        self.replica.promote()


@contextlib.contextmanager
def replicated(synchronous):
    names = "standby" if synchronous else ""
    # The standby's own copy of the setting would make it wait for a standby once it is promoted.
    with (
        installed(PostgresServer)(synchronous_standby_names=names) as primary,
        installed(PostgresReplica)(primary, cluster_name="standby") as replica,
    ):
        pair = Pair(primary, replica)
        pair.wait_for(f"state = 'streaming' and sync_state = '{'sync' if names else 'async'}'")
        yield pair
