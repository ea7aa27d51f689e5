from participant_sdk.sql._base.gids import Gid
from tests.support.sql import both_servers
from tests.support.waiting import until


@both_servers
async def test_markers_are_deleted_while_another_branch_stays_prepared(site, database):
    resource = await site.start()
    store_id = (await resource.scan()).store_id
    # Of an epoch that the log lacks, so that it stays in doubt.
    first, stuck, last = (f"{'0' * 16}-{'0' * 12}-{digit * 20}" for digit in "123")
    insert = f"insert into txcoord_applied values ('{store_id}', '{{}}')".format
    gid = Gid(store_id, stuck)
    database.query(insert(first), insert(last))
    if site.is_postgres:
        database.query("begin", insert(stuck), f"prepare transaction '{gid}'")
    else:
        xid = gid.xid
        database.query(f"xa start {xid}", insert(stuck), f"xa end {xid}", f"xa prepare {xid}")
    await resource.forget([first, last])
    await until(lambda: site.markers() == 0)
    assert (await resource.scan()).prepared == [stuck]
