"""A leader that was replaced, and does not know yet."""

import pytest

from coordinator.runtime.engine import Role
from participant_sdk import Call, Client, Outcome, Participant, StateStore, TransactionAborted
from tests.support.waiting import until

ADD = [Call("a", "add", {"amount": 1})]


async def steps_down(daemon):
    await until(lambda: daemon.engine.role is Role.STANDBY)


async def test_an_idle_leader_finds_out_by_itself(site):
    old = await site.add_daemon(lease_s=0.5)
    await site.usurp()
    await steps_down(old)


async def test_a_question_about_its_successors_commit_is_not_answered_from_ignorance(site):
    old = await site.add_daemon()
    async with Client(site.address) as wanderer:
        await wanderer.outcome(operation_id="none")
        new = await site.usurp()
        site.address = new.address
        client = await site.client()
        await site.start(site.counter("a"))
        async with client.transaction() as transaction:
            await client.call("a", "add", amount=1)
        wanderer._connection.dialer._addresses.append(new.address)
        assert await wanderer.outcome(transaction_id=transaction.id) is Outcome.COMMITTED
    await steps_down(old)


async def test_a_participant_that_comes_back_from_the_successor_is_not_quarantined(site, caplog):
    old = await site.add_daemon()
    site.address = (await site.usurp()).address
    await site.stop(await site.start(site.counter("a")))
    assert old.engine.is_ready
    async with Participant("a", StateStore(site.folder / "a"), address=old.address):
        await steps_down(old)
    assert "quarantined" not in caplog.text
    assert site.core.history.gaps == 0


async def listed(client, method):
    await client.transact([Call("a", method)], attempts=1)


async def interactive(client, method):
    async with client.transaction():
        await client.call("a", method)


@pytest.mark.parametrize(
    ("ask", "method"), [(listed, "get"), (listed, "refuse"), (interactive, "refuse")]
)
async def test_nothing_that_a_replaced_participant_read_reaches_a_caller(site, ask, method):
    """One frozen machine held the leader, a participant and a client."""
    old = await site.add_daemon()
    stale = site.counter("a", StateStore(site.url))

    @stale.method(read_only=True)
    async def refuse() -> None:
        raise ValueError(f"only {await stale.numbers['k'].read(lambda n: n.value)}")

    await site.start(stale)
    near = await site.client()
    await near.transact(ADD)
    await site.settled()
    await until(lambda: not stale.resource._open.applied)
    await stale.resource._open.journal.settled()
    site.address = (await site.usurp()).address
    await site.start(site.counter("a", StateStore(site.url)))
    assert await (await site.client()).transact(ADD) == [2]
    near._connection.dialer._addresses.append(site.address)
    assert old.engine.is_ready
    with pytest.raises(TransactionAborted, match="changed nothing" if ask is listed else None) as e:
        await ask(near, method)
    assert e.value.retryable
    site._participants.remove(stale)
    await stale._runner.stop()
