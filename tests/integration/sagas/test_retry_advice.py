"""`.retryable` never invites the caller to repeat a call to an external method."""

import pytest

from participant_sdk import AbortReason, Call, TransactionAborted
from tests.integration.sagas.desk import HANG

CHARGE = Call("desk", "charge", {"what": "card"})


@pytest.mark.parametrize("form", ["block", "run"])
@pytest.mark.parametrize("charges", [False, True])
async def test_an_abort_that_only_the_caller_saw_is_retryable_unless_an_external_method_ran(
    desk, client, form, charges
):
    desk.script["do a"] = [HANG]

    async def work():
        if charges:
            await client.send(CHARGE)
        await client.send(Call("desk", "do", {"what": "a"}), timeout=0.05)

    async def block():
        async with client.transaction():
            await work()

    with pytest.raises(TransactionAborted) as caught:
        await (block() if form == "block" else client.run(work, attempts=1))
    assert (caught.value.retryable, caught.value.external) == (not charges, charges)


async def test_a_block_that_a_restart_cut_off_after_an_external_method_is_not_retryable(
    world, desk, client
):
    with pytest.raises(TransactionAborted) as caught:
        async with client.transaction():
            await client.send(CHARGE)
            await world.start_daemon()
    assert (caught.value.retryable, caught.value.external) == (False, True)


async def test_another_transaction_s_abort_does_not_invite_a_repeat_of_the_block(desk, client):
    with pytest.raises(TransactionAborted) as caught:
        async with client.transaction():
            await client.send(CHARGE)
            raise TransactionAborted(AbortReason.DEADLOCK, "of a child")
    assert not caught.value.retryable
