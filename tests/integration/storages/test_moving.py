"""`move_store` and `repartition`, also when they are cut short at any write."""

import contextlib
import dataclasses
import itertools
import shutil

import pytest

from participant_sdk import Partitions, ResourceUnusable, StateStore
from participant_sdk.resource import LogMark
from participant_sdk.state import moving
from participant_sdk.state._move_mark import check_usable, take_mark
from participant_sdk.state._redis.store import redis_storage
from participant_sdk.state._redis.url import parse
from participant_sdk.state.azure import AzureTableStorage
from participant_sdk.state.moving import move_store, repartition
from participant_sdk.state.storage import Changes, Stored
from tests.integration.operating.console import cli, die_prepared
from tests.support.waiting import until

BRANCH = f"{'e' * 16}-{'0' * 12}-{'a' * 20}"
VALUES = {f"accounts/{key}": f'"{key}"' for key in "abcdefg"}


async def test_a_store_goes_through_every_storage_with_its_prepared_branch(
    redis, postgres_schema, azure_table, world, client
):
    await world.start(world.counter("a"))
    await die_prepared(world, client, "b")
    places = [world.folder / "b", redis.url(), postgres_schema, world.folder / "back"]
    for source, target in itertools.pairwise(places):
        result = await cli(world, "move-store", "b", "--from", source, "--to", target)
        assert result.exit_code == 0, result.output
        with pytest.raises(ResourceUnusable, match="has moved to") as caught:
            await world.start(world.counter("b", StateStore(source)))
        assert redis.password not in str(caught.value)
    await move_store("b", places[-1], AzureTableStorage(azure_table, "b"))
    await world.start(world.counter("b", StateStore(AzureTableStorage(azure_table, "b"))))
    assert await client.call("b", "get") == 7


async def test_a_target_that_was_started_too_early_takes_the_identity(redis, world, client):
    participant = await world.start(world.counter("a"))
    await client.call("a", "set", value=7)
    await world.stop(participant)
    await world.stop(await world.start(world.counter("a", StateStore(redis.url())), attached=False))
    await move_store("a", world.folder / "a", redis.url())
    await world.start(world.counter("a", StateStore(redis.url())))
    assert await client.call("a", "get") == 7


async def test_an_older_copy_is_still_quarantined_after_a_move(world, client):
    await world.stop(await world.start(world.counter("a")))
    shutil.copytree(world.folder / "a", world.folder / "old")
    participant = await world.start(world.counter("a"))
    await client.call("a", "set", value=7)
    await world.stop(participant)
    await move_store("a", world.folder / "old", world.folder / "new")
    await world.start(world.counter("a", StateStore(world.folder / "new")), attached=False)
    assert "older copy" in (await cli(world, "participants")).output


async def test_mistakes_are_refused_and_change_nothing(redis, world, client):
    a, b = await world.start(world.counter("a"), world.counter("b"))
    await client.call("a", "set", value=7)

    async def complaint(source, target):
        result = await cli(world, "move-store", "a", "--from", source, "--to", target)
        assert (result.exit_code, len(result.output.splitlines())) == (1, 1)
        return result.output

    folder = world.folder / "a"
    assert "already in use" in await complaint(folder, redis.url())
    await world.stop(a)
    await world.stop(b)
    assert "not empty" in await complaint(folder, world.folder / "b")
    assert "already in use" in await complaint(folder, folder)
    assert "no state store" in await complaint(world.folder / "nowhere", redis.url())
    assert "never been used" in await complaint(redis.url(), folder)
    assert "A StateStore needs" in await complaint(folder, "mysql://db/bank")
    await move_store("a", folder, redis.url())
    assert "already moved" in await complaint(folder, world.folder / "second")
    await world.start(world.counter("a", StateStore(redis.url())), b)
    assert await client.call("a", "get") == 7


async def test_a_source_that_still_runs_on_a_server_is_stopped_first(redis, world, client):
    with pytest.raises(ResourceUnusable):
        async with world.counter("a", StateStore(redis.url())) as participant:
            await client.call("a", "set", value=7)
            await move_store("a", redis.url(), world.folder / "a")
            await participant.wait()
    await world.start(world.counter("a"))
    assert await client.call("a", "get") == 7


async def test_a_wrong_place_on_a_server_stops_nobody(redis, postgres_schema, world, client):
    other = await world.start(world.counter("a", StateStore(postgres_schema)))
    await client.call("a", "set", value=7)
    running = redis_storage(parse(redis.url()), "a")
    await running.open("running")
    await running.write(Changes(position=1))
    for source, target in itertools.product([redis.url(), postgres_schema], repeat=2):
        with pytest.raises(ResourceUnusable, match="not empty"):
            await move_store("a", source, target)
    await running.write(Changes(position=2))
    await running.close()
    await client.call("a", "set", value=8)
    assert other.is_attached


async def test_the_command_leaves_an_attached_participant_alone(redis, world, client):
    participant = await world.start(world.counter("a", StateStore(redis.url())))
    move = ("move-store", "a", "--from", redis.url(), "--to", world.folder / "a")
    assert "Stop it first" in (await cli(world, *move)).output
    await client.call("a", "set", value=7)
    await world.stop(participant)
    # The daemon's HTTP port stands for a coordinator that cannot be asked.
    move += ("--address", world.daemon.http_address)
    assert "Nothing was changed" in (await cli(world, *move, typed="n")).output
    assert "Copied" in (await cli(world, *move, "--yes")).output


async def test_finishing_a_move_leaves_a_target_that_serves_alone(redis):
    source = Memory(itertools.count(1, -1), VALUES)
    with pytest.raises(Killed):
        await move_store("a", source, redis.url())
    serving = redis_storage(parse(redis.url()), "a")
    await serving.open("")
    await move_store("a", source, redis.url())
    assert await serving.read(list(VALUES)) == VALUES
    await serving.close()


@pytest.mark.parametrize(
    ("folder", "complaint"),
    [("a", ""), ("old", 'an older copy of "a"'), ("b", 'does not know as "a"')],
)
async def test_a_repartition_of_the_wrong_store_is_quarantined(world, client, folder, complaint):
    for participant in await world.start(world.counter("a"), world.counter("b")):
        await world.stop(participant)
    shutil.copytree(world.folder / "a", world.folder / "old")
    participant = await world.start(world.counter("a"))
    await client.call("a", "set", value=7)
    await until(
        lambda: not participant.resource._open.prepared | participant.resource._open.applied
    )
    await world.stop(participant)

    def location(name):
        return world.folder / (folder if name == "a" else f"new/{name}")

    # Nor do further moves hide where the keys are from.
    await repartition("a", Partitions("a", 2), location)
    await repartition(Partitions("a", 2), Partitions("a", 1), location)
    await move_store("a/0-of-1", location("a/0-of-1"), world.folder / "last")
    assert (await cli(world, "participants", "retire", "a", "--yes")).exit_code == 0
    last = world.counter("a/0-of-1", StateStore(world.folder / "last"))
    await world.start(last, attached=not complaint)
    if complaint:
        assert complaint in (await cli(world, "participants")).output
    else:
        assert await client.call(last.name, "get") == 7


class Killed(Exception):
    pass


class Memory:
    """A storage. All of one test share a count of the writes that are left before the kill."""

    def __init__(self, fuse, values=(), branches=()):
        self._fuse = fuse
        self.values, self.stored = dict(values), None
        if values:
            self.stored = Stored(f"{id(self):016x}", 3, LogMark("log", "epoch", 9), dict(branches))

    async def open(self, new_store_id):
        self.stored = self.stored or Stored(new_store_id, 0, LogMark(), {})
        return self.stored

    async def write(self, changes):
        if next(self._fuse, None) == 0:
            raise Killed
        branches = self.stored.branches | changes.branches
        branches = {t: record for t, record in branches.items() if t not in changes.ended}
        self.stored = Stored(self.stored.store_id, changes.position, changes.log, branches)
        self.values = {k: v for k, v in (self.values | changes.values).items() if v is not None}

    async def read(self, keys):
        return {key: self.values[key] for key in keys}

    async def keys(self, start, limit):
        return sorted(key for key in self.values if key >= start)[:limit]

    async def close(self):
        pass

    def as_served(self):
        """What a participant would find, or None if it is refused or nothing is there."""
        with contextlib.suppress(ResourceUnusable):
            if self.stored and self.stored.position:
                stored, mark = take_mark(self.stored)
                check_usable(mark, "bank")
                return stored
        return None


@pytest.fixture
def fuses(monkeypatch):
    """Each pair of moments for two kills in a row."""
    monkeypatch.setattr(moving, "_PAGE_KEYS", 3)
    monkeypatch.setattr(moving, "_BATCH_BYTES", 3 * moving._KEY_BYTES)
    pairs = itertools.product(range(25), repeat=2)
    return (itertools.chain(range(a, -1, -1), range(b, -1, -1)) for a, b in pairs)


async def finish(move, sources, targets, meanwhile):
    while True:
        try:
            return await move()
        except Killed:
            serving = [source for source in sources if source.as_served()]
            assert not (serving and any(target.as_served() for target in targets))
            for source in serving:
                meanwhile(source)


async def test_a_move_that_is_killed_at_any_write_leaves_one_store_and_can_be_finished(fuses):
    for fuse in fuses:
        source, target = Memory(fuse, VALUES, {BRANCH: "record"}), Memory(fuse)
        expected = source.stored

        def serve(source):
            nonlocal expected
            source.values.pop(min(source.values))
            expected = source.stored = dataclasses.replace(expected, position=4, branches={})

        await finish(lambda s=source, t=target: move_store("bank", s, t), [source], [target], serve)
        assert (target.as_served(), target.values) == (expected, source.values)
        assert source.as_served() is None


async def test_large_values_are_copied_a_few_at_a_time():
    source = Memory(iter(()), dict.fromkeys(map(str, range(100)), "x" * (1 << 20)))
    target, sizes = Memory(iter(())), []
    write = target.write
    target.write = lambda changes: sizes.append(len(changes.values)) or write(changes)
    await move_store("bank", source, target)
    assert max(sizes) <= 4 and target.values == source.values


OLD, NEW = Partitions("bank", 2), Partitions("bank", 3)


def share(partitions, name, values=VALUES):
    return {k: v for k, v in values.items() if partitions.of(k.partition("/")[2]) == name}


async def test_a_repartition_that_is_killed_at_any_write_can_be_finished(fuses):
    for fuse in fuses:
        old = {name: Memory(fuse, share(OLD, name)) for name in OLD.names}
        new = {name: Memory(fuse) for name in NEW.names}
        await finish(
            lambda stores=old | new: repartition(OLD, NEW, stores.get),
            old.values(),
            new.values(),
            lambda source: source.values and source.values.popitem(),
        )
        values = {key: value for store in old.values() for key, value in store.values.items()}
        for name, store in new.items():
            assert store.as_served() and store.values == share(NEW, name, values)
        assert not any(store.as_served() for store in old.values())


async def test_a_repartition_refuses_keys_that_it_cannot_place_and_unfinished_commits():
    stores = {name: Memory(iter(()), share(OLD, name)) for name in (*OLD.names, *NEW.names)}
    with pytest.raises(ResourceUnusable, match="Pass key="):
        await repartition(OLD, NEW, stores.get, key=lambda state, key: "a")
    first = stores[OLD.names[0]]
    # One that is prepared, and one that is applied, which the coordinator may not have heard.
    for record in ("record", None):
        await first.write(Changes(position=4, branches={BRANCH: record}))
        with pytest.raises(ResourceUnusable, match="has unfinished commits"):
            await repartition(OLD, NEW, stores.get)
    assert all(stores[name].as_served() for name in OLD.names)
