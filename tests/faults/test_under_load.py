"""The random workload on real processes, while each kind of fault strikes."""

import dataclasses

import pytest

from participant_sdk.state._open_store import OpenStore
from tests.faults.cluster import Cluster
from tests.faults.nemesis import FAULTS
from tests.faults.trial import each_fault_once, run_trial


async def test_every_fault_leaves_a_strictly_serializable_history(tmp_path):
    async with Cluster(tmp_path, ("a", "b", "c")) as cluster:
        report = await run_trial(cluster, 1, each_fault_once(cluster))
    assert set(report.fired) == {(f, r) for f in FAULTS for r in ("coordinator", "participant")}


async def test_all_processes_are_killed_at_once(tmp_path):
    async with Cluster(tmp_path) as cluster:
        report = await run_trial(cluster, 2, [[("kill", name) for name in cluster.names]] * 3)
    assert report.kills == 9


EMPTY = '{"sequence": 1, "writes": {}}'


def lose_writes_of_recovered_branches():
    recover = OpenStore._recover

    def recover_badly(store, stored):
        branches = {t: record and EMPTY for t, record in stored.branches.items()}
        recover(store, dataclasses.replace(stored, branches=branches))

    OpenStore._recover = recover_badly


async def test_a_trial_fails_when_recovery_is_broken(tmp_path, monkeypatch):
    hook = ("tests.faults.test_under_load:lose_writes_of_recovered_branches",)
    async with Cluster(tmp_path, hooks=[hook]) as cluster:

        async def kill_before_a_commit(nemesis, name, random):
            cluster.set_trap(name, "before write commit")
            await cluster.sprung(name)
            cluster.restart(name)

        monkeypatch.setitem(FAULTS, "aimed", kill_before_a_commit)
        with pytest.raises(AssertionError, match=r"half commit|lost commit"):
            await run_trial(cluster, 3, [[("aimed", "a")]])
