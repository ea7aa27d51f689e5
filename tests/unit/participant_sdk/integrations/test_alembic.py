import asyncio
import re

import pytest
from alembic.config import main as alembic

from participant_sdk import TransactionAborted
from tests.support.paths import ROOT
from tests.support.sql import ON_POSTGRES, Site, both_servers
from tests.support.waiting import until
from tests.unit.coordinator.cli.test_ways_out import cli, status

ENV = """
import sqlalchemy as sa
from alembic import context

target_metadata = sa.MetaData()
sa.Table("orders", target_metadata, sa.Column("id", sa.Integer, primary_key=True))
with sa.create_engine({url!r}, poolclass=sa.NullPool).connect() as connection:
    exec({configure!r})
    with context.begin_transaction():
        context.run_migrations()
"""


@pytest.fixture
def site(request, driver, world):
    database = request.getfixturevalue("postgres" if driver in ON_POSTGRES else "mariadb")
    return Site(world, driver, database)


@both_servers
@pytest.mark.parametrize("is_filtered", [True, False])
async def test_autogenerate_leaves_our_tables_alone(site, tmp_path, monkeypatch, is_filtered):
    await site.start()
    page = (ROOT / "docs/use/sqlalchemy.md").read_text()
    [configure] = [c for c in re.findall(r"```python\n(.*?)```", page, re.S) if "alembic" in c]
    if not is_filtered:
        configure = configure.replace("=include_name", "=None")
    url = site.database.url.replace("://", "+psycopg://" if site.is_postgres else "+pymysql://", 1)
    monkeypatch.chdir(tmp_path)
    alembic(["init", "migrations"])
    (tmp_path / "migrations/env.py").write_text(ENV.format(url=url, configure=configure))
    await asyncio.to_thread(alembic, ["revision", "--autogenerate"])
    [revision] = (tmp_path / "migrations/versions").glob("*.py")
    upgrade = revision.read_text().partition("def downgrade")[0]
    ours = set() if is_filtered else {"txcoord_stores", "txcoord_applied"}
    assert set(re.findall(r"drop_table\('(\w+)'", upgrade)) == {"numbers", *ours}
    assert "create_table('orders'" in upgrade


@both_servers
@pytest.mark.parametrize("is_used", [True, False])
async def test_dropped_tables_are_explained_and_the_advice_works(site, world, client, is_used):
    await site.start()
    if is_used:
        await client.call("db", "add", amount=0)
        await world.settled()
    await asyncio.to_thread(site.database.query, "drop table txcoord_stores, txcoord_applied")
    said = ""
    # If a new connection notices first, the first call only loses its participant.
    for _ in range(2):
        with pytest.raises(TransactionAborted) as error:
            await client.call("db", "add", amount=1)
        said += str(error.value)
    assert re.search("dropped them.*include_name.*txcoord participants accept db", said), said
    await world.stop(site.last)
    again = await world.start(site.participant(), attached=False)
    assert "a migration that dropped them" in (await status(world, "db"))["quarantine"]
    await cli(world, "participants", "accept", "db", "--yes")
    await until(lambda: again.is_attached)
    await client.call("db", "add", amount=1)
    await site.audit(a=1)
