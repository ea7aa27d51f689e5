from random import Random

from txcoord.process.backoff import Backoff


def test_pauses_double_up_to_the_cap_however_many_there_were():
    assert [Backoff(0.25, 3).delay_s(n) for n in (0, 1, 2, 3, 4, 10**6)] == [0.25, 0.5, 1, 2, 3, 3]


def test_jitter_only_shortens_a_pause_and_leaves_its_least_share():
    random = Random(0)
    delays_s = [Backoff(1, 4, least=0.25).delay_s(9, random) for _ in range(200)]
    assert 1 <= min(delays_s) < 1.5 and 3.5 < max(delays_s) <= 4
