"""Nothing is kept for a transaction whose branch another replica has finished."""

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from participant_sdk import Call
from tests.support.sql import hold_back
from tests.support.waiting import until
from tests.unit.participant_sdk.sql._resource.test_orphans import (
    by_hand,
    short_wait_for_confirmation,  # noqa: F401
)
from tests.unit.participant_sdk.sql._sqlalchemy.test_resource import Number, engines, in_session


@engines
@pytest.mark.parametrize("verb", ["commit", "rollback"])
async def test_a_branch_that_was_finished_elsewhere_leaves_nothing(site, world, client, verb):
    class Heard(Session):
        pass

    participant, heard = site.participant(session_class=Heard), []
    db = participant.resource
    sa.event.listen(Heard, "after_commit", lambda _: heard.append("commit"))

    def add_one(session):
        session.get(Number, "a").n += 1

    @participant.method
    async def work() -> None:
        await in_session(db, add_one)

    await world.start(participant)
    go_on = hold_back(db, "commit")
    await client.transact([Call("db", "work")])
    [branch] = db._open.branches.values()
    await by_hand(site, branch.gid, verb)
    await until(lambda: not db._open_engine._units)
    go_on()
    branches = participant._host.branches
    await until(lambda: not (branches.table or branches.chores))
    assert heard == ["commit"] * (verb == "commit")
