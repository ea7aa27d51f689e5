"""Each committed transaction's call arrives once and in order, and no aborted one's does."""

import pytest

from participant_sdk import TransactionOption
from tests.faults.follow_ups import programs
from tests.faults.follow_ups.audit import SHIPPED, Books, violations
from tests.faults.follow_ups.trial import make_cluster, run_trial


@pytest.mark.parametrize("store", ["state", "postgres"])
async def test_calls_arrive_once_and_in_order_while_every_process_is_killed(
    request, tmp_path, store
):
    new_database = request.getfixturevalue("new_postgres") if store == "postgres" else None
    async with make_cluster(tmp_path, new_database) as cluster:
        kills = [("kill", name) for name in cluster.names]
        report = await run_trial(cluster, 1, [*([kill] for kill in kills * 2), kills])
    assert report.kills == 9
    assert min(report.answers[kind] for kind in ("committed", "aborted", "sagas")) > 0


def enqueue_outside_the_transaction():
    follow_up = programs.follow_up

    async def follow_up_alone(client, key, item):
        async with client.transaction(TransactionOption.CREATE):
            await follow_up(client, key, item)

    programs.follow_up = follow_up_alone


async def test_a_trial_fails_when_calls_do_not_wait_for_the_commit(tmp_path):
    hook = ("tests.faults.follow_ups.test_follow_ups:enqueue_outside_the_transaction",)
    async with make_cluster(tmp_path, hooks=[hook]) as cluster:
        with pytest.raises(AssertionError, match="call of aborted"):
            # Enough rounds with no fault that some transaction is sure to abort.
            await run_trial(cluster, 2, [[]] * 6)


NOTIFIED = [("a", "0", "k0"), ("a", "0", "k0"), ("a", "f", "kf")]


@pytest.mark.parametrize(
    ("change", "violation"),
    [
        ({}, None),
        ({"received": {"a": ["0"]}}, "the call of f was lost"),
        ({"received": {"a": ["0", "f", "f"]}}, "the call of f came twice"),
        ({"received": {"a": ["f", "0"]}}, "calls came out of order"),
        ({"received": {"a": ["0", "f", "1"]}}, "the call of aborted 1 came"),
        ({"notified": NOTIFIED[::-1]}, "external calls came out of order"),
        ({"notified": [*NOTIFIED, ("a", "f", "new")]}, "the external call of f came twice"),
        ({"notified": [("a", "0", "k"), ("a", "f", "k")]}, "two calls shared an idempotency key"),
        ({"answers": {"f": "aborted"}}, "the caller was wrongly told that f aborted"),
        ({"answers": {"e": "committed"}}, "the caller was wrongly told that e committed"),
        ({"sagas": {}}, "the saga of 0 did None"),
        ({"sagas": {"0": ["hold"]}}, "the saga of 0 did ['hold']"),
        ({"sagas": {"0": SHIPPED, "1": []}}, "the saga of aborted 1 exists"),
    ],
)
def test_the_audit_names_each_kind_of_violation(change, violation):
    sound = {
        "sent": {"a": ["0", "f"]},
        "received": {"a": ["0", "f"]},
        "notified": NOTIFIED,
        "answers": {"0": "committed", "f": "asked", "1": "aborted"},
        "sagas": {"0": SHIPPED},
    }
    assert list(violations(Books(**sound | change))) == ([violation] if violation else [])
