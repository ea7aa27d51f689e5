"""However sessions interleave, a transaction stores just what they committed, or it aborts."""

import contextlib
import functools
import random

import sqlalchemy as sa
from sqlalchemy.orm import Session

from participant_sdk import TransactionAborted
from tests.unit.participant_sdk.sql._sqlalchemy.test_engine import on_engine
from tests.unit.participant_sdk.sql._sqlalchemy.test_resource import engines

ROUNDS = 150
STEPS = [
    *("write", "hide", "hide", "read", "read", "lock", "commit", "commit"),
    *("rollback", "nest", "release", "unnest", "fail"),
]


def interleave(seed, engine):
    """Each write has a number. Returns those that a plain engine would store."""
    rng, kept = random.Random(seed), []
    with contextlib.ExitStack() as stack:
        # For each session, its writes at each depth of savepoints.
        pending = {stack.enter_context(Session(engine)): [[]] for _ in range(rng.randint(1, 3))}
        for number in range(seed * 100, seed * 100 + rng.randint(2, 12)):
            session, step = rng.choice(list(pending)), rng.choice(STEPS)
            levels = pending[session]
            if step in ("write", "hide"):
                sql = "insert into log values (:n)" if step == "write" else "select note(:n)"
                session.execute(sa.text(sql), {"n": number})
                levels[-1].append(number)
            elif step in ("read", "lock"):
                session.execute(sa.text("select n from numbers" + " for update" * (step == "lock")))
            elif step == "nest":
                session.begin_nested()
                levels.append([])
            elif step == "release" and len(levels) > 1:
                session.get_nested_transaction().commit()
                released = levels.pop()
                levels[-1] += released
            elif step == "unnest" and len(levels) > 1:
                session.get_nested_transaction().rollback()
                levels.pop()
            elif step == "commit":
                session.commit()
                kept += [number for level in levels for number in level]
                pending[session] = [[]]
            elif step in ("rollback", "fail"):
                if step == "fail":
                    with contextlib.suppress(sa.exc.DBAPIError):
                        session.execute(sa.text("select * from missing"))
                session.rollback()
                pending[session] = [[]]
    return kept


@engines
async def test_what_is_stored_is_what_was_committed(site, client):
    body = "begin insert into log values (x); return x; end"
    body = f"language plpgsql as $${body}$$" if site.is_postgres else body
    site.database.query(
        "create table log (n int)", f"create function note(x int) returns int {body}"
    )
    db, commits, expected = await site.start(), 0, []
    for seed in range(ROUNDS):
        with contextlib.suppress(TransactionAborted, sa.exc.DBAPIError):
            async with client.transaction():
                kept = await on_engine(db, functools.partial(interleave, seed))
            commits += 1
            expected += sorted(kept)
    await site.audit()
    assert [number for (number,) in site.database.query("select n from log order by n")] == expected
    assert commits > ROUNDS / 2
