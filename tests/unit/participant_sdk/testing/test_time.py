import contextlib

import pytest

from participant_sdk import Call, Client, InvalidRequest, Participant, SagaStatus, sync
from participant_sdk.testing import LocalCoordinator

DAY = 86_400


def make(address, sent):
    mail = Participant("mail", address=address)
    mail.method(name="send", compensate=None)(lambda what: sent.append(what))

    @mail.saga
    async def remind(flow):
        for day in (1, 2):
            await flow.sleep(DAY)
            await flow.step(Call("mail", "send", {"what": f"day {day}"}))
        with contextlib.suppress(TimeoutError):
            return await flow.wait("paid", timeout=2 * DAY)
        return "unpaid"

    return mail


async def test_skipping_runs_each_thing_that_falls_due_and_no_more():
    sent = []
    async with (
        LocalCoordinator() as coordinator,
        make(coordinator.address, sent),
        Client(coordinator.address) as client,
    ):
        async with client.transaction() as tx:
            tx.enqueue(Call("mail", "send", {"what": "delayed"}), delay=1.5 * DAY)
            saga = await client.start_saga(Call("mail", "remind"))
        await coordinator.skip_time(3.9 * DAY)
        assert (sent, await saga.status()) == (["day 1", "delayed", "day 2"], SagaStatus.RUNNING)
        await coordinator.skip_time(0.1 * DAY)
        assert await saga.result(timeout=5) == "unpaid"
        with pytest.raises(InvalidRequest, match="seconds"):
            await coordinator.skip_time(-1)


def test_a_blocking_test_can_skip_time():
    with (
        LocalCoordinator() as coordinator,
        make(coordinator.address, []),
        sync.Client(coordinator.address) as client,
    ):
        saga = client.start_saga(Call("mail", "remind"))
        sync.wait(coordinator.skip_time(4 * DAY))
        assert saga.result(timeout=5) == "unpaid"
