"""One-shots on the hot key at "a", behind a leader whose branch at "slow" has yet to vote."""

import asyncio

import pytest
from click.testing import CliRunner

from coordinator.cli.resolve import resolve as resolve_command
from coordinator.core.transactions.transaction import Phase
from coordinator.log.sqlite import SqliteLog
from participant_sdk import AbortReason, Call, Command, TransactionAborted, TransactionOption
from participant_sdk.state import _chains
from tests.support.insides import Insides
from tests.support.waiting import until

PATIENT = {"lock_timeout": 3600, "lock_acquire_timeout": 3600}
ADD = Call("a", "add", {"amount": 1})


class Scene:
    def __init__(self, world, client, **store_settings):
        self.world, self.client = world, client
        self.leader_commits = asyncio.get_running_loop().create_future()
        self.told = []
        self.reading_may_end = asyncio.Event()
        self.a = a = world.counter("a", **PATIENT, **store_settings)
        self.slow = slow = world.counter("slow", **PATIENT)

        @slow.method(TransactionOption.JOIN)
        async def hold(then_add: bool = False) -> None:
            if not await asyncio.shield(self.leader_commits):
                raise ValueError("the leader fails")
            if then_add:
                await slow.numbers["k"].update(lambda number: setattr(number, "value", 1))

        @slow.method(TransactionOption.SUPPRESS)
        async def tell(value: int) -> None:
            self.told.append(value)

        @a.method(TransactionOption.JOIN)
        async def at_most(limit: int, for_now: bool = False) -> None:
            if (value := (await a.numbers["k"].read()).value) > limit:
                if for_now:
                    reason = AbortReason.APPLICATION_ERROR
                    raise TransactionAborted(reason, f"it has {value}", retryable=True)
                raise ValueError(f"it has {value}")

        @a.method(TransactionOption.JOIN)
        async def get_slowly() -> int:
            value = (await a.numbers["k"].read()).value
            await self.reading_may_end.wait()
            return value

        @a.method(TransactionOption.JOIN)
        async def report(how: str) -> None:
            value = (await a.numbers["k"].read()).value
            if how == "call":
                await a.client.call("slow", "tell", value=value)
            else:
                async with a.client.transaction(option=TransactionOption[how]):
                    self.told.append(value)

        @a.method(TransactionOption.JOIN, external=True)
        async def charge() -> None:
            self.told.append((await a.numbers["k"].read()).value)

    @property
    def open(self):
        return self.world.core.transactions.open.values()

    def predecessors(self, transaction):
        return self.world.core.transactions.early_release.of(transaction).predecessors

    async def lead(self, call=None, **hold):
        calls = [call or Call("a", "add", {"amount": 100}), Call("slow", "hold", hold)]
        self.leader = self.send(*calls)
        await until(lambda: any(t.branches and t.branches["a"].ballot for t in self.open))

    def send(self, *calls, attempts=1):
        return asyncio.create_task(self.client.transact(calls, attempts=attempts))

    async def following(self, count):
        await until(lambda: sum(bool(self.predecessors(t)) for t in self.open) == count)

    async def waiting(self):
        await until(lambda: self.world.core.deadlocks.reports)

    async def end_leader(self, commits):
        self.leader_commits.set_result(commits)
        [ending] = await asyncio.gather(self.leader, return_exceptions=True)
        assert isinstance(ending, list) == commits


@pytest.fixture
async def start(world):
    async def start(**store_settings):
        await world.start_daemon(transaction_timeout_s=3600, prepare_timeout_s=3600)
        scene = Scene(world, await world.client(), **store_settings)
        await world.start(scene.a, scene.slow)
        return scene

    return start


@pytest.fixture
async def scene(start):
    return await start()


async def abort_of(task):
    with pytest.raises(TransactionAborted) as caught:
        await task
    return caught.value


async def test_followers_do_their_work_early_and_are_decided_after_their_leader(scene):
    await scene.lead()
    followers = [scene.send(ADD) for _ in range(20)] + [scene.send(Call("a", "get"))]
    await scene.following(21)
    assert not any(follower.done() for follower in followers)
    await scene.end_leader(True)
    assert await asyncio.gather(*followers) == [[n] for n in (*range(101, 121), 120)]


async def test_without_early_release_they_wait_for_the_lock(start):
    scene = await start(early_release=False)
    await scene.lead()
    follower = scene.send(ADD)
    await scene.waiting()
    await scene.end_leader(False)
    assert await follower == [1]


async def test_an_abort_cascades_to_those_who_used_its_writes_and_they_are_retried(scene):
    await scene.lead()
    once, reader = scene.send(ADD), scene.send(Call("a", "get"))
    retried = scene.send(ADD, attempts=None)
    await scene.following(3)
    await scene.end_leader(False)
    for error in (await abort_of(once), await abort_of(reader)):
        assert (error.reason, error.retryable) == (AbortReason.CASCADE, True)
    assert await retried == [1]


async def test_a_writer_waits_for_the_reader_it_passed_and_survives_its_abort(scene):
    await scene.lead(Call("a", "get"))
    writer = scene.send(ADD)
    await scene.following(1)
    await scene.end_leader(False)
    assert await writer == [1]


@pytest.mark.parametrize("commits", [True, False])
async def test_an_error_that_rests_on_undecided_data_waits_for_it(scene, commits):
    await scene.lead()
    refused = scene.send(Call("a", "at_most", {"limit": 50}), Call("slow", "add", {"amount": 7}))
    await until(lambda: any(t.phase is Phase.FAILING for t in scene.open))
    # Its other branch is undone meanwhile.
    assert await scene.client.call("slow", "get") == 0
    assert not refused.done()
    await scene.end_leader(commits)
    error = await abort_of(refused)
    assert error.reason is (AbortReason.APPLICATION_ERROR if commits else AbortReason.CASCADE)
    assert ("it has 100" in str(error)) == commits


async def test_a_writer_that_waited_behind_many_readers_sees_the_undecided_write(
    scene, monkeypatch
):
    monkeypatch.setattr(_chains, "MAX_PREDECESSORS", 4)
    await scene.lead()
    readers = [scene.send(Call("a", "get_slowly")) for _ in range(3)]
    writer = scene.send(ADD)
    await scene.waiting()
    scene.reading_may_end.set()
    await scene.following(4)
    await scene.end_leader(True)
    assert await asyncio.gather(*readers, writer) == [[100], [100], [100], [101]]
    assert await scene.client.call("a", "get") == 101


async def test_a_retryable_error_waits_for_undecided_data_too(scene):
    await scene.lead()
    refused = scene.send(Call("a", "at_most", {"limit": 50, "for_now": True}))
    await until(lambda: refused.done() or any(t.phase is Phase.FAILING for t in scene.open))
    await scene.end_leader(False)
    assert (await abort_of(refused)).reason is AbortReason.CASCADE


async def test_a_follower_that_only_read_is_answered_once_its_leader_is_durable(world, scene):
    await scene.lead()
    reader = scene.send(Call("a", "get"))
    await scene.following(1)
    log, began, may_land = world.daemon.engine.epoch._log, asyncio.Event(), asyncio.Event()
    write = log.write

    async def write_late(batch):
        if batch.decisions:
            began.set()
            await may_land.wait()
        await write(batch)

    log.write = write_late
    scene.leader_commits.set_result(True)
    try:
        await began.wait()
        assert await scene.client.call("slow", "get") == 0
        assert not reader.done()
    finally:
        may_land.set()
    assert await reader == [100]
    await scene.leader


async def test_an_interactive_transaction_waits_for_the_decision_and_keeps_its_place(scene):
    async def read():
        async with scene.client.transaction():
            return await scene.client.call("a", "get")

    await scene.lead()
    early = scene.send(ADD)
    await scene.following(1)
    reading = asyncio.create_task(read())
    await scene.waiting()
    late = [scene.send(ADD) for _ in range(5)]
    await until(lambda: len(scene.a._host.branches.table) == 8)
    await scene.end_leader(True)
    assert await asyncio.gather(early, reading, *late) == [[101], 101] + [
        [n] for n in range(102, 107)
    ]


@pytest.mark.parametrize("how", ["call", "CREATE", "SUPPRESS", "external"])
async def test_undecided_data_never_leaves_its_transaction(scene, how):
    await scene.lead()
    call = Call("a", "charge") if how == "external" else Call("a", "report", {"how": how})
    follower = scene.send(call)
    await scene.waiting()
    await scene.end_leader(False)
    await follower
    assert scene.told == [0]


async def test_a_saga_step_that_a_cascade_aborts_is_run_again(scene):
    await scene.lead()
    saga = await scene.client.start_saga([Command("a", "add", {"amount": 1}, compensate=None)])
    await scene.following(1)
    await scene.end_leader(False)
    assert await saga.result() == [1]


async def test_a_cycle_through_a_follower_is_broken(scene):
    await scene.lead(then_add=True)
    follower = scene.send(ADD, Call("slow", "add", {"amount": 5}))
    await until(lambda: any(scene.predecessors(t) and not t.votes_missing for t in scene.open))
    await scene.end_leader(True)
    error = await abort_of(follower)
    assert error.reason is AbortReason.DEADLOCK
    assert "'numbers/k' at slow" in str(error)


async def test_a_cycle_that_a_vote_closes_is_broken(world, scene):
    may_go_on = asyncio.Event()
    prepare = scene.a.resource.prepare

    async def prepare_late(transaction_id):
        wrote = await prepare(transaction_id)
        await may_go_on.wait()
        return wrote

    await scene.lead(then_add=True)
    scene.a.resource.prepare = prepare_late
    follower = scene.send(ADD, Call("slow", "add", {"amount": 5}))
    await until(lambda: scene.slow.resource._open.prepared)
    scene.leader_commits.set_result(True)
    await scene.waiting()
    may_go_on.set()
    assert (await abort_of(follower)).reason is AbortReason.DEADLOCK
    await scene.leader


async def test_a_listing_has_no_undecided_keys_and_every_committed_one(scene):
    await scene.lead(Call("a", "add", {"amount": 1, "key": "new"}))
    follower = scene.send(Call("a", "add", {"amount": 1, "key": "new"}), ADD)
    await scene.following(1)
    assert await scene.a.numbers.keys() == []
    await scene.end_leader(True)
    await follower
    assert await scene.a.numbers.keys() == ["k", "new"]


async def lose_the_log(world, scene):
    """Returns the ids of a leader and its follower, both in doubt."""
    await scene.lead()
    sent = [scene.leader, scene.send(ADD)]
    await scene.following(1)
    transaction_ids = [t.id for t in scene.open]
    for task in sent:
        task.cancel()
    world.daemon.engine.epoch._end()
    await world.start_daemon(SqliteLog(world.folder / "empty log"), dev=True)
    await until(lambda: world.core.gauges().in_doubt == 2)
    return transaction_ids


async def test_a_follower_that_was_applied_shows_that_its_leader_committed(world, scene):
    leader_id, follower_id = await lose_the_log(world, scene)
    world.core.participants.records["a"].applied_unlogged[follower_id] = None
    arguments = [leader_id, "abort", "--yes", "--address", world.address]
    result = await asyncio.to_thread(CliRunner().invoke, resolve_command, arguments)
    assert result.exit_code == 1
    assert f"{follower_id} rests on its writes and was applied" in result.output


@pytest.mark.parametrize("commits", [True, False])
async def test_an_operator_cannot_commit_a_follower_without_its_leader(world, scene, commits):
    async def resolve(transaction_id, commit):
        done = asyncio.get_running_loop().create_future()
        epoch = world.daemon.engine.epoch
        epoch.step(Insides(epoch.core).operator.resolve, transaction_id, commit, done.set_result)
        return failure.message if (failure := await done) else ""

    leader_id, follower_id = await lose_the_log(world, scene)
    assert "Resolve that one first" in await resolve(follower_id, True)
    assert await resolve(leader_id, commits) == ""
    if not commits:
        assert "which has aborted" in await resolve(follower_id, True)
    assert await resolve(follower_id, commits) == ""
    assert await scene.client.call("a", "get") == (101 if commits else 0)
