"""A small round of `make soak ARGS=storages`."""

from tests.faults.storages.servers import InRedis
from tests.faults.storages.trial import KILL_SERVER, make_cluster, run_trial


async def test_nothing_is_lost_when_redis_and_its_participant_are_killed(private_redis, tmp_path):
    place = InRedis(private_redis())
    schedule = [[(KILL_SERVER, "a")], [("kill", "a"), (KILL_SERVER, "b")]]
    async with make_cluster(tmp_path, place) as cluster:
        assert (await run_trial(cluster, place, 1, schedule)).kills == 3
