import asyncio
import itertools
import re
from functools import partial
from random import Random

import pytest

from participant_sdk import ResourceUnusable, StateStore, TransactionAborted
from participant_sdk.state._journaled import requests
from participant_sdk.state.bridge import Item, KeyValueBridge
from participant_sdk.state.storage import Changes, Stored
from participant_sdk.testing.contracts import KEY_VALUE_CHECKS, STORAGE_CHECKS
from tests.support.key_values import MemoryKeyValues
from tests.support.paths import ROOT
from tests.support.waiting import until


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(requests, "PATIENCE_S", 0.05)


async def opened(data, kind=MemoryKeyValues):
    bridge = KeyValueBridge(kind(data))
    await bridge.open("id")
    return bridge


@pytest.mark.parametrize("check", STORAGE_CHECKS, ids=lambda check: check.__name__)
async def test_the_bridge_keeps_the_storage_contract(check):
    data = {}
    await check(lambda: KeyValueBridge(MemoryKeyValues(data)))


@pytest.mark.parametrize("check", KEY_VALUE_CHECKS, ids=lambda check: check.__name__)
async def test_a_right_store_passes_the_key_value_checks(check):
    data = {}
    await check(lambda: MemoryKeyValues(data))


async def test_the_manuals_store_passes_the_checks():
    page, names = (ROOT / "docs/use/storages.md").read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL)[1:]:
        exec(block, names)
    for check in KEY_VALUE_CHECKS:
        await names["test_my_store"](check)


class IgnoresVersions(MemoryKeyValues):
    async def put(self, key, value, version):
        return await super().put(key, value, self.data.get(key))


class DeletesAnyVersion(MemoryKeyValues):
    async def delete(self, key, version):
        return await super().delete(key, self.data.get(key, b""))


class ComparesAndThenWrites(MemoryKeyValues):
    async def put(self, key, value, version):
        if self.data.get(key) != version:
            return None
        await asyncio.sleep(0)
        self.data[key] = value
        return value


class IgnoresCase(MemoryKeyValues):
    async def scan(self, start, end, limit):
        return sorted(await super().scan(start, end, limit), key=lambda item: item.key.lower())


class CountsFromOne(MemoryKeyValues):
    def _item(self, key):
        return self.data.get(key)

    async def put(self, key, value, version):
        if getattr(self._item(key), "version", None) != version:
            return None
        self.data[key] = Item(key, value, (version or 0) + 1)
        return self.data[key].version

    async def delete(self, key, version):
        return getattr(self._item(key), "version", None) == version and bool(self.data.pop(key))


@pytest.mark.parametrize(
    "kind", [IgnoresVersions, DeletesAnyVersion, ComparesAndThenWrites, IgnoresCase, CountsFromOne]
)
async def test_a_wrong_store_fails_the_key_value_checks(kind):
    with pytest.raises(AssertionError):
        for check in KEY_VALUE_CHECKS:
            await check(partial(kind, {}))


@pytest.mark.parametrize("seed", range(3))
async def test_reads_and_listings_beside_random_writes_match_a_dictionary(seed):
    random, data, states = Random(seed), {}, [{}]
    # Around the length at which names are cut, and far beyond it.
    stems = ["", "s/", "k" * 399, "k" * 400, "é" * 66, "n" * 512 + "/" + "\U0001f600" * 127]
    keys = [stem + end for stem in stems for end in ("a", "b", " ", "~", "é", "aa")]
    bridge = await opened(data)
    for position in range(1, 60):
        values = {
            key: f"{position}é" * random.choice((0, 0, 1, 1, 2000, 20_000)) or None
            for key in random.sample(keys, random.randint(1, 9))
        }
        states.append({k: v for k, v in (states[-1] | values).items() if v is not None})
        start, limit = random.choice(keys) + random.choice(("", "\x01")), random.randint(1, 9)
        _, read, listed = await asyncio.gather(
            bridge.write(Changes(position, values=values)),
            bridge.read(keys),
            bridge.keys(start, limit),
        )
        assert read in states[-2:]
        assert listed in [sorted(key for key in s if key >= start)[:limit] for s in states[-2:]]
        if random.random() < 0.2:
            bridge = await opened(data)
            assert await bridge.read(keys) == states[-1]
    await bridge.write(Changes(60, values=dict.fromkeys(keys)))
    await opened(data)
    assert data.keys() == {"head", "meta"}


async def test_the_size_levels_off_while_keys_and_branches_come_and_go():
    data, sizes = {}, []
    bridge = await opened(data)
    for n in range(1500):
        values = {f"s/{n}": "v" * 200, f"s/{n - 100}": None}
        branches = {f"t{n}": "r" * (40_000 if n % 100 == 0 else 200), f"t{n - 5}": None}
        await bridge.write(Changes(n, branches=branches, ended=[f"t{n - 20}"], values=values))
        sizes.append(sum(len(key) + len(value) for key, value in data.items()))
    assert max(sizes[1000:]) < 1.05 * max(sizes[200:700])


async def test_a_small_write_is_one_request():
    class Counted(MemoryKeyValues):
        async def reading(self, action):
            calls.append("read")
            return action()

        async def writing(self, key, action):
            calls.append("write")
            return action()

    calls = []
    bridge = await opened({}, Counted)
    calls.clear()
    for n in range(1000):
        changes = Changes(n, branches={f"t{n}": "r"}, ended=[f"t{n - 3}"], values={"s/a": f"{n}"})
        await bridge.write(changes)
    assert calls == ["write"] * 1000


async def test_a_slow_newcomer_takes_over_from_an_owner_that_never_pauses():
    class Slow(MemoryKeyValues):
        async def writing(self, key, action):
            await asyncio.sleep(0.002)
            return action()

    async def serve():
        for n in itertools.count():
            await old.write(Changes(n))
            if n % 50 == 0:
                await old.read(())

    data = {}
    old = await opened(data)
    serving = asyncio.create_task(serve())
    new = await opened(data, Slow)
    with pytest.raises(ResourceUnusable, match="no longer belongs"):
        await serving
    assert await new.read(()) == {}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"user:1": b"ida"}, "holds other data"),
        ({"head": b"of department"}, "holds other data"),
        ({"head": b"txcoord state 2\n"}, "has format 2, and this release reads format 1"),
        ({"head": b"txcoord state 1\n?"}, "is damaged"),
    ],
)
async def test_what_is_not_ours_is_refused_and_left_alone(data, message):
    before = dict(data)
    with pytest.raises(ResourceUnusable, match=message):
        await opened(data)
    assert data == before


async def test_format_1_opens():
    data = {
        "head": b"txcoord state 1\n\x84\xa5owner\xa1o\xa8position\x05"
        b"\xa7journal\xc4\x10\x81\xa7v.s-2fb\xc4\x05\x92\xc4\x012\x00\xa5parts\x00",
        "meta": b"1:\x93\xa2id\x07\x93\xa1l\xa1e\x03",
        "v.s-2fa": b"1:\x93\xc4\x011\x00\xa0",
        "v.s-2fblank": b"0123456789abcdef",
        "b.t": b"1:\x93\xc4\x00\x01\xa0",
        "l.b.t": b"1:\x01",
        "p.57a59be77700ea068f153f3080e1debe5042833d4bf570ac826b82e4b1377b26.0": b"1:record",
    }
    bridge = KeyValueBridge(MemoryKeyValues(data))
    assert await bridge.open("other") == Stored("id", 7, ("l", "e", 3), {"t": "record"})
    assert await bridge.read(await bridge.keys("", 9)) == {"s/a": "1", "s/b": "2"}


async def test_a_server_that_goes_back_in_time_stops_its_owner():
    data = {}
    bridge = await opened(data)
    older = dict(data)
    await bridge.write(Changes(1, values={"s/a": "1"}))
    data.update(older)
    for call in (bridge.read(["s/a"]), bridge.write(Changes(2))):
        with pytest.raises(ResourceUnusable, match="went back to an older copy"):
            await call


class Breakable(MemoryKeyValues):
    is_down = False
    openings = 0

    async def open(self):
        self.openings += 1

    async def reading(self, action):
        if self.is_down:
            raise OSError("No route to kv://ida:secret@cache/0?sig=secret\nTrace: secret")
        return await super().reading(action)

    async def writing(self, key, action):
        return await self.reading(action)


async def test_an_unreachable_store_stops_a_start_with_one_line_and_no_secret(world, impatient):
    store = Breakable({})
    store.is_down = True
    with pytest.raises(ResourceUnusable) as caught:
        await world.start(world.counter("a", StateStore(KeyValueBridge(store))))
    assert str(caught.value) == (
        "The state store in Breakable cannot be used: No route to kv://cache/0"
    )


async def test_a_running_participant_outlasts_an_outage(world, client, impatient):
    store = Breakable({})
    await world.start(world.counter("a", StateStore(KeyValueBridge(store))))
    await client.call("a", "set", value=1)
    store.is_down = True
    with pytest.raises(TransactionAborted):
        async with client.transaction():
            await client.call("a", "set", value=2)
    await until(lambda: store.openings > 2)
    store.is_down = False
    await client.run(lambda: client.call("a", "add", amount=10))
    assert await client.call("a", "get") == 11


async def test_an_owner_that_was_cut_off_does_not_take_the_store_back(impatient):
    store = Breakable({})
    old = KeyValueBridge(store)
    await old.open("id")
    store.is_down = True
    with pytest.raises(requests.Unreachable):
        await old.write(Changes(1))
    await old.close()
    new = await opened(store.data)
    store.is_down = False
    with pytest.raises(ResourceUnusable, match="another has opened it"):
        await old.open("id")
    await new.write(Changes(1))


async def cut_off_while_reading():
    """The read is given up, and the server is back before the storage is closed."""
    store = Breakable({})
    bridge = KeyValueBridge(store)
    await bridge.open("id")
    store.is_down = True
    with pytest.raises(requests.Unreachable):
        await bridge.read(["s/a"])
    store.is_down = False
    return store, bridge


async def test_a_last_write_that_gets_through_does_not_make_an_outage_final(impatient):
    store, bridge = await cut_off_while_reading()
    await bridge.write(Changes(1))
    await bridge.close()
    store.is_down = True
    with pytest.raises(requests.Unreachable):
        await bridge.open("id")


async def test_a_last_write_that_is_fenced_does_not_let_an_old_owner_back(impatient):
    store, old = await cut_off_while_reading()
    new = await opened(store.data)
    for call in (old.write(Changes(1)), old.open("id")):
        with pytest.raises(ResourceUnusable, match="another has opened it"):
            await call
    await new.write(Changes(1))
    # It has been told, so this is a new start.
    assert (await old.open("id")).position == 1


async def test_a_store_that_throttles_some_requests_of_every_group_still_works(monkeypatch):
    class Throttling(MemoryKeyValues):
        async def reading(self, action):
            if next(numbers) % 20 == 0:
                raise OSError("Slow down.")
            return await super().reading(action)

        async def writing(self, key, action):
            return await self.reading(action)

    monkeypatch.setattr(requests, "PATIENCE_S", 2)
    data, numbers, values = {}, itertools.count(1), {f"s/{n}": "1" for n in range(32)}
    await (await opened(data)).write(Changes(1, values=values))
    bridge = await opened(data, Throttling)
    assert await bridge.read(list(values)) == values
