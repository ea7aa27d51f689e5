import pytest

from participant_sdk.testing.contracts import RESOURCE_CHECKS, SNAPSHOT_CHECKS, ResourceSubject
from tests.support.sql import (
    ON_MARIADB,
    ON_POSTGRES,
    create_numbers,
    execute,
    make_resource,
    select,
)


async def write(resource, key, value):
    await execute(resource, f"update numbers set n = {value} where k = '{key}'")


async def read(resource, key):
    return (await execute(resource, select(key)))[0][0]


@pytest.mark.parametrize("driver", ON_POSTGRES + ON_MARIADB)
async def test_it_keeps_the_resource_contract(driver, database):
    """On one database, since making one takes longer than a check."""
    create_numbers(database)
    subject = ResourceSubject(lambda: make_resource(driver, database.url), write, read)
    for check in RESOURCE_CHECKS + SNAPSHOT_CHECKS:
        await check(subject)
        database.query(
            "delete from txcoord_stores", "delete from txcoord_applied", "update numbers set n = 0"
        )
