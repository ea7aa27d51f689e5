import asyncio
import contextlib
import sqlite3


async def test_a_finished_saga_of_two_steps_takes_under_a_kilobyte_of_the_log(world, desk, client):
    async def run(number):
        steps = [desk.step("a"), desk.step("b")]
        await (await client.start_saga(steps, operation_id=f"order-{number}")).result()

    async def size_bytes():
        await world.stop_daemon()
        with contextlib.closing(sqlite3.connect(world.folder / "log" / "log.sqlite")) as log:
            # The commit records of its steps go after an hour, and the saga after a day.
            log.executescript("delete from decisions; vacuum")
        size = (world.folder / "log" / "log.sqlite").stat().st_size
        await world.start_daemon()
        return size

    before = await size_bytes()
    await asyncio.gather(*map(run, range(200)))
    assert (await size_bytes() - before) / 200 < 950
