import pytest


@pytest.fixture
def libpq_variables(postgres_server):
    """For a page whose databases are "orders" and "billing", on the default server."""
    server = postgres_server
    yield {
        "PGHOST": "127.0.0.1",
        "PGPORT": str(server.port),
        "PGUSER": server.user,
        "PGPASSWORD": server.password,
    }
    for (name,) in server.query("select datname from pg_database"):
        if name in ("orders", "billing"):
            server.drop_database(name)
