from functools import partial

from coordinator.core.base.clock import Clock
from coordinator.core.sagas.timers import Timers


def test_only_the_latest_timer_of_each_key_fires_and_only_when_due():
    clock, fired = Clock(0.0, 0), []
    timers = Timers(clock)
    for key, delay_s in (("a", 1), ("b", 3), ("c", 2), ("d", 1), ("a", 9)):
        timers.set(key, delay_s, partial(fired.append, key))
    timers.cancel("d")
    clock.now_s, clock.wake_s = 5.0, float("inf")
    timers.sweep()
    assert (fired, clock.wake_s) == (["c", "b"], 9)


def test_the_deadlines_of_finished_sagas_do_not_pile_up():
    timers = Timers(Clock(0.0, 0))
    timers.set("oldest", 1, print)
    for key in range(20_000):
        timers.set(key, 86_400, print)
        timers.cancel(key)
    assert len(timers._heap) < 2_000
