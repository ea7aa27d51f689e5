"""Real databases and brokers in temporary folders, for tests, examples and benchmarks.

    with PostgresServer(max_prepared_transactions=0) as server:
        database = server.create_database()
        database.query("create table t (n int)")

This package is not shipped.
"""

from throwaway.mariadb import MariadbServer
from throwaway.pgbouncer import PgBouncer
from throwaway.postgres import PostgresReplica, PostgresServer
from throwaway.server import Database, Server, ServerFailed

__all__ = [
    "Database",
    "MariadbServer",
    "PgBouncer",
    "PostgresReplica",
    "PostgresServer",
    "Server",
    "ServerFailed",
]
