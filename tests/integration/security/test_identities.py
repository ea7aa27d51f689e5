"""What one identity can and cannot do to the work of another."""

import asyncio

import grpc
import pytest

from participant_sdk import (
    Call,
    Command,
    Outcome,
    PermissionDenied,
    TransactionAborted,
    TransactionOption,
    UnknownSaga,
    Wait,
    current_transaction,
)
from tests.support.waiting import until
from txcoord.v1 import coordinator_pb2 as wire
from txcoord.v1 import saga_pb2

DENIED = grpc.StatusCode.PERMISSION_DENIED


def add(amount, participant="a", **arguments):
    return Call(participant, "add", {"amount": amount, **arguments})


def requests_about(transaction_id):
    call = {"participant": "a", "method": "add", "arguments_json": '{"amount":1}'}
    named = {"transaction_id": transaction_id}
    return {
        "Begin": wire.BeginRequest(**named),
        "Call": wire.CallRequest(**named, **call),
        "IssueTicket": wire.IssueTicketRequest(**named),
        "GetOutcome": wire.GetOutcomeRequest(**named),
        "Transact": wire.TransactRequest(**named, calls=[call]),
        "Commit": wire.CommitRequest(**named),
        "Abort": wire.AbortRequest(**named),
    }


async def codes(world, token, transaction_id):
    return {
        method: await world.code(token, f"Coordinator.{method}", request)
        for method, request in requests_about(transaction_id).items()
    }


@pytest.fixture
async def a(secured):
    return await secured.start(await secured.counter_of("a"))


@pytest.fixture
async def ida(secured):
    return await secured.client_of("ida")


@pytest.mark.parametrize("role", ["client", "participant", "admin"])
async def test_stranger_cannot_touch_an_open_transaction(secured, a, ida, role):
    stranger = await secured.token("stranger", role)
    async with ida.transaction() as tx:
        await ida.send(add(5))
        assert set((await codes(secured, stranger, tx.id)).values()) == {DENIED}
    assert await ida.call("a", "get") == 5


async def test_participant_with_a_branch_can_neither_commit_nor_abort_nor_read(secured, a, ida):
    async with ida.transaction() as tx:
        await ida.send(add(5))
        for method in ("Commit", "Abort", "GetOutcome", "Transact"):
            request = requests_about(tx.id)[method]
            assert (
                await secured.code(secured.tokens["a"], f"Coordinator.{method}", request) == DENIED
            )
    assert await ida.call("a", "get") == 5


async def test_stranger_cannot_read_a_result_even_after_a_restart(secured, a, ida):
    stranger = await secured.token("stranger")
    request = requests_about("")["Transact"]
    request.operation_id = "order"
    done = await secured.ask(secured.tokens["ida"], "Coordinator.Transact", request)
    for _ in range(2):
        assert set((await codes(secured, stranger, done.transaction_id)).values()) == {DENIED}
        assert await ida.outcome(done.transaction_id) is Outcome.COMMITTED
        await secured.start_daemon()


async def test_stranger_cannot_read_why_a_transaction_aborted(secured, a, ida):
    with pytest.raises(TransactionAborted) as caught:
        await ida.transact([add(1, then_raise=True)])
    found = await codes(secured, await secured.token("stranger"), caught.value.transaction_id)
    assert set(found.values()) == {DENIED}
    assert await ida.outcome(caught.value.transaction_id) is Outcome.ABORTED


async def test_late_work_of_a_participant_does_not_read_a_strangers_error(secured, a, ida):
    with pytest.raises(TransactionAborted, match="a refuses") as caught:
        await ida.transact([add(1, then_raise=True)])
    stranger = await secured.start(await secured.counter_of("stranger"))
    transaction_id = caught.value.transaction_id
    with pytest.raises(grpc.aio.AioRpcError) as call:
        request = requests_about(transaction_id)["Call"]
        await secured.ask(secured.tokens["stranger"], "Coordinator.Call", request)
    with pytest.raises(TransactionAborted) as join:
        await stranger._host.joins.join(transaction_id, "")
    assert call.value.code() == grpc.StatusCode.ABORTED
    assert "a refuses" not in f"{call.value} {join.value}"


async def test_refusal_of_a_request_that_names_a_transaction_is_never_definite(secured):
    transaction_id = secured.core.history.new_id()
    for request, is_definite in (
        (wire.TransactRequest(), True),
        (wire.TransactRequest(transaction_id=transaction_id), False),
    ):
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await secured.ask("wrong", "Coordinator.Transact", request)
        assert ("grpc-status-details-bin" in caught.value.trailing_metadata()) is is_definite


async def test_operation_ids_of_two_identities_never_meet(secured, a, ida):
    xiao = await secured.client_of("xiao")
    assert await ida.transact([add(1)], operation_id="order") == [1]
    assert await xiao.outcome(operation_id="order") is Outcome.UNKNOWN
    assert await xiao.transact([add(1)], operation_id="order") == [2]
    assert await ida.transact([add(1)], operation_id="order") == [1]

    async with (
        ida.transaction(operation_id="held", request=None),
        xiao.transaction(TransactionOption.SUPPRESS),
    ):
        assert await xiao.outcome(operation_id="held") is Outcome.UNKNOWN
        assert await xiao.transact([add(7)], operation_id="held", wait=False) == [9]


async def test_error_about_an_operation_id_spells_it_as_its_owner_did(secured, a, ida):
    await ida.transact([add(1)], operation_id="order")
    with pytest.raises(Exception, match='Operation id "order" is bound'):
        await ida.transact([add(2)], operation_id="order")


async def test_rotated_token_keeps_its_identity(secured, a, ida):
    old = secured.tokens["ida"]
    await ida.transact([add(1)], operation_id="order")
    begun = await secured.ask(old, "Coordinator.Begin", wire.BeginRequest())
    successor = await secured.client_of("ida")
    await secured.revoke(old)

    assert await successor.transact([add(1)], operation_id="order") == [1]
    commit = wire.CommitRequest(transaction_id=begun.transaction_id)
    await secured.ask(secured.tokens["ida"], "Coordinator.Commit", commit)


@pytest.fixture
async def front(secured, a):
    """A participant whose method calls "a"."""
    participant = await secured.counter_of("front")

    @participant.method
    async def forward(to: str = "a") -> int:
        return await participant.client.send(add(1, to))

    return await secured.start(participant)


async def test_nested_calls_work_under_the_participants_own_token(secured, front):
    limited = await secured.client_of("limited", ["front"])
    async with limited.transaction():
        assert await limited.call("front", "forward") == 1
    assert await limited.transact([Call("front", "forward")]) == [2]
    # Here the coordinator itself reruns the attempt, which must stay its caller's.
    request = wire.TransactRequest(calls=[{"participant": "front", "method": "forward"}])
    done = await secured.ask(secured.tokens["limited"], "Coordinator.Transact", request)
    assert await limited.outcome(done.transaction_id) is Outcome.COMMITTED
    with pytest.raises(PermissionDenied):
        await (await secured.client_of("stranger")).outcome(done.transaction_id)


async def test_participant_can_be_limited_in_what_it_calls(secured, a, ida):
    fenced = await secured.counter_of("fenced", ["elsewhere"])

    @fenced.method
    async def forward() -> int:
        return await fenced.client.send(add(1))

    await secured.start(fenced)
    with pytest.raises((TransactionAborted, PermissionDenied), match="may not use participant 'a'"):
        await ida.call("fenced", "forward")
    assert await ida.call("a", "get") == 0


async def increment(participant):
    await participant.numbers["k"].update(lambda number: setattr(number, "value", number.value + 1))


async def test_joins_work_by_header_and_from_the_clients_own_process(secured, a, ida):
    async with ida.transaction() as tx, a.join(tx.headers()["txcoord-context"]):
        await increment(a)
    for caller in (ida, ida, a.client):
        async with caller.transaction():
            await increment(a)
    assert await ida.call("a", "get") == 4


async def test_participant_cannot_join_a_strangers_transaction_by_its_id_alone(secured, a, ida):
    async with ida.transaction() as tx:
        await until(lambda: tx.id in secured.core.transactions.open)
        with pytest.raises(PermissionDenied):
            await a._host.joins.join(tx.id, "")
        await ida.send(add(1))
    assert await ida.call("a", "get") == 1


async def by_call(client, _):
    await client.call("a", "set", value=1)


async def by_call_inside(client, _):
    async with client.transaction():
        await client.send(add(1, "front"))
        await client.send(add(1))


async def by_list(client, _):
    await client.transact([add(1, "front"), add(1)])


async def by_saga(client, _):
    await client.start_saga([Command("a", "add", {"amount": 1}, compensate=None)])


async def by_enqueueing(client, _):
    async with client.transaction() as tx:
        tx.enqueue(add(1))


async def by_header(client, participant):
    async with client.transaction() as tx, participant.join(tx.headers()["txcoord-context"]):
        await increment(participant)


async def by_sharing_a_process(client, participant):
    async with client.transaction():
        await increment(participant)


@pytest.mark.parametrize(
    "way",
    [by_call, by_call_inside, by_list, by_saga, by_enqueueing, by_header, by_sharing_a_process],
)
async def test_limited_client_cannot_reach_another_participant(secured, a, front, ida, way):
    limited = await secured.client_of("limited", ["front"])
    with pytest.raises(PermissionDenied, match="may not use participant 'a'"):
        await way(limited, a)
    await secured.settled()
    assert [await ida.call(name, "get") for name in ("a", "front")] == [0, 0]


async def test_limited_client_cannot_hold_the_commits_of_another_participant(secured, a, front):
    token = await secured.token("limited", "client", ["front"])
    request = wire.SnapshotRequest(participants=["front", "a"], by_caller=True)
    assert await secured.code(token, "Coordinator.Snapshot", request) == DENIED


async def test_call_past_the_limit_dooms_its_transaction(secured, a, front):
    token = await secured.token("limited", "client", ["front"])
    begun = await secured.ask(token, "Coordinator.Begin", wire.BeginRequest())
    requests = requests_about(begun.transaction_id)
    assert await secured.code(token, "Coordinator.Call", requests["Call"]) == DENIED
    code = await secured.code(token, "Coordinator.Commit", requests["Commit"])
    assert code == grpc.StatusCode.ABORTED


async def test_client_cannot_pose_as_the_child_of_a_strangers_transaction(secured, a, ida):
    stranger = await secured.token("stranger")
    async with ida.transaction() as tx:
        await ida.send(add(1))
        request = wire.BeginRequest(options={"context": {"parent_id": tx.id}})
        for token, parent_id in ((stranger, ""), (secured.tokens["ida"], tx.id)):
            begun = await secured.ask(token, "Coordinator.Begin", request)
            child = secured.core.transactions.open[begun.transaction_id]
            assert child.context.parent_id == parent_id


async def test_sagas_belong_to_their_identity(secured, a, ida):
    xiao = await secured.client_of("xiao")
    steps = [Command("a", "add", {"amount": 1}, compensate=None)]
    saga = await ida.start_saga(steps, operation_id="order")
    assert await saga.result() == [1]
    await secured.start_daemon()

    with pytest.raises(UnknownSaga):
        await xiao.saga(operation_id="order")
    with pytest.raises(PermissionDenied):
        await xiao.saga(saga.id)
    with pytest.raises(PermissionDenied):
        await xiao.outcome((await saga.report()).history[0].transaction_id)
    assert await (await xiao.start_saga(steps, operation_id="order")).result() == [2]
    found = await ida.saga(operation_id="order")
    assert (found.id, found.operation_id) == (saga.id, "order")


async def test_only_its_own_identity_signals_or_cancels_a_saga(secured, ida):
    saga = await ida.start_saga([Wait("approval")])
    signal = saga_pb2.SignalSagaRequest(saga_id=saga.id, name="approval", value_json="1")
    cancel = saga_pb2.CancelOwnSagaRequest(saga_id=saga.id)
    for token in (await secured.token("xiao", "client"), secured.admin):
        for method, request in (("SignalSaga", signal), ("CancelOwnSaga", cancel)):
            with pytest.raises(grpc.aio.AioRpcError) as caught:
                await secured.ask(token, f"Sagas.{method}", request)
            assert caught.value.code() is DENIED
    inside = wire.TransactRequest(follow_ups={"signals": [signal]})
    with pytest.raises(grpc.aio.AioRpcError, match="belongs to another identity"):
        await secured.ask(await secured.token("noor", "client"), "Coordinator.Transact", inside)
    await saga.signal("approval", 2)
    assert await saga.result() == [2]


async def test_a_call_holds_up_no_order_key_of_another_identity(secured, a, ida):
    bob = await secured.client_of("bob")
    for client, amount, delay in ((ida, 1, 3600), (ida, 10, 0), (bob, 100, 0)):
        async with client.transaction() as tx:
            tx.enqueue(add(amount), delay=delay, order_key="order-17")
    assert await until(lambda: ida.call("a", "get")) == 100
    request = saga_pb2.ListSagasRequest(enqueued=True)
    monitor = await secured.token("monitor", "monitor")
    listed = await secured.ask(monitor, "SagaOperator.ListSagas", request)
    assert [call.order_key for call in listed.sagas] == ["order-17"] * 2


async def test_a_limited_participant_can_neither_enqueue_nor_ask_for_a_step_out_of_reach(
    secured, a, ida
):
    shop = await secured.counter_of("shop")

    @shop.method
    async def later() -> None:
        current_transaction().enqueue(add(1))

    @shop.saga
    async def order(flow) -> None:
        await flow.step(Command("a", "add", {"amount": 1}, compensate=None))

    await secured.start(shop)
    [attachment] = secured.core.participants.records["shop"].attachments
    attachment.who = attachment.who._replace(reach=frozenset({"shop"}))
    with pytest.raises(PermissionDenied, match="may not use participant 'a'"):
        await ida.transact([Call("shop", "later")])
    saga = await ida.start_saga(Call("shop", "order"))

    async def obstacle():
        return (await saga.report()).obstacle

    assert "may not use participant 'a'" in await until(obstacle)


@pytest.mark.parametrize("role", ["monitor", "admin"])
async def test_operator_sees_how_a_saga_stands_but_not_its_data(secured, ida, role):
    shop = await secured.counter_of("shop")
    release = asyncio.Event()

    @shop.method
    async def echo(text: str) -> str:
        return text

    @shop.method
    async def refuse(text: str) -> None:
        raise ValueError(text)

    @shop.method
    async def undo(text: str) -> None:
        await release.wait()

    await secured.start(shop)
    secret = {"text": "canary"}
    saga = await ida.start_saga(
        [Command("shop", m, secret, compensate="undo") for m in ("echo", "refuse")]
    )
    token = await secured.token("operator", role)

    async def views():
        one = await secured.ask(token, "Sagas.GetSaga", saga_pb2.GetSagaRequest(saga_id=saga.id))
        listing = await secured.ask(token, "SagaOperator.ListSagas", saga_pb2.ListSagasRequest())
        return one.saga.cause.error_type and [one.saga, *listing.sagas]

    seen = await until(views)
    release.set()
    assert [view.status for view in seen] == [saga_pb2.SAGA_STATUS_COMPENSATING] * 2
    # An admin needs the error to mend its cause.
    assert [view.cause.message for view in seen] == ["canary" if role == "admin" else ""] * 2
    assert '\\"canary' not in str(seen)
    assert ("canary" in str(seen)) is (role == "admin")
    assert "canary" in str(await saga.report())
