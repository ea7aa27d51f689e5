"""The random workload on two databases, while applications, servers and the coordinator die."""

import pytest

from participant_sdk.sql._dialects.ledger import Ledger
from tests.faults.cluster import COORDINATOR
from tests.faults.sql.cluster import BOTH, PAIRS, sql_cluster
from tests.faults.sql.trial import run_sql_trial
from tests.support.databases import installed

QUICK = [("tests.faults.programs:redial_quickly",)]
SCHEDULE = [
    [("kill, and leave to replicas", "b")],
    [("kill every replica", BOTH)],
    [("kill database at a step", "a"), ("kill database at a step", "b"), ("kill", COORDINATOR)],
]


@pytest.mark.parametrize("pair", PAIRS)
async def test_no_kill_half_commits_or_leaves_a_branch_prepared(tmp_path, pair):
    for kind in PAIRS[pair]:
        installed(kind)
    async with sql_cluster(tmp_path, pair, QUICK) as cluster:
        report = await run_sql_trial(cluster, 1, SCHEDULE)
    assert report.fired.total() == sum(map(len, SCHEDULE))
    assert report.answers["receipt committed"]


def roll_back_what_others_prepared():
    settle = Ledger.settle

    async def settle_wrongly(ledger, connection, store_id, commits, rollbacks):
        await settle(ledger, connection, store_id, rollbacks=[*commits, *rollbacks])
        return dict.fromkeys(commits, True)

    Ledger.settle = settle_wrongly


async def test_a_trial_fails_when_replicas_finish_branches_wrongly(tmp_path, monkeypatch):
    installed(PAIRS["postgresql"][0])
    monkeypatch.setattr("tests.faults.sql.nemesis._STEPS", ["before write commit"] * 3)
    hook = (f"{__name__}:roll_back_what_others_prepared",)
    async with sql_cluster(tmp_path, "postgresql", [*QUICK, hook]) as cluster:
        with pytest.raises(AssertionError, match=r"half commit|lost commit"):
            await run_sql_trial(cluster, 2, [[("kill every replica", "a")]])
