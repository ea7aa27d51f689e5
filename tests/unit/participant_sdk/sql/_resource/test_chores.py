"""A server that changes under a running participant."""

import pytest

from participant_sdk import ResourceUnusable, TransactionAborted
from tests.support.sql import add, execute
from tests.support.waiting import until

only_mariadb = pytest.mark.parametrize("driver", ["pymysql"])


@only_mariadb
async def test_markers_are_deleted_under_sql_safe_updates(site, client):
    site.database.query("set global sql_safe_updates = 1, global sql_select_limit = 1")
    try:
        await site.start()
        await client.call("db", "add", amount=1)
        count = "select count(*) from txcoord_applied limit 1"
        await until(lambda: site.database.value(count) == 0)
    finally:
        site.database.query("set global sql_safe_updates = 0, global sql_select_limit = default")
    await site.audit(a=1)


@pytest.mark.parametrize("driver", ["Postgres"])
async def test_housekeeping_that_keeps_failing_is_reported(site, client, caplog):
    await site.start()
    site.database.query(
        "create function refuse() returns trigger language plpgsql "
        "as $$ begin raise 'no deleting'; end $$",
        "create trigger refuse before delete on txcoord_applied "
        "for each row when (old.store_id <> '') execute function refuse()",
    )
    await client.call("db", "add", amount=1)
    await until(lambda: "to delete the rows of finished commits" in caplog.text)
    assert "no deleting" in caplog.text


@only_mariadb
async def test_a_mariadb_that_is_or_becomes_read_only_gets_no_work(site, client):
    user, server = f"app_{site.database.name}", site.database.server
    site.database.query(
        f"create user {user} identified by '{server.password}'",
        f"grant all on {site.database.name}.* to {user}",
    )
    url = site.database.url.replace(f"//{server.user}:", f"//{user}:")
    db = await site.start(url=url, pool_size=1)

    def connection_id():
        return client.run(lambda: execute(db, add(1), "select connection_id()"))

    before = await connection_id()
    site.database.query("set global read_only = 1")
    try:
        with pytest.raises(TransactionAborted, match="has read_only on") as raised:
            await connection_id()
        assert raised.value.retryable
        with pytest.raises(ResourceUnusable, match="has read_only on"):
            await site.start("other")
    finally:
        site.database.query("set global read_only = 0")
    assert await connection_id() != before
    await site.audit(a=2)
