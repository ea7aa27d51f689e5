"""Inside a transaction, the application's own sessions mean what they mean on a plain engine."""

import pytest

from tests.support.sql import add
from tests.support.waiting import until
from tests.unit.participant_sdk.sql._sqlalchemy.session_scripts import SCRIPTS
from tests.unit.participant_sdk.sql._sqlalchemy.test_engine import on_engine

ROWS = "select k, n from numbers order by k"


@pytest.mark.parametrize(
    "driver", ["asyncpg", "psycopg", "psycopg2", "psycopg_async", "asyncmy", "pymysql"]
)
async def test_a_script_stores_what_it_stores_on_a_plain_engine_and_nothing_after_an_abort(
    site, client
):
    database, body = site.database, f"begin {add(1)}; return 1; end"
    body = (
        f"language plpgsql as '{body.replace(chr(39), 2 * chr(39))}'" if site.is_postgres else body
    )
    database.query(f"create function bump_a() returns int {body}")
    db = await site.start()
    untouched = database.query(ROWS)

    async def stored():
        await until(lambda: not db._open.branches)
        await site.audit()
        rows = database.query(ROWS)
        database.query("delete from numbers", "insert into numbers values ('a',0),('b',0),('c',0)")
        return rows

    for script in SCRIPTS:
        plain = script.__name__, await on_engine(db, script), await stored()
        async with client.transaction():
            seen = await on_engine(db, script)
        assert (script.__name__, seen, await stored()) == plain
        async with client.transaction() as transaction:
            await on_engine(db, script)
            transaction.abort()
        assert (script.__name__, await stored()) == (script.__name__, untouched)
    await on_engine(db, lambda engine: engine.dispose())
