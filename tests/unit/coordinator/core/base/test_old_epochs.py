"""A start reads few epochs however many there were, and the old ones lose none of their meaning."""

from random import Random

import grpc
import pytest

from coordinator.core import LogWrite, Recovered
from coordinator.log.postgres import PostgresLog
from coordinator.log.sqlite import SqliteLog
from participant_sdk import Call, Outcome
from tests.support.waiting import until
from txcoord.v1.operator_pb2 import ReconcileRequest
from txcoord.v1.operator_pb2_grpc import OperatorStub
from txcoord.v1.participant_pb2 import Hello, LogMark
from txcoord.wire import ids

ADD = [Call("a", "add", {"amount": 1})]


class Restarts:
    def __init__(self, world, new_log):
        self.world, self.new_log, self._random = world, new_log, Random(0)

    async def crash(self, times, restored=False):
        """Opens epochs as any release does, with no daemon that could prune."""
        await self.world.stop_daemon()
        log = self.new_log()
        for _ in range(times):
            await log.close()
            recovered = await log.open(ids.new_identity(self._random), "1" * 16, restored=restored)
        await log.write(LogWrite(1, recovered.elapsed_ms))
        await log.close()
        return recovered

    async def serve(self):
        await self.world.start_daemon(self.new_log())
        await until(lambda: self.world.daemon.engine.is_ready)
        await until(lambda: not self.world.core.history._to_prune)
        return self.world.core.history

    async def age(self):
        """Afterwards a daemon serves, and its start has read none of the epochs so far."""
        await self.crash(Recovered.kept_epochs)
        await self.serve()
        return await self.serve()

    async def reconcile(self, mark, prepared=()):
        store = Hello(name="b", store_id="store", log=mark, prepared=prepared)
        async with grpc.aio.insecure_channel(self.world.address) as channel:
            return await OperatorStub(channel).Reconcile(ReconcileRequest(store=store))


def mark_of(history):
    epoch = history.epoch
    return LogMark(log_id=history.log_id, epoch_id=epoch.epoch_id, position=epoch.position)


@pytest.fixture
def restarts(world):
    return Restarts(world, lambda: SqliteLog(world.folder / "log"))


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
async def test_a_start_is_bounded_and_a_long_absence_changes_nothing(
    request, restarts, world, monkeypatch, kind
):
    monkeypatch.setattr("coordinator.core.base.history.PRUNE_BATCH", 2)
    if kind == "postgresql":
        url = request.getfixturevalue("postgres_schema")
        restarts.new_log = lambda: PostgresLog(url)
    history = await restarts.serve()
    participant = await world.start(world.counter("a"))
    client = await world.client()
    async with client.transaction() as committed:
        await client.call("a", "add", amount=1)
    await world.stop(participant)
    mark, aborted = mark_of(history), history.new_id()
    await restarts.crash(5)
    history = await restarts.age()
    assert len(history.epochs) == Recovered.kept_epochs + 1
    await world.start(world.counter("a"))
    assert await (await world.client()).transact(ADD) == [2]
    await restarts.serve()
    answer = await restarts.reconcile(mark, [committed.id, aborted])
    assert (answer.objection, answer.commit, answer.abort) == ("", [committed.id], [aborted])
    assert (await restarts.serve()).gaps == 0
    assert await (await world.client()).outcome(transaction_id=aborted) is Outcome.ABORTED


async def test_an_old_epoch_that_a_restore_cut_short_stays_missing(restarts, world):
    lost = (await restarts.serve()).new_id()
    await restarts.crash(1, restored=True)
    assert (await restarts.age()).gaps == 1
    assert (await restarts.reconcile(LogMark(), [lost])).in_doubt == [lost]
    assert await (await world.client()).outcome(transaction_id=lost) is Outcome.UNKNOWN


@pytest.mark.parametrize("has_the_epoch", [True, False])
async def test_a_late_witness_still_reveals_a_restore(restarts, world, has_the_epoch):
    history = await restarts.serve()
    lost, mark = history.new_id(), mark_of(history)
    await world.stop_daemon()
    if has_the_epoch:
        mark.position += 100
    else:
        mark.epoch_id = "f" * 16
    await restarts.age()
    assert "older copy" in (await restarts.reconcile(mark)).objection
    gaps = world.core.history.gaps
    for _ in range(2):
        assert (await restarts.reconcile(LogMark(), [lost])).in_doubt == [lost]
        # Another count would pause the sagas that were resumed.
        assert (await restarts.serve()).gaps == gaps > 0
