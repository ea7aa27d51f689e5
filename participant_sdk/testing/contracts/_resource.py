"""The Resource contract. It allows both locking reads and snapshot reads."""

import asyncio
import contextlib
from functools import partial
from typing import Any

from participant_sdk.testing.contracts._bench import LOG, Bench, Check, add_check, soon, until
from participant_sdk.testing.contracts._expect import expect, require

RESOURCE_CHECKS: list[Check] = []
_check = partial(add_check, RESOURCE_CHECKS)

# Work that a lock should hold back gets this long to slip through.
_CHANCE_S = 0.1


async def _gets_through(work: asyncio.Task[Any]) -> bool:
    await asyncio.wait([work], timeout=_CHANCE_S)
    return work.done() and work.exception() is None


async def _is_rolled_back(bench: Bench, transaction_id: str) -> bool:
    """A rollback need not work the first time: a participant repeats it after a scan."""
    await bench.rollback(transaction_id)
    return transaction_id not in (await bench.scan()).prepared


@_check
async def a_new_store_holds_nothing(bench: Bench) -> None:
    expect(list(bench.first_scan.prepared), [], "The prepared branches")
    expect(list(bench.first_scan.applied), [], "The applied branches")
    expect(bench.first_scan.log.log_id, "", "The log id before bind()")
    expect(await bench.committed("a"), 0, "A key that was never written")


@_check
async def identity_and_log_survive_a_restart(bench: Bench) -> None:
    store_id = bench.first_scan.store_id
    require(store_id, "A store needs an id.")
    inventory = await bench.restart()
    expect(inventory.store_id, store_id, "The store id")
    expect(inventory.log, LOG, "The mark given to bind()")


@_check
async def a_branch_reads_its_own_writes(bench: Bench) -> None:
    branch = bench.begin()
    for value in (1, 2):
        await bench.write(branch, "a", value)
        expect(await bench.read(branch, "a"), value, "The branch's own write")


@_check
async def a_commit_applies_every_write_durably(bench: Bench) -> None:
    branches = await bench.prepared(a=1, b=2), await bench.prepared(c=3)
    expect(await bench.commit(*branches), [True, True], "commit()")
    for _ in range(2):
        expect([await bench.committed(key) for key in "abc"], [1, 2, 3], "The values")
        expect(list((await bench.scan()).prepared), [], "The prepared branches")
        await bench.restart()


@_check
async def a_branch_that_changed_nothing_stores_nothing(bench: Bench) -> None:
    idle, reader = bench.begin(), bench.begin()
    await bench.read(reader, "a")
    for branch in (idle, reader):
        expect(await bench.prepare(branch), False, "prepare() of a branch that did not write")
    expect(list((await bench.scan()).prepared), [], "The prepared branches")
    for branch in (idle, reader):
        await bench.rollback(branch)
    await soon(bench.write(bench.begin(), "a", 1), "rollback() must free a reader's locks.")


@_check
async def read_only_work_cannot_write(bench: Bench) -> None:
    branch = bench.begin()
    expect(await bench.read(branch, "a", read_only=True), 0, "A read in read-only work")
    writing = bench.write(branch, "a", 1, read_only=True)
    await asyncio.wait([writing])
    require(writing.exception(), "A write in read-only work must raise.")


@_check
async def a_rollback_undoes_a_branch_prepared_or_not(bench: Bench) -> None:
    active, prepared = bench.begin(), await bench.prepared(b=2)
    await bench.write(active, "a", 1)
    await bench.rollback(active)
    await until(lambda: _is_rolled_back(bench, prepared), "rollback() left a branch prepared.")
    expect([await bench.committed(key) for key in "ab"], [0, 0], "The values")
    expect(await bench.commit(prepared), [False], "commit() of a branch that was rolled back")
    await soon(bench.write(bench.begin(), "b", 3), "rollback() must free the locks.")


@_check
async def unprepared_work_does_not_survive_a_restart(bench: Bench) -> None:
    await bench.write(bench.begin(), "a", 1)
    expect(list((await bench.restart()).prepared), [], "The prepared branches")
    expect(await bench.committed("a"), 0, "An unprepared write")


@_check
async def prepared_branches_survive_a_restart_and_go_either_way(bench: Bench) -> None:
    winner, loser = await bench.prepared(a=1), await bench.prepared(b=2)
    expect(set((await bench.scan()).prepared), {winner, loser}, "The prepared branches")
    for same_object in (True, False):
        inventory = await bench.restart(same_object=same_object)
        expect(set(inventory.prepared), {winner, loser}, "The prepared branches after a restart")
    expect(await bench.commit(winner), [True], "commit() after a restart")
    await until(lambda: _is_rolled_back(bench, loser), "rollback() left a branch prepared.")
    expect([await bench.committed(key) for key in "ab"], [1, 0], "The values")


@_check
async def an_undecided_write_is_seen_by_nobody(bench: Bench) -> None:
    await bench.write(bench.begin(), "a", 1)
    await bench.prepared(b=2)
    for key in "ab":
        if await _gets_through(reading := bench.read(bench.begin(), key)):
            expect(reading.result(), 0, "Another branch's undecided write")


@_check
async def a_prepared_branch_keeps_its_locks_through_a_restart(bench: Bench) -> None:
    holder = await bench.prepared(a=1)
    await bench.restart()
    rival = bench.begin()
    writing = bench.write(rival, "a", 2)
    # An optimistic resource may take the write, but then must not vote yes.
    if await _gets_through(writing):
        voting = asyncio.create_task(bench.prepare(rival))
        passed = await _gets_through(voting)
        voting.cancel()
        require(not passed, "Two branches that wrote one key were prepared at once.")
    expect(await bench.commit(holder), [True], "commit()")
    with contextlib.suppress(Exception):
        await soon(writing, "")
    require(writing.done(), "commit() must free the locks.")
    await bench.rollback(rival)
    expect(await bench.committed("a"), 1, "The value")


@_check
async def a_rollback_wakes_work_that_waits_in_the_branch(bench: Bench) -> None:
    holder, waiter = await bench.prepared(a=1), bench.begin()
    await _gets_through(writing := bench.write(waiter, "a", 2))
    await soon(asyncio.create_task(bench.rollback(waiter)), "rollback() must not wait for a lock.")
    with contextlib.suppress(Exception, asyncio.CancelledError):
        await soon(writing, "")
    require(writing.done(), "rollback() must wake the work that waits in its branch.")
    await bench.commit(holder)
    expect(await bench.committed("a"), 1, "The value")


@_check
async def a_repeated_commit_is_acknowledged_and_not_applied_again(bench: Bench) -> None:
    first = await bench.prepared(a=1)
    await bench.commit(first)
    await bench.commit(await bench.prepared(a=2))
    for _ in range(2):
        require(first in (await bench.scan()).applied, "scan() must list an applied branch.")
        expect(await bench.commit(first), [True], "A repeated commit()")
        expect(await bench.committed("a"), 2, "The later transaction's value")
        await bench.restart()


@_check
async def an_unknown_branch_is_never_reported_as_applied(bench: Bench) -> None:
    known, unknown = await bench.prepared(a=1), bench.begin()
    expect(await bench.commit(unknown, known), [False, True], "commit()")
    await bench.rollback(unknown)
    await bench.resource.forget([unknown])
    expect(await bench.commit(unknown), [False], "A repeated commit() of an unknown branch")
    expect(list((await bench.scan()).applied), [known], "The applied branches")


@_check
async def a_late_rollback_leaves_a_commit_alone(bench: Bench) -> None:
    branch = await bench.prepared(a=1)
    await bench.commit(branch)
    await bench.rollback(branch)
    expect(await bench.committed("a"), 1, "The value")
    expect(await bench.commit(branch), [True], "A repeated commit()")


@_check
async def forget_drops_the_evidence_and_keeps_the_data(bench: Bench) -> None:
    forgotten, kept = await bench.prepared(a=1), await bench.prepared(b=2)
    await bench.commit(forgotten, kept)
    await bench.resource.forget([forgotten])

    async def is_dropped() -> bool:
        return list((await bench.scan()).applied) == [kept]

    await until(is_dropped, "forget() must drop the evidence that it names, and no other.")
    expect(await bench.committed("a"), 1, "The value")


@_check
async def the_position_never_goes_back(bench: Bench) -> None:
    positions = [bench.resource.position]
    branch = await bench.prepared(a=1)
    positions.append(bench.resource.position)
    await bench.commit(branch)
    positions.append(bench.resource.position)
    await bench.restart()
    positions.append(bench.resource.position)
    expect(positions, sorted(positions), "The positions over time")
