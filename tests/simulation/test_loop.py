import asyncio
import gc
import time

import pytest

from participant_sdk.state.storage import Changes
from tests.simulation.disk import Disk, Fate
from tests.simulation.loop import Process
from tests.simulation.run import play, simulate
from tests.simulation.storage import SimulatedStorage, StoreData


def test_a_killed_process_runs_no_clean_up_while_the_run_lasts():
    async def script(world):
        events = []

        async def wait_for_ever():
            try:
                await asyncio.Event().wait()
            finally:
                events.append("cleaned up")

        process = Process(world.scheduler, "victim")
        process.spawn(wait_for_ever())
        process.call_later(2, events.append, "timer")
        await asyncio.sleep(1)
        process.kill()
        del process
        gc.collect(0)
        await asyncio.sleep(100)
        assert events == []

    play(script)


def test_a_frozen_process_runs_nothing_and_then_finds_that_time_has_passed():
    async def script(world):
        process, woke_s = Process(world.scheduler, "sleeper"), []
        process.call_later(1, lambda: woke_s.append(process.time()))
        process.freeze()
        await asyncio.sleep(60)
        assert woke_s == []
        process.thaw()
        await asyncio.sleep(1)
        assert woke_s == [pytest.approx(60, abs=0.01)]

    play(script)


def test_the_wall_clock_jumps_alone_and_only_inside_the_run():
    real_clock = time.time

    async def script(world):
        wall_s, loop_s = time.time(), asyncio.get_running_loop().time()
        world.wall_offset_s -= 100
        assert time.time() == pytest.approx(wall_s - 100, abs=0.01)
        assert asyncio.get_running_loop().time() == loop_s

    play(script)
    assert time.time is real_clock


def test_a_run_that_hangs_fails():
    assert simulate(0, lambda _: asyncio.Event().wait()).check == "everything resolves"


def test_an_exception_that_no_task_looks_at_fails_the_run():
    async def forgotten():
        raise ValueError("nobody looks")

    async def script(world):
        Process(world.scheduler, "careless").spawn(forgotten())
        await asyncio.sleep(1)

    assert "nobody looks" in simulate(0, script).explanation


def values_after(fault, seed):
    """What a store holds right after a write that met the fault, and what it holds later."""
    seen = []

    async def script(world):
        disk = Disk(world, "store", StoreData())
        storage, writer = SimulatedStorage(disk), Process(world.scheduler, "writer")
        ended = asyncio.Event()

        async def write():
            await storage.open("id")
            world.traps["store: write began"] = lambda *_: fault(disk, writer)
            with pytest.raises(OSError, match="simulated"):
                await storage.write(Changes(values={"k": "v"}))
            writer.kill()

        writer.on_death.append(lambda: (seen.append(bool(disk.data.values)), ended.set()))
        writer.spawn(write())
        await ended.wait()
        await asyncio.sleep(1)
        seen.append(bool(disk.data.values))

    play(script, seed)
    return tuple(seen)


@pytest.mark.parametrize(
    ("fate", "expected"),
    [(Fate.LOST, (False, False)), (Fate.LANDS, (True, True)), (Fate.LANDS_LATE, (False, True))],
)
def test_a_write_that_reports_an_error_meets_its_fate(fate, expected):
    assert values_after(lambda disk, _: setattr(disk, "next_write", fate), 0) == expected


def test_a_kill_may_lose_an_unsynced_write_or_let_it_land():
    def kill(disk, writer):
        writer.kill()
        disk.on_kill(writer)

    assert {values_after(kill, seed) for seed in range(20)} == {(False, False), (False, True)}


def test_a_coroutine_that_a_killed_process_never_started_raises_no_warning(recwarn):
    kept = []

    async def script(world):
        process = Process(world.scheduler, "victim")
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), process)
        process.kill()
        # As a cache or a traceback may keep it until after the run.
        kept.append(process)

    play(script)
    kept.clear()
    gc.collect()
    assert [str(w.message) for w in recwarn if "never awaited" in str(w.message)] == []
