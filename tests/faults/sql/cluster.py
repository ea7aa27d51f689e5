"""Participants "a" and "b", each with a database server of its own and three replicas.

Every replica uses another driver. The process "both" serves a and b at once, as an application with
two databases does.
"""

import asyncio
import contextlib

import click

from coordinator.cli.remote import ask
from tests.faults.cluster import COORDINATOR, Cluster
from tests.faults.nursery import Nursery
from tests.faults.sql.programs import TABLES
from tests.support.waiting import until
from throwaway import MariadbServer, PostgresServer
from txcoord.v1.operator_pb2 import ListParticipantsRequest

PAIRS = {
    "postgresql": (PostgresServer, PostgresServer),
    "mariadb": (PostgresServer, MariadbServer),
}
BOTH = "both"

_WAIT_FOR_LOCKS = {
    "postgresql": "set lock_timeout = '5s'",
    "mysql": "set innodb_lock_wait_timeout = 5",
}
_DRIVERS = {"postgresql": ("asyncpg", "psycopg"), "mysql": ("asyncmy", "pymysql")}
# Someone else's prepared transaction, which must still be there at the end.
_OUTSIDER = "outsider"
_PREPARE_OUTSIDER = {
    "postgresql": (
        "begin",
        "insert into outsider values (1)",
        f"prepare transaction '{_OUTSIDER}'",
    ),
    "mysql": (
        f"xa start '{_OUTSIDER}'",
        "insert into outsider values (1)",
        f"xa end '{_OUTSIDER}'",
        f"xa prepare '{_OUTSIDER}'",
    ),
}


@contextlib.asynccontextmanager
async def sql_cluster(folder, pair, hooks=()):
    with contextlib.ExitStack() as stack:
        nursery = stack.enter_context(Nursery(preload=["tests.faults.sql.programs"]))
        databases = {}
        for name, kind in zip("ab", PAIRS[pair], strict=True):
            database = databases[name] = stack.enter_context(kind()).create_database()
            database.query(*TABLES, *_PREPARE_OUTSIDER[kind.scheme])
        async with SqlCluster(folder, databases, nursery=nursery, hooks=hooks) as cluster:
            yield cluster


class SqlCluster(Cluster):
    def __init__(self, folder, databases, **options):
        a, b = databases["a"], databases["b"]
        self.databases = databases
        awaiting, blocking = (b.driver_url(driver) for driver in _DRIVERS[b.server.scheme])
        # By process: the participants that it serves, each with its URL.
        self.serves = {
            "a": {"a": a.url},
            "b": {"b": awaiting},
            "a2": {"a": a.driver_url("psycopg")},
            "b2": {"b": blocking},
            BOTH: {"a": a.url, "b": awaiting},
        }
        super().__init__(
            folder,
            replicas=("a2", "b2", BOTH),
            program="tests.faults.sql.programs:process",
            locations={name: (folder, urls) for name, urls in self.serves.items()},
            **options,
        )
        self._receipts = folder / "receipts"

    def prepared(self, name):
        return [gid for gid in self.databases[name].prepared() if gid != _OUTSIDER]

    async def attached(self):
        """Also waits for every replica, so that the next fault finds it at work."""
        await super().attached()
        await self.replicas_attached()

    async def replicas_attached(self):
        async def count():
            self.check_alive()
            with contextlib.suppress(click.ClickException):
                request = ListParticipantsRequest()
                listed = await asyncio.to_thread(ask, address, "ListParticipants", request)
                return sum(participant.attachments for participant in listed.participants) == total

        address = f"127.0.0.1:{self.ports[COORDINATOR]}"
        total = sum(map(len, self.serves.values()))
        await until(count)

    def start_receipts(self):
        self._receipts.touch()

    async def settle(self):
        if self._receipts.exists():
            self._receipts.rename(self._receipts.with_suffix(".log"))
        await self.replicas_attached()
        await super().settle()

    def audit(self):
        """Reads the databases themselves. Returns how many receipts committed."""
        lines = self._receipts.with_suffix(".log").read_text().splitlines()
        answers = dict(line.split() for line in lines)
        first, second = (
            {receipt for (receipt,) in database.query("select id from receipts for update nowait")}
            for database in self.databases.values()
        )
        assert first == second, f"half commit: receipts {first ^ second}"
        wrong = {r: told for r, told in answers.items() if (told == "committed") != (r in first)}
        assert not wrong, f"The data contradicts these answers: {wrong}"
        for database in self.databases.values():
            assert database.prepared() == [_OUTSIDER]
            assert database.query("select * from txcoord_applied") == []
            # Raises if a lock was left behind. The last read's may outlast its reply by a moment.
            patience = _WAIT_FOR_LOCKS[database.server.scheme]
            database.query(patience, "select name from lists for update")
        return len(first)
