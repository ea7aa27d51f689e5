"""The StateStorage contract. Each check takes a function that makes an object for one store."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable

from participant_sdk._base.errors import ResourceUnusable
from participant_sdk.resource import LogMark
from participant_sdk.state.storage import Changes, StateStorage, Stored
from participant_sdk.testing.contracts._expect import expect, require

Make = Callable[[], StateStorage]
Check = Callable[[Make], Awaitable[None]]

STORAGE_CHECKS: list[Check] = []

_FIRST_ID, _OTHER_ID = "1" * 16, "2" * 16
_A, _B, _C = (f"{'e' * 16}-{'0' * 12}-{digit * 20}" for digit in "abc")
_AWKWARD = ["s/a", "s/A", "s/a ", "s/'; --", 's/"\\', "s/%_", "s/1", "s/01", "s/\xe9", "s/e\u0301"]
# UTF-16 would sort these two the other way round.
_AWKWARD += ["s/\uffee", "s/\U0001f600"]


class _Store:
    def __init__(self, make: Make) -> None:
        self.make = make
        self.storage = make()
        self.stored: Stored
        self.position = 0

    async def open(self, new_store_id: str) -> Stored:
        self.stored = await self.storage.open(new_store_id)
        self.position = self.stored.position
        return self.stored

    async def write(self, changes: Changes) -> None:
        changes.position = self.position = self.position + 1
        await self.storage.write(changes)

    async def restart(self) -> Stored:
        await self.storage.close()
        self.storage = self.make()
        return await self.open(_OTHER_ID)

    async def read(self, *keys: str) -> dict[str, str]:
        return dict(await self.storage.read(keys))


def _check(body: Callable[[_Store], Awaitable[None]]) -> None:
    @functools.wraps(body)
    async def check(make: Make) -> None:
        store = _Store(make)
        try:
            await store.open(_FIRST_ID)
            await body(store)
        finally:
            await store.storage.close()

    STORAGE_CHECKS.append(check)


@_check
async def a_new_store_is_empty(store: _Store) -> None:
    expect(dict(store.stored.branches), {}, "The branches")
    expect(store.stored.log, LogMark(), "The log mark")
    expect(await store.read("s/a"), {}, "A key that was never written")
    expect(await store.read(), {}, "A read of no keys")
    expect(list(await store.storage.keys("", 10)), [], "The keys")


@_check
async def a_store_keeps_its_first_identity(store: _Store) -> None:
    expect(store.stored.store_id, _FIRST_ID, "The id of a new store")
    expect((await store.restart()).store_id, _FIRST_ID, "The id after a restart")


@_check
async def every_part_of_a_write_survives_a_restart(store: _Store) -> None:
    log = LogMark("3" * 16, "4" * 16, 1 << 40)
    store.position = 1 << 40
    await store.write(Changes(log=log, branches={_A: "record", _B: None}, values={"s/a": "1"}))
    written = store.position
    stored = await store.restart()
    require(stored.position == written, "Opening must leave the position as it was written.")
    expect(stored.log, log, "The log mark")
    expect(dict(stored.branches), {_A: "record", _B: None}, "The branches")
    expect(await store.read("s/a", "s/b"), {"s/a": "1"}, "The values")


@_check
async def values_are_replaced_and_deleted(store: _Store) -> None:
    await store.write(Changes(values={"s/a": "1", "s/b": "2", "s/c": "3"}))
    await store.write(Changes(values={"s/a": "4", "s/b": None, "s/never": None}))
    for _ in range(2):
        expect(await store.read("s/a", "s/b", "s/c"), {"s/a": "4", "s/c": "3"}, "The values")
        expect(list(await store.storage.keys("", 10)), ["s/a", "s/c"], "The keys")
        await store.restart()


@_check
async def writes_with_an_unchanged_position_all_land(store: _Store) -> None:
    for value in "121":
        await store.storage.write(Changes(position=7, values={"s/a": value}))
        expect((await store.restart()).position, 7, "The position")
        expect(await store.read("s/a"), {"s/a": value}, "The value")


@_check
async def branches_are_set_and_then_ended(store: _Store) -> None:
    await store.write(Changes(branches={_A: "a", _B: "b"}))
    await store.write(Changes(branches={_A: None, _C: "c"}, ended=[_B, _C]))
    await store.write(Changes(ended=[_B]))
    expect(dict((await store.restart()).branches), {_A: None}, "The branches")


@_check
async def text_comes_back_exactly(store: _Store) -> None:
    texts = ['{"b": 1,  "a": 1.10}', "null", "1e400", '"\\u0000"', "not json ' \U0001f600\n"]
    values = {key: f"{texts[n % len(texts)]}" + " " * n for n, key in enumerate(_AWKWARD)}
    values["s/" + "k" * 512] = "v" * (1 << 20)
    await store.write(Changes(values=dict(values), branches={_A: texts[0], _B: "null"}))
    expect(dict((await store.restart()).branches), {_A: texts[0], _B: "null"}, "The records")
    for key, value in values.items():
        expect(await store.read(key), {key: value}, "The value")


@_check
async def keys_are_paged_in_the_order_of_their_bytes(store: _Store) -> None:
    await store.write(Changes(values=dict.fromkeys(_AWKWARD, "1")))
    ordered = sorted(_AWKWARD, key=str.encode)
    expect(list(await store.storage.keys("", 100)), ordered, "All keys")
    for n, key in enumerate(ordered):
        expect(list(await store.storage.keys(key, 2)), ordered[n : n + 2], f"From {key!r}")
        after = await store.storage.keys(key + "\x01", 2)
        expect(list(after), ordered[n + 1 : n + 3], f"After {key!r}")


@_check
async def reads_beside_a_write_see_all_of_it_or_none(store: _Store) -> None:
    keys = [f"s/{n}" for n in range(2000)]
    for version in "123":
        writing = asyncio.create_task(store.write(Changes(values=dict.fromkeys(keys, version))))
        try:
            await asyncio.sleep(0)
            seen = await store.read(keys[0], keys[-1])
            expect(seen.get(keys[0]), seen.get(keys[-1]), "Two keys of one write")
        finally:
            await writing
    expect(await store.read(*keys[:256]), dict.fromkeys(keys[:256], "3"), "The values")


@_check
async def a_second_owner_is_refused_or_fences_the_first(store: _Store) -> None:
    first, second = store.storage, store.make()
    try:
        try:
            await second.open(_OTHER_ID)
        except ResourceUnusable:
            await second.close()
            await store.write(Changes(values={"s/a": "1"}))
            expected = {"s/a": "1"}
        else:
            expected = {}
            calls: dict[str, Callable[[], Awaitable[object]]] = {
                "write": lambda: store.write(Changes(values={"s/a": "1"})),
                "read": lambda: first.read(["s/a"]),
                "read of no keys": lambda: first.read([]),
                "keys": lambda: first.keys("", 1),
            }
            for name, call in calls.items():
                with contextlib.suppress(ResourceUnusable):
                    await call()
                    raise AssertionError(f"A replaced owner's {name} must raise ResourceUnusable.")
    finally:
        await second.close()
    await store.restart()
    expect(await store.read("s/a"), expected, "What the rightful owner wrote")


@_check
async def the_same_object_opens_again_after_close(store: _Store) -> None:
    await store.write(Changes(values={"s/a": "1"}))
    await store.storage.close()
    await store.storage.close()
    await store.make().close()
    await store.open(_OTHER_ID)
    await store.write(Changes(values={"s/b": "2"}))
    expect(await store.read("s/a", "s/b"), {"s/a": "1", "s/b": "2"}, "The values")
