import asyncio
import contextlib
import sqlite3


async def test_a_finished_saga_of_two_steps_takes_950_bytes_with_its_commits(world, desk, client):
    async def run(number):
        steps = [desk.step("a"), desk.step("b")]
        await (await client.start_saga(steps, operation_id=f"order-{number}")).result()

    async def size_bytes():
        await world.stop_daemon()
        with contextlib.closing(sqlite3.connect(world.folder / "log" / "log.sqlite")) as log:
            log.executescript("pragma incremental_vacuum; pragma wal_checkpoint(truncate)")
        size = (world.folder / "log" / "log.sqlite").stat().st_size
        await world.start_daemon()
        return size

    before = await size_bytes()
    for start in range(0, 400, 100):
        await asyncio.gather(*map(run, range(start, start + 100)))
    assert (await size_bytes() - before) / 400 <= 950
