"""Bad input gets an error that names its cause, changes nothing, and disturbs nobody else."""

import grpc
import pytest

from txcoord.v1 import coordinator_pb2 as wire
from txcoord.v1 import participant_pb2 as attach
from txcoord.v1.coordinator_pb2_grpc import CoordinatorStub
from txcoord.v1.participant_pb2_grpc import ParticipantsStub

pytestmark = pytest.mark.usefixtures("a")

GOOD = {"participant": "a", "method": "add", "arguments_json": '{"amount": 1}'}
INVALID = "INVALID_ARGUMENT/INVALID_REQUEST"
BAD_CALLS = [
    ({"participant": "nobody"}, "NOT_FOUND/UNKNOWN_PARTICIPANT", '"nobody"'),
    ({"participant": ""}, INVALID, "participant name is empty"),
    ({"participant": "x" * 100_000}, INVALID, "256 bytes"),
    ({"method": "nothing"}, "NOT_FOUND/UNKNOWN_METHOD", '"nothing"'),
    ({"method": "a\r\nb"}, INVALID, "control character"),
    ({"arguments_json": ""}, INVALID, "amount"),
    ({"arguments_json": '{"amount": "ten"}'}, INVALID, "amount"),
    ({"arguments_json": '{"amount": 1, "colour": 2}'}, INVALID, "colour"),
    ({"arguments_json": "[1]"}, INVALID, "object"),
    ({"arguments_json": '{"amount": '}, INVALID, "not valid JSON"),
    ({"arguments_json": '{"amount": NaN}'}, INVALID, "not valid JSON"),
    ({"arguments_json": "[" * 50_000 + "]" * 50_000}, INVALID, "64 levels"),
    ({"arguments_json": f'{{"key": "{"x" * (1 << 20)}"}}'}, INVALID, "1 MiB"),
]


async def test_a_bad_call_is_refused_by_name_and_undoes_its_transaction(api):
    for change, expected, cause in BAD_CALLS:
        bad = GOOD | {"participant": "b"} | change
        tx = await api.begin()
        await api("Call", **tx, **GOOD)
        errors = [await api.error("Call", **tx, **bad)]
        assert await api.status("Commit", **tx) == "ABORTED/CALL_REFUSED"
        errors.append(await api.error("Transact", calls=[GOOD, bad]))
        for status, message, _ in errors:
            assert status == expected and cause in message, (cause, status, message)
    assert await api.values() == [0, 0]


async def test_bad_requests_are_refused_by_name(api):
    for rpc, fields, cause in [
        ("Transact", {}, "1,000 calls"),
        ("Transact", {"calls": [GOOD] * 1001}, "1,000 calls"),
        ("Transact", {"calls": [GOOD], "operation_id": "x" * 257}, "256 bytes"),
        ("Begin", {"operation_id": "x", "request_json": "{"}, "not valid JSON"),
        ("Begin", {"options": {"context": {"depth": 16}}}, "limit of 16"),
        ("Commit", await api.begin() | {"result_json": "{"}, "not valid JSON"),
        ("GetOutcome", {}, "either"),
    ]:
        status, message, _ = await api.error(rpc, **fields)
        assert cause in message
        assert status == ("ABORTED/CALL_REFUSED" if rpc == "Commit" else INVALID)


async def test_a_made_up_id_is_invalid_or_unknown_and_never_aborted(api):
    foreign = f"{'f' * 16}-{'0' * 12}-{'0' * 20}"
    others = {"Call": GOOD, "Transact": {"calls": [GOOD]}}
    for rpc in ("Begin", "Call", "Commit", "Abort", "Transact", "IssueTicket"):
        fields = others.get(rpc, {})
        assert await api.status(rpc, transaction_id="made up", **fields) == INVALID
        assert await api.status(rpc, transaction_id=foreign, **fields) == "NOT_FOUND/"
    assert await api.status("GetOutcome", transaction_id="made up") == INVALID
    assert await api.outcome(transaction_id=foreign) == "UNKNOWN"
    assert await api.values() == [0, 0]


async def test_bytes_that_are_no_message_fail_only_their_own_call(api, channel):
    with pytest.raises(grpc.aio.AioRpcError):
        await channel.unary_unary("/txcoord.v1.Coordinator/Transact")(b"\xff\xff\xff")
    assert await api.values() == [0, 0]


async def test_bad_requests_leave_a_transaction_on_the_same_stream_alone(api, channel):
    stream = CoordinatorStub(channel).Exchange()

    async def exchange(*requests):
        for number, request in enumerate(requests, 1):
            request.number = number
        await stream.write(wire.ExchangeRequest(requests=requests))
        replies = []
        while len(replies) < len(requests):
            replies += (await stream.read()).replies
        return sorted(replies, key=lambda reply: reply.number)

    [begun] = await exchange(wire.Request(begin={}))
    tx = {"transaction_id": begun.begin.transaction_id}
    bad = [wire.Request(transact={"calls": [GOOD | change]}) for change, _, _ in BAD_CALLS]
    *refusals, added = await exchange(*bad, wire.Request(call=tx | GOOD | {"participant": "b"}))
    assert all(r.failure.reason >= 100 for r in refusals) and added.call.result_json == "1"
    assert (await exchange(wire.Request(commit=tx)))[0].HasField("commit")
    assert await api.values() == [0, 1]
    stream.cancel()


@pytest.mark.parametrize("kind", ["vote", "result", "hello"])
async def test_a_participant_that_breaks_the_protocol_loses_only_its_own_stream(api, channel, kind):
    honest = await api.begin()
    await api("Call", **honest, **GOOD)
    stream = ParticipantsStub(channel).Attach()

    async def say(**message):
        await stream.write(attach.AttachRequest(messages=[message]))

    async def hear():
        return (await stream.read()).messages

    methods = [{"name": "add", "option": attach.TRANSACTION_OPTION_JOIN}]
    await say(hello={"name": "unruly", "store_id": "1", "methods": methods})
    assert (await hear())[0].HasField("welcome")
    its_own = api("Transact", calls=[GOOD | {"participant": "unruly"}])
    assert (await hear())[0].HasField("invoke")
    await say(**{kind: {} if kind == "hello" else honest})
    heard = []
    while (batch := await stream.read()) is not grpc.aio.EOF:
        heard += batch.messages
    assert heard[-1].goodbye.message
    assert await its_own.code() is grpc.StatusCode.ABORTED
    await api("Commit", **honest)
    assert await api.values() == [1, 0]
