"""The KeyValueStore contract. Each check takes a function that makes an object for one store."""

import asyncio
import functools
import string
from collections.abc import Awaitable, Callable

from participant_sdk.state.bridge import Item, KeyValueStore
from participant_sdk.testing.contracts._expect import expect, require

Make = Callable[[], KeyValueStore]

KEY_VALUE_CHECKS: list[Callable[[Make], Awaitable[None]]] = []


def _check(body: Callable[[KeyValueStore, KeyValueStore], Awaitable[None]]) -> None:
    """The body gets two open objects, as two processes would have."""

    @functools.wraps(body)
    async def check(make: Make) -> None:
        store, other = make(), make()
        try:
            await store.open()
            await other.open()
            await body(store, other)
        finally:
            await store.close()
            await other.close()

    KEY_VALUE_CHECKS.append(check)


async def _put(store: KeyValueStore, key: str, value: bytes, version: object = None) -> object:
    written = await store.put(key, value, version)
    require(written is not None, "A put with the right version must return the new version.")
    return written


async def _keys(store: KeyValueStore, start: str, end: str, limit: int) -> list[str]:
    keys: list[str] = []
    while page := await store.scan(keys[-1] + "!" if keys else start, end, limit):
        require(len(page) <= limit, "A scan must give no more items than its limit.")
        require(page[0].key not in keys, "A scan must begin at its start.")
        keys += [item.key for item in page]
    return keys


@_check
async def a_new_key_value_store_is_empty(store: KeyValueStore, _: KeyValueStore) -> None:
    expect(await store.get("a"), None, "A key that was never written")
    expect(list(await store.scan("", "\x7f", 10)), [], "The items")


@_check
async def others_see_exactly_what_was_put(store: KeyValueStore, other: KeyValueStore) -> None:
    for key, value in {"a": b"\0", "A": b"1", "k" * 512: bytes(range(256)) * 256}.items():
        item = Item(key, value, await _put(store, key, value))
        expect(await other.get(key), item, "The item")
        expect(list(await other.scan(key, key + "!", 5)), [item], "The scanned item")


@_check
async def a_put_needs_the_current_version(store: KeyValueStore, other: KeyValueStore) -> None:
    first = await _put(store, "a", b"1")
    expect(await other.put("a", b"2", None), None, "Creating a key that exists")
    second = await _put(other, "a", b"3", first)
    expect(await store.put("a", b"4", first), None, "A put with an old version")
    expect(await store.put("b", b"5", second), None, "A put with a version, of a missing key")
    expect(list(await store.scan("a", "c", 5)), [Item("a", b"3", second)], "The items")


@_check
async def a_delete_needs_the_current_version(store: KeyValueStore, other: KeyValueStore) -> None:
    first = await _put(store, "a", b"1")
    second = await _put(store, "a", b"2", first)
    expect(await other.delete("a", first), False, "A delete with an old version")
    expect(await other.delete("a", second), True, "A delete with the current version")
    expect(await store.delete("a", second), False, "A delete of a missing key")
    expect(await store.put("a", b"3", second), None, "A put with the version of a deleted key")
    expect(await store.get("a"), None, "A deleted key")
    expect(list(await store.scan("", "z", 5)), [], "The items")


@_check
async def versions_do_not_start_again_after_a_delete(
    store: KeyValueStore, other: KeyValueStore
) -> None:
    first = await _put(store, "a", b"1")
    await store.delete("a", first)
    await _put(other, "a", b"2")
    expect(await store.put("a", b"3", first), None, "A put with a version from before a delete")


@_check
async def one_of_many_racing_puts_wins(store: KeyValueStore, other: KeyValueStore) -> None:
    version = None
    for turn in range(3):
        puts = [(store, other)[n % 2].put("a", b"%d %d" % (turn, n), version) for n in range(32)]
        won = {n: new for n, new in enumerate(await asyncio.gather(*puts)) if new is not None}
        expect(len(won), 1, "The number of puts that wrote over one version")
        [(winner, version)] = won.items()
        expect(await store.get("a"), Item("a", b"%d %d" % (turn, winner), version), "The item")


@_check
async def scans_are_in_ascii_order(store: KeyValueStore, other: KeyValueStore) -> None:
    keys = sorted(f"k{mark}{end}" for mark in "-.09=AZ_az~" for end in ("", "0"))
    keys += [f"m{letter}" for letter in string.ascii_lowercase]
    for key in reversed(keys):
        await _put(store, key, b"1")
    for limit in (1, 7, 1000):
        expect(await _keys(other, "", "\x7f", limit), keys, f"All keys, {limit} at a time")
    expect(await _keys(other, keys[3], keys[9], 4), keys[3:9], "The keys of a range")


@_check
async def a_key_value_store_opens_again_after_close(store: KeyValueStore, _: KeyValueStore) -> None:
    version = await _put(store, "a", b"1")
    await store.close()
    await store.close()
    await store.open()
    expect(await store.get("a"), Item("a", b"1", version), "The item")
