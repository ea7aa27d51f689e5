"""The log keeps few epochs however many there were, and all that a store may still name."""

from functools import partialmethod
from random import Random

import grpc
import pytest

from coordinator.core import LogWrite, Recovered, Registration
from coordinator.log.postgres import PostgresLog
from coordinator.log.sqlite import SqliteLog
from participant_sdk import Call, Outcome
from tests.support.waiting import until
from txcoord.v1.monitor_pb2 import GetTransactionRequest
from txcoord.v1.monitor_pb2_grpc import MonitorStub
from txcoord.v1.operator_pb2 import AcceptParticipantRequest, ReconcileRequest
from txcoord.v1.operator_pb2_grpc import OperatorStub
from txcoord.v1.participant_pb2 import AttachRequest, Hello, LogMark
from txcoord.v1.participant_pb2_grpc import ParticipantsStub
from txcoord.wire import ids

KEPT = 3
ADD = [Call("a", "add", {"amount": 1})]


class Restarts:
    def __init__(self, world, new_log):
        self.world, self.new_log, self._random = world, new_log, Random(0)

    async def crash(self, times, restored=False, **written):
        """Opens epochs as any release does, with no daemon that could prune."""
        await self.world.stop_daemon()
        log = self.new_log()
        for _ in range(times):
            await log.close()
            recovered = await log.open(ids.new_identity(self._random), "1" * 16, restored=restored)
        await log.write(LogWrite(1, recovered.elapsed_ms, **written))
        await log.close()
        return recovered

    async def serve(self):
        await self.world.start_daemon(self.new_log())
        await until(lambda: self.world.daemon.engine.is_ready)
        await until(lambda: self.world.core.position or not self.world.core._effects.write_is_due)
        return self.world.core.history

    async def age(self):
        """Afterwards a daemon serves, and the epochs so far are gone unless a store needs them."""
        await self.crash(KEPT)
        await self.serve()
        return await self.serve()

    async def reconcile(self, mark, prepared=(), position=0):
        store = Hello(name="b", store_id="store", log=mark, prepared=prepared)
        async with grpc.aio.insecure_channel(self.world.address) as channel:
            request = ReconcileRequest(store=store, position=position)
            return await OperatorStub(channel).Reconcile(request)


def mark_of(history):
    epoch = history.epoch
    return LogMark(log_id=history.log_id, epoch_id=epoch.epoch_id, position=epoch.position)


@pytest.fixture
def restarts(world, monkeypatch):
    init = Recovered.__init__
    monkeypatch.setattr(Recovered, "__init__", partialmethod(init, kept_epochs=KEPT))
    return Restarts(world, lambda: SqliteLog(world.folder / "log"))


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
async def test_rows_level_off_and_a_long_absence_changes_nothing(request, restarts, world, kind):
    if kind == "postgresql":
        url = request.getfixturevalue("postgres_schema")
        restarts.new_log = lambda: PostgresLog(url)
    history = await restarts.serve()
    away = await world.start(world.counter("a"))
    client = await world.client()
    async with client.transaction() as committed:
        await client.call("a", "add", amount=1)
    await world.stop(away)
    mark, aborted = mark_of(history), history.new_id()
    sizes, forgotten = [], []
    for _ in range(4 * KEPT):
        forgotten.append((await restarts.serve()).new_id())
        await world.stop(await world.start(world.counter("busy")))
        recovered = await restarts.crash(1)
        sizes.append((len(recovered.epochs), sum(len(e.body) for e in recovered.entries)))
    assert len(set(sizes[2 * KEPT :])) == 1
    assert sizes[-1][0] <= 2 * KEPT + 2
    await restarts.age()
    answer = await restarts.reconcile(mark, [committed.id, aborted, forgotten[0]])
    assert (answer.objection, answer.commit, answer.abort) == ("", [committed.id], [aborted])
    assert answer.in_doubt == forgotten[:1]
    await world.start(world.counter("a"))
    client = await world.client()
    assert await client.transact(ADD) == [2]
    assert await client.outcome(transaction_id=forgotten[0]) is Outcome.UNKNOWN
    assert world.core.history.gaps == 0


async def test_a_branch_keeps_its_epoch_for_as_long_as_its_store_reports_it(restarts, world):
    history = await restarts.serve()
    prepared = history.new_id()
    for _ in range(3 * KEPT):
        mark, history = mark_of(history), await restarts.serve()
        hello = Hello(name="b", store_id="store", log=mark, prepared=[prepared])
        async with grpc.aio.insecure_channel(world.address) as channel:
            stream = ParticipantsStub(channel).Attach()
            await stream.write(AttachRequest(messages=[{"hello": hello}]))
            assert (await stream.read()).messages[0].HasField("welcome")
    await restarts.age()
    assert (await restarts.reconcile(mark, [prepared])).abort == [prepared]


async def test_evidence_keeps_its_epoch_until_its_store_gets_to_report_it(restarts, world):
    async def attach(mark, applied_count, *acknowledged):
        hello = Hello(name="b", store_id="store", log=mark, applied_count=applied_count)
        async with grpc.aio.insecure_channel(world.address) as channel:
            stream = ParticipantsStub(channel).Attach()
            await stream.write(AttachRequest(messages=[{"hello": hello}]))
            mark = (await stream.read()).messages[0].welcome.log
            [attachment] = world.core.participants.records["b"].attachments
            for count, each in enumerate(acknowledged, 1):
                message = {"acknowledge": {"transaction_ids": [each]}}
                await stream.write(AttachRequest(messages=[message]))
                await until(lambda left=applied_count - count: attachment.unreported == left)
            await until(lambda: not world.core._effects.write_is_due)
        return mark

    history = await restarts.serve()
    oldest, mark = history.new_id(), await attach(LogMark(), 0)
    passed = []
    for _ in range(3 * KEPT):
        passed.append((await restarts.serve()).new_id())
        mark = await attach(mark, 2)
    await restarts.serve()
    await attach(mark, 2, passed[-1], oldest)
    history = await restarts.age()
    assert history.holds_whole(oldest)
    assert not history.holds_whole(passed[0])


async def test_a_store_that_has_no_list_keeps_the_epochs_so_far_and_no_more(restarts):
    first = await restarts.crash(3 * KEPT, registrations=[Registration("b", "store")])
    await restarts.serve()
    await restarts.crash(3 * KEPT)
    assert len((await restarts.age()).epochs) == len(first.epochs) + 1 + KEPT
    mark = LogMark(log_id=first.log_id, epoch_id=first.epochs[0].epoch_id)
    assert (await restarts.reconcile(mark)).objection == ""


async def test_an_old_epoch_that_a_restore_cut_short_stays_missing(restarts, world):
    lost = (await restarts.serve()).new_id()
    await restarts.crash(1, restored=True)
    assert (await restarts.age()).gaps == 1
    assert (await restarts.reconcile(LogMark(), [lost])).in_doubt == [lost]
    assert await (await world.client()).outcome(transaction_id=lost) is Outcome.UNKNOWN


@pytest.mark.parametrize("has_the_epoch", [True, False])
async def test_a_late_witness_still_reveals_a_restore(restarts, world, has_the_epoch):
    history = await restarts.serve()
    await world.start(world.counter("a"))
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
        assert "older copy" in (await restarts.reconcile(mark)).objection
        # Another count would pause the sagas that were resumed.
        assert (await restarts.serve()).gaps == gaps > 0


async def test_reconcile_refuses_a_mark_or_position_too_large_to_keep(restarts):
    await restarts.serve()
    history = await restarts.serve()
    with pytest.raises(grpc.aio.AioRpcError, match="log mark"):
        await restarts.reconcile(LogMark(log_id=history.log_id, epoch_id="f" * 10_000))
    with pytest.raises(grpc.aio.AioRpcError, match="position is out of range"):
        await restarts.reconcile(LogMark(), position=1 << 63)
    assert history.gaps == 0


async def test_a_copy_from_a_forgotten_epoch_is_quarantined_and_no_abort_is_called_safe(
    restarts, world
):
    async def greet(channel, position, mark, prepared=()):
        hello = Hello(name="bänk/1", store_id="store", log=mark, prepared=prepared)
        stream = ParticipantsStub(channel).Attach()
        await stream.write(AttachRequest(messages=[{"hello": hello}], position=position))
        return stream, (await stream.read()).messages[0]

    history = await restarts.serve()
    # For all that the log knows, it committed and was pruned.
    prepared, copied = history.new_id(), mark_of(history)
    mark = copied
    for _ in range(KEPT + 3):
        async with grpc.aio.insecure_channel(world.address) as channel:
            mark = (await greet(channel, 5, mark))[1].welcome.log
            await until(lambda: not world.core._effects.write_is_due)
        history = await restarts.serve()
    assert copied.epoch_id not in history.epochs
    async with grpc.aio.insecure_channel(world.address) as channel:
        stream, answer = await greet(channel, 1, copied, [prepared])
        assert "its store is an older copy" in answer.quarantine.message
        await OperatorStub(channel).AcceptParticipant(AcceptParticipantRequest(name="bänk/1"))
        assert (await stream.read()).messages[0].HasField("welcome")
        await until(lambda: world.core.participants.records["bänk/1"].all_in_doubt())
        request = GetTransactionRequest(transaction_id=prepared)
        report = await MonitorStub(channel).GetTransaction(request)
    assert "keeps the data consistent" not in report.advice
    assert "older copy" in report.advice
