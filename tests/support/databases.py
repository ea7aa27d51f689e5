"""Real databases for tests. See `throwaway.Database` and `throwaway.Server` for what they offer.

`postgres` and `mariadb` are fresh databases on servers that the test process shares, and
`new_postgres()` and `new_mariadb()` make more. A test that kills or configures a server takes
`private_postgres(**settings)` or `private_mariadb(**settings)`, and gets a database on its own
`.server`. List these fixtures before `world`, so that participants stop before databases go.

`pgbouncer(database, "transaction", **settings)` is the URL of a database behind a new PgBouncer.
"""

import contextlib
import secrets
from dataclasses import dataclass

import pytest

from tests.support.programs import require_program
from throwaway import Database, MariadbServer, PgBouncer, PostgresServer

_transaction_poolers = set()


def pytest_addoption(parser):
    parser.addoption("--matrix", action="store_true", help="Run database tests on every driver.")
    parser.addoption(
        "--pooler",
        choices=("session", "transaction"),
        help="Put PgBouncer, in this mode, in front of the SQL resources' PostgreSQL.",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "matrix: runs only with --matrix")
    config.addinivalue_line("markers", "direct: does not run with --pooler")


def pytest_collection_modifyitems(config, items):
    for mark, runs in (("matrix", config.option.matrix), ("direct", not config.option.pooler)):
        items[:] = [item for item in items if runs or not item.get_closest_marker(mark)]


@dataclass(frozen=True)
class PooledDatabase(Database):
    """Its URL leads through the pooler. The test's own queries go straight to the server."""

    pooler: PgBouncer

    @property
    def url(self):
        return self.pooler.url(self.name)


@contextlib.contextmanager
def pooling(server, pool_mode, **settings):
    with installed(PgBouncer)(server, pool_mode=pool_mode, **settings) as pooler:
        if pool_mode == "transaction":
            _transaction_poolers.add(pooler)
        try:
            yield pooler
        finally:
            _transaction_poolers.discard(pooler)


def is_pooled_by_transaction(url):
    return any(f":{pooler.port}/" in url for pooler in _transaction_poolers)


def installed(kind):
    for program in kind.programs:
        require_program(program, kind.package)
    return kind


def _fresh_databases(server):
    with contextlib.ExitStack() as stack:

        def create():
            database = server.create_database()
            stack.callback(database.drop)
            return database

        yield create


def _private_databases(kind):
    installed(kind)
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(kind(**settings)).create_database()


@pytest.fixture(scope="session")
def postgres_server():
    # Nobody kills the shared server, and syncing makes dropping a database slow.
    with installed(PostgresServer)(fsync="off") as server:
        yield server


@pytest.fixture(scope="session")
def mariadb_server():
    with installed(MariadbServer)() as server:
        yield server


@pytest.fixture
def new_postgres(postgres_server):
    yield from _fresh_databases(postgres_server)


@pytest.fixture
def new_mariadb(mariadb_server):
    yield from _fresh_databases(mariadb_server)


@pytest.fixture
def postgres(new_postgres):
    return new_postgres()


@pytest.fixture
def postgres_schema(postgres_server):
    """The URL of an empty schema, which is much quicker to make than a database."""
    name = f"s{secrets.token_hex(6)}"
    postgres_server.query(f"create schema {name}")
    return f"{postgres_server.url('postgres')}?search_path={name}"


@pytest.fixture
def mariadb(new_mariadb):
    return new_mariadb()


@pytest.fixture
def private_postgres():
    yield from _private_databases(PostgresServer)


@pytest.fixture
def private_mariadb():
    yield from _private_databases(MariadbServer)


@pytest.fixture
def pgbouncer():
    with contextlib.ExitStack() as stack:

        def start(database, pool_mode, **settings):
            pooler = stack.enter_context(pooling(database.server, pool_mode, **settings))
            return pooler.url(database.name)

        yield start
