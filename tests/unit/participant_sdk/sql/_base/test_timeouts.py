import asyncio

import pytest

from participant_sdk.sql._base.timeouts import Timeouts


async def hang(timeouts, delay_s):
    with timeouts.after(delay_s):
        await asyncio.Event().wait()


async def test_each_fires_at_its_own_time_whatever_the_order():
    timeouts = Timeouts()
    long, short, middle = (asyncio.create_task(hang(timeouts, s)) for s in (600, 0.01, 0.03))
    await asyncio.wait([short, middle])
    assert [type(task.exception()) for task in (short, middle)] == [TimeoutError] * 2
    assert not long.done()
    next(iter(timeouts.running)).end_soon()
    with pytest.raises(TimeoutError):
        await long


async def test_a_cancellation_stays_one_even_if_the_timeout_fires_too():
    timeouts = Timeouts()
    task = asyncio.create_task(hang(timeouts, 600))
    await asyncio.sleep(0)
    next(iter(timeouts.running)).fire()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and not timeouts.running
