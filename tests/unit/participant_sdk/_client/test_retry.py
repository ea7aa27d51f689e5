import asyncio
from random import Random
from types import SimpleNamespace

import pytest

from participant_sdk import AbortReason, Call, TransactionAborted
from participant_sdk._base.admission import RetryBudget
from participant_sdk._client.retry import Retries
from txcoord.wire.failures import fail, reasons


@pytest.fixture
async def flaky(world):
    """Its method `work` adds 1, then aborts with each of `flaky.reasons` in turn."""
    flaky = world.counter("a")
    flaky.reasons, flaky.runs = [], 0

    @flaky.method
    async def work() -> None:
        flaky.runs += 1
        await flaky.numbers["k"].update(lambda number: setattr(number, "value", number.value + 1))
        if flaky.reasons:
            raise TransactionAborted(flaky.reasons.pop(), "forced")

    return await world.start(flaky)


@pytest.mark.parametrize("form", ["run", "transact"])
@pytest.mark.parametrize(
    ("reason", "failures", "attempts", "runs"),
    [
        (AbortReason.LOCK_TIMEOUT, 4, None, 5),
        (AbortReason.LOCK_TIMEOUT, 5, None, 5),
        (AbortReason.LOCK_TIMEOUT, 1, 1, 1),
        (AbortReason.DEADLOCK, 7, None, 8),
        (AbortReason.DEADLOCK, 7, 2, 2),
        (AbortReason.APPLICATION_ERROR, 1, None, 1),
    ],
)
async def test_attempts_bound_the_retries(client, flaky, form, reason, failures, attempts, runs):
    flaky.reasons = [reason] * failures
    if form == "run":
        attempt = client.run(lambda: client.call("a", "work"), attempts=attempts)
    else:
        attempt = client.transact([Call("a", "work")], attempts=attempts)
    [ending] = await asyncio.gather(attempt, return_exceptions=True)
    commits = runs > failures
    assert flaky.runs == runs
    assert getattr(ending, "reason", None) is (None if commits else reason)
    assert await client.call("a", "get") == commits


async def test_a_retryable_abort_that_the_function_swallows_is_still_retried(client, flaky):
    flaky.reasons = [AbortReason.LOCK_TIMEOUT]
    await client.run(lambda: asyncio.gather(client.call("a", "work"), return_exceptions=True))
    assert (flaky.runs, await client.call("a", "get")) == (2, 1)


def test_the_budget_allows_a_burst_and_then_a_trickle():
    budget = RetryBudget()
    assert sum(budget.spend(1000.0) for _ in range(1000)) == 100
    assert sum(budget.spend(1001.0) for _ in range(1000)) == 10
    for _ in range(51):
        budget.earn()
    assert sum(budget.spend(1001.0) for _ in range(1000)) == 10


async def test_with_no_budget_there_is_no_retry():
    class Spent(RetryBudget):
        def spend(self, now_s):
            return False

    connection = SimpleNamespace(budget=Spent(), random=Random(0))
    retries = Retries(connection, None, 0.01, asyncio.get_running_loop().time())
    assert not await retries.pause(fail(reasons.REASON_PARTICIPANT_UNAVAILABLE, ""))
