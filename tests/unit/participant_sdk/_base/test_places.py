import asyncio
from random import Random

import pytest

from participant_sdk import Overloaded
from participant_sdk._base.pacing import Pacing
from participant_sdk._base.places import Places, position


@pytest.mark.parametrize("seed", range(10))
async def test_three_pools_taken_in_any_order_never_deadlock(seed):
    random, pools = Random(seed), [Places(4) for _ in range(3)]

    async def work(turn, order):
        held = []
        for rank, pool in enumerate(order):
            held.append((pool, await pool.take(position(turn, rank), rank)))
            assert pool.taken <= 4
            for _ in range(random.randrange(3)):
                await asyncio.sleep(0)
        for pool, rank in held:
            pool.leave(rank)

    for first in range(3):
        await work(0, pools[first:] + pools[:first])
    crowd = [asyncio.create_task(work(turn, random.sample(pools, 3))) for turn in range(100)]
    await asyncio.wait_for(asyncio.gather(*crowd), 10)
    assert [(pool.taken, pool.waiting) for pool in pools] == [(0, 0)] * 3


async def test_the_kept_place_can_be_lent():
    places = Places(2)
    places.leave(await places.take(0, 1))
    await places.take(0)
    second = asyncio.create_task(places.take(1))
    await asyncio.sleep(0)
    assert places.waiting == 1
    places.lend(True)
    await second
    assert places.taken == 2


def test_new_work_that_has_waited_long_goes_first():
    assert position(5, 1) < position(4, 0) < position(2_000_000, 1)


@pytest.mark.parametrize("was_granted", [False, True])
async def test_a_cancelled_waiter_passes_its_place_on(was_granted):
    places = Places(1)
    await places.take(0)
    first, second = (asyncio.create_task(places.take(order)) for order in (1, 2))
    await asyncio.sleep(0)
    for step in (first.cancel, places.leave)[:: -1 if was_granted else 1]:
        step()
    await second
    assert (first.cancelled(), places.taken, places.waiting) == (True, 1, 0)


@pytest.fixture
def narrow():
    pacing = Pacing()
    for _ in range(10):
        pacing.note_deadlock("kind")
    return pacing


def enter(pacing, wait_s=30):
    now_s = asyncio.get_running_loop().time()
    return pacing.enter("kind", now_s, now_s + wait_s)


async def test_a_window_goes_once_its_deadlocks_have_stopped(narrow):
    for _ in range(10_000):
        narrow.leave("kind", await enter(narrow))
    assert not narrow.windows


async def test_a_crowd_after_a_quiet_spell_is_paced_until_it_has_run_without_deadlocks(narrow):
    for _ in range(1_000):
        narrow.leave("kind", await enter(narrow))
    crowd = [asyncio.create_task(enter(narrow)) for _ in range(300)]
    await asyncio.sleep(0)
    assert 30 < sum(task.done() for task in crowd) < 40
    for task in crowd:
        narrow.leave("kind", await task)
    assert not narrow.windows


async def test_one_that_is_stuck_inside_a_window_does_not_keep_the_rest_out(narrow):
    window = await enter(narrow)
    await enter(narrow)
    assert window.places.taken == 2


async def test_the_wait_for_a_window_is_bounded(narrow):
    await enter(narrow)
    with pytest.raises(Overloaded, match="keep deadlocking"):
        await enter(narrow, wait_s=0)
