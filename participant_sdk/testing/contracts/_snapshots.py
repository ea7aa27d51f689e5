"""What a Resource that takes snapshots must do besides."""

import asyncio
from functools import partial

from participant_sdk.testing.contracts._bench import Bench, Check, add_check, soon
from participant_sdk.testing.contracts._expect import expect, require

SNAPSHOT_CHECKS: list[Check] = []
_check = partial(add_check, SNAPSHOT_CHECKS)


async def _read(bench: Bench, snapshot: str, keys: str) -> list[int]:
    promise = "A snapshot must not wait for a lock."
    return [await soon(bench.read(snapshot, key, read_only=True), promise) for key in keys]


@_check
async def a_snapshot_shows_the_moment_at_which_it_was_taken(bench: Bench) -> None:
    snapshot = await bench.open_snapshot()
    await bench.commit(await bench.prepared(a=1))
    await bench.take_snapshot(snapshot)
    await bench.commit(await bench.prepared(a=2, b=2))
    expect(await _read(bench, snapshot, "ab"), [1, 0], "The values in the snapshot")


@_check
async def a_snapshot_neither_shows_nor_waits_for_a_prepared_branch(bench: Bench) -> None:
    prepared = await bench.prepared(a=1)
    await bench.take_snapshot(snapshot := await bench.open_snapshot())
    expect(await _read(bench, snapshot, "a"), [0], "A prepared write")
    await bench.commit(prepared)
    expect(await _read(bench, snapshot, "a"), [0], "A write that was applied afterwards")


@_check
async def a_snapshot_keeps_no_writer_waiting(bench: Bench) -> None:
    await bench.commit(await bench.prepared(a=1))
    await bench.take_snapshot(snapshot := await bench.open_snapshot())
    await _read(bench, snapshot, "a")
    writing = asyncio.create_task(bench.prepared(a=2))
    await bench.commit(await soon(writing, "A snapshot must take no lock."))
    expect(await _read(bench, snapshot, "a"), [1], "The value in the snapshot")


@_check
async def a_snapshot_cannot_write(bench: Bench) -> None:
    await bench.take_snapshot(snapshot := await bench.open_snapshot())
    writing = bench.write(snapshot, "a", 1, read_only=True)
    await asyncio.wait([writing])
    require(writing.exception(), "A write in a snapshot must raise.")


@_check
async def a_snapshot_ends_at_any_point_and_leaves_nothing(bench: Bench) -> None:
    await bench.rollback(await bench.open_snapshot())
    await bench.take_snapshot(snapshot := await bench.open_snapshot())
    await _read(bench, snapshot, "a")
    expect(await bench.prepare(snapshot), False, "prepare() of a snapshot")
    await bench.rollback(snapshot)
    expect(list((await bench.scan()).prepared), [], "The prepared branches")
    await bench.commit(await bench.prepared(a=1))
    expect(await bench.committed("a"), 1, "What a later transaction reads")
