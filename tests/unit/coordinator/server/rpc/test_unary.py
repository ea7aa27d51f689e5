"""Each unary RPC, with the statuses that docs/use/protocol.md promises."""

import asyncio
import json

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("a")


def call(participant, method, **arguments):
    return {"participant": participant, "method": method, "arguments_json": json.dumps(arguments)}


TRANSFER = [call("a", "add", amount=-10), call("b", "add", amount=10)]


async def test_begin_call_commit_and_what_comes_too_late(api):
    tx = await api.begin()
    assert [(await api("Call", **tx, **c)).result_json for c in TRANSFER] == ["-10", "10"]
    assert await api.outcome(**tx) == "PENDING"
    for _ in range(2):
        assert (await api("Commit", **tx)).transaction_id == tx["transaction_id"]
    assert await api.outcome(**tx) == "COMMITTED"
    for rpc, fields in [("Abort", {}), ("Call", TRANSFER[0]), ("IssueTicket", {})]:
        assert await api.status(rpc, **tx, **fields) == "ALREADY_EXISTS/ALREADY_COMMITTED"
    assert await api.values() == [-10, 10]


async def test_abort_can_be_repeated_and_commit_then_fails(api):
    tx = await api.begin()
    await api("Call", **tx, **TRANSFER[0])
    await api("Abort", **tx)
    await api("Abort", **tx)
    assert await api.status("Commit", **tx) == "ABORTED/REQUESTED"
    assert await api.outcome(**tx) == "ABORTED"
    assert await api.values() == [0, 0]


async def test_an_application_error_aborts_and_is_described_in_error_info(api):
    tx = await api.begin()
    calls = [TRANSFER[0], call("b", "add", amount=10, then_raise=True)]
    status, message, metadata = await api.error("Transact", **tx, calls=calls)
    assert (status, message) == ("ABORTED/APPLICATION_ERROR", "b refuses")
    assert int(metadata.pop("age")) > 0
    assert metadata == {"retryable": "false", "error_type": "ValueError", **tx}
    assert await api.values() == [0, 0]


@pytest.mark.parametrize("letter", ["x", "😀", "%\n\x00"])
async def test_a_long_error_message_fits_the_metadata(api, letter):
    status, message, _ = await api.error("Call", **call("a", "complain", text=letter * 30_000))
    assert status == "ABORTED/APPLICATION_ERROR"
    assert message.startswith(letter * 100)


async def test_a_timeout_is_a_retryable_abort(api):
    status, _, metadata = await api.error(
        "Transact", calls=[call("a", "hold")], options={"timeout_ms": 20}
    )
    assert (status, metadata["retryable"]) == ("ABORTED/TRANSACTION_TIMEOUT", "true")


async def test_a_call_outside_a_transaction_follows_the_methods_option(api):
    await api("Call", **call("a", "set", value=7))
    assert await api.status("Call", **TRANSFER[0]) == "FAILED_PRECONDITION/TRANSACTION_REQUIRED"
    refused = await api.status("Call", **await api.begin(), **call("a", "complain", text=""))
    assert refused == "FAILED_PRECONDITION/TRANSACTION_NOT_ALLOWED"
    assert await api.values() == [7, 0]


async def test_transact_repeated_with_an_id_from_begin_applies_once(api, a):
    tx, calls = await api.begin(), [*TRANSFER, call("a", "hold")]
    first = api("Transact", **tx, calls=calls)
    await a.holding.wait()
    second = api("Transact", **tx, calls=calls)
    # Other calls under the same id are neither run nor told that it aborted.
    assert await api.status("Transact", **tx, calls=TRANSFER) == "NOT_FOUND/"
    a.gate.set()
    for reply in (await first, await second, await api("Transact", **tx, calls=calls)):
        assert reply.transaction_id == tx["transaction_id"]
        assert reply.results_json == ["-10", "10", "null"]
    assert (await api("GetOutcome", **tx)).results_json == ["-10", "10", "null"]
    assert await api.values() == [-10, 10]


async def test_an_operation_id_commits_once_and_is_bound_to_its_calls(api, a):
    request = {"operation_id": "order-17", "calls": [*TRANSFER, call("a", "hold")]}
    assert await api.outcome(operation_id="order-17") == "UNKNOWN"
    running = api("Transact", **request)
    await a.holding.wait()
    assert await api.outcome(operation_id="order-17") == "PENDING"
    impatient = await api.status("Transact", **request, options={"no_wait": True})
    assert impatient == "UNAVAILABLE/OPERATION_IN_PROGRESS"
    a.gate.set()
    first, again = await running, await api("Transact", **request)
    assert (first.replayed, again.replayed) == (False, True)
    assert (again.transaction_id, again.results_json) == (first.transaction_id, first.results_json)
    conflict = await api.status("Transact", operation_id="order-17", calls=TRANSFER)
    assert conflict == "ALREADY_EXISTS/OPERATION_ID_CONFLICT"
    assert await api.values() == [-10, 10]


async def test_begin_replays_the_result_that_commit_stored(api):
    tx = await api.begin(operation_id="order-18", request_json='{"a": 1, "b": 2}')
    await api("Commit", **tx, result_json='"done"')
    again = await api("Begin", operation_id="order-18", request_json='{"b":2,"a":1}')
    assert (again.replayed, again.results_json) == (True, ['"done"'])


async def test_a_call_repeated_with_its_id_never_applies_twice(api):
    tx = await api.begin()
    await api("Call", **tx, **TRANSFER[0], call_id="1")
    assert await api.status("Call", **tx, **TRANSFER[0], call_id="1") == "ABORTED/ORPHAN_CALL"
    assert await api.status("Commit", **tx) == "ABORTED/ORPHAN_CALL"
    assert await api.values() == [0, 0]


async def test_a_cancelled_call_aborts_its_transaction(api, a):
    tx = await api.begin(options={"timeout_ms": 3_600_000})
    running = api("Call", **tx, **call("a", "hold"))
    await a.holding.wait()
    running.cancel()

    async def aborted():
        return await api.outcome(**tx) == "ABORTED"

    await until(aborted)
    assert await api.status("Commit", **tx) == "ABORTED/ORPHAN_CALL"


async def test_a_cancelled_transact_still_commits(api, a, world):
    tx = await api.begin()
    running = api("Transact", **tx, calls=[*TRANSFER, call("a", "hold")])
    await a.holding.wait()
    running.cancel()
    await until(lambda: not world.daemon.engine.epoch._awaited)
    a.gate.set()
    await world.settled()
    assert await api.outcome(**tx) == "COMMITTED"
    assert await api.values() == [-10, 10]


async def test_a_one_shot_that_makes_a_nested_call_is_rerun_and_applies_once(api):
    calls = [TRANSFER[0], call("a", "add_to_b", amount=10)]
    assert (await api("Transact", calls=calls, operation_id="x")).results_json == ["-10", "10"]
    assert (await api("Transact", calls=calls, operation_id="x")).replayed
    assert (await api("Transact", **await api.begin(), calls=calls)).results_json == ["-20", "20"]
    assert await api.values() == [-20, 20]


async def test_a_ticket_admits_one_request_and_an_unused_one_aborts(api, a):
    tx = await api.begin()
    async with a.join((await api("IssueTicket", **tx)).header):
        await a.numbers["k"].update(lambda number: setattr(number, "value", 5))
    await api("Commit", **tx)
    tx = await api.begin()
    await api("IssueTicket", **tx)
    assert await api.status("Commit", **tx) == "ABORTED/ORPHAN_CALL"
    assert await api.values() == [5, 0]


async def test_overload_is_refused_and_admitted_work_finishes(api, world):
    await world.start_daemon(max_open=1)
    tx = await until(lambda: _begin_once_reconnected(api))
    status, message, metadata = await api.error("Begin")
    assert (status, metadata["retryable"]) == ("RESOURCE_EXHAUSTED/OVERLOADED", "true")
    assert "--max-open" in message
    await api("Commit", **tx)


async def _begin_once_reconnected(api):
    [result] = await asyncio.gather(api.begin(), return_exceptions=True)
    return result if isinstance(result, dict) else None


async def test_a_stopping_daemon_is_unhealthy_and_finishes_open_work(api, channel, world):
    async def serving(service=""):
        request = health_pb2.HealthCheckRequest(service=service)
        response = await health_pb2_grpc.HealthStub(channel).Check(request)
        return response.status == response.SERVING

    assert await serving() and await serving("txcoord.v1.Coordinator")
    tx = await api.begin()
    stopping = asyncio.create_task(world.daemon.engine.stop(grace_s=60))
    await until(lambda: world.core.transactions.draining)
    assert not await serving()
    assert await api.status("Begin") == "UNAVAILABLE/NOT_SERVING"
    await api("Call", **tx, **TRANSFER[0])
    await api("Commit", **tx)
    await stopping
    await until(lambda: world.daemon.engine.epoch is None)
    # With the log closed it cannot say that this id did not commit.
    assert await api.status("Commit", **tx) == "UNAVAILABLE/"


async def test_a_burst_of_requests_waits_for_the_daemon_and_none_is_cancelled(api):
    # They are all sent before the daemon's loop, which is this one, can take the first.
    burst = [api.outcome(operation_id="none") for _ in range(3500)]
    assert set(await asyncio.gather(*burst)) == {"UNKNOWN"}
